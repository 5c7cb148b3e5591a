#include "feed/changes.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"
#include "feed/cutting.h"
#include "feed/parcels.h"
#include "kernels/copy.h"

namespace kvlane::feed {
namespace {

static_assert(sizeof(ChangeSummary) == kSummaryBytes);

// The same cut of the new weights and of the previous ones.
struct Pair {
  Pair(const Held& held, const Cut& cut)
      : cuts{cut, cut}, slices{held, Held{held.shape, held.previous.value_or(Array())}} {
    const auto middle = cut.given.begin() + std::ssize(cut.given) / 2;
    cuts[0].given = {cut.given.begin(), middle};
    cuts[1].given = {middle, cut.given.end()};
    cuts[0].room = cuts[1].room = 0;
  }

  std::array<Cut, 2> cuts;
  std::array<Held, 2> slices;
};

std::byte* dense_room(std::size_t which) {
  thread_local std::vector<std::byte> kept(2 * kMaxCutBytes);
  return &kept[which * kMaxCutBytes];
}

// `bytes` is a multiple of 8.
std::uint32_t list_changes(const std::byte* now, const std::byte* before, std::int64_t bytes,
                           std::int64_t room, std::byte* list) {
  std::uint32_t count = 0;
  for (std::int64_t word = 0; word < bytes; word += 8) {
    if (std::memcmp(now + word, before + word, 8) == 0) continue;
    for (std::int64_t at = word; at < word + 8; ++at) {
      if (now[at] == before[at] || std::cmp_greater_equal(count++, room)) continue;
      const std::uint32_t change = cuda::change_of(at, static_cast<std::uint8_t>(now[at]));
      std::memcpy(list + (count - 1) * sizeof change, &change, sizeof change);
    }
  }
  return count;
}

}  // namespace

std::int64_t room_for(const Cut& cut, std::int64_t changes) {
  const std::int64_t room = round_up(std::max(changes, kLeastRoom), kLeastRoom);
  return room * kChangeBytes + kSummaryBytes < cut.value_bytes() ? room : 0;
}

Result<> compare_on_host(const Held& held, const Cut& cut, std::byte* answer) {
  const Pair pair(held, cut);
  const Cut& plain = pair.cuts[0];
  std::fill_n(answer, cut.bytes(), std::byte{0});
  for (const std::size_t which : {0, 1}) {
    KVLANE_TRY(cut_on_host(pair.slices.at(which), pair.cuts.at(which), dense_room(which)));
    if (which != 0 && cut.has_values()) continue;
    std::copy_n(dense_room(which) + plain.floats_at(), plain.float_bytes(),
                answer + cut.floats_at() + which * plain.float_bytes());
  }
  if (!cut.has_values()) return {};
  const Checksum sum = checksum({dense_room(0), static_cast<std::size_t>(cut.value_bytes())}, 0);
  const std::uint32_t count =
      list_changes(dense_room(0), dense_room(1), plain.floats_at(), cut.room, answer);
  std::byte* summary = answer + cut.bytes() - kSummaryBytes;
  std::memcpy(summary, &sum, sizeof sum);
  std::memcpy(summary + offsetof(ChangeSummary, count), &count, sizeof count);
  return {};
}

Result<> compare_on_gpu(const Held& held, const Cut& cut, Work& work, Scratch answer,
                        Scratch spare) {
  const Pair pair(held, cut);
  const Cut& plain = pair.cuts[0];
  const auto dense = [&](std::size_t which) {
    return spare.device + spare.bytes / 2 + which * kMaxCutBytes;
  };
  for (const std::size_t which : {0, 1}) {
    KVLANE_TRY(work.zero(dense(which), plain.bytes()));
    KVLANE_TRY(cut_on_gpu(pair.slices.at(which), pair.cuts.at(which), work, {nullptr, dense(which)},
                          spare));
    if ((which != 0 && cut.has_values()) || plain.float_bytes() == 0) continue;
    KVLANE_TRY(work.copy(answer.device + cut.floats_at() + which * plain.float_bytes(),
                         dense(which) + plain.floats_at(), plain.float_bytes()));
  }
  if (!cut.has_values()) return {};
  auto* summary = reinterpret_cast<ChangeSummary*>(answer.device + cut.bytes() - kSummaryBytes);
  KVLANE_TRY(work.launch(cuda::ListChanges{dense(0), dense(1), answer.device, &summary->count,
                                           static_cast<std::uint32_t>(plain.floats_at()),
                                           static_cast<std::uint32_t>(cut.room)}));
  return queue_checksum(work, {dense(0), static_cast<std::size_t>(cut.value_bytes())}, 0,
                        &summary->sum);
}

ChangeSummary summary_of(const Cut& cut, const std::byte* answer) {
  ChangeSummary summary;
  std::memcpy(&summary, answer + cut.bytes() - kSummaryBytes, sizeof summary);
  return summary;
}

Result<Checksum> apply_on_host(const Cut& cut, const std::byte* answer, const Array& to) {
  const std::uint32_t count = summary_of(cut, answer).count;
  if (std::cmp_greater(count, cut.room)) return Checksum();
  // In place where it can be, so that only the changed bytes are written.
  std::byte* in_place = to.rows(to.bytes()).base;
  std::byte* values = in_place != nullptr ? in_place : dense_room(0);
  if (in_place == nullptr) KVLANE_TRY(to.copy(Direction::gather, values));
  for (std::uint32_t i = 0; i < count; ++i) {
    std::uint32_t change = 0;
    std::memcpy(&change, answer + i * sizeof change, sizeof change);
    if (change >> 8 < to.bytes()) values[change >> 8] = static_cast<std::byte>(change);
  }
  if (in_place == nullptr && count != 0) KVLANE_TRY(to.copy(Direction::scatter, values));
  return checksum({values, static_cast<std::size_t>(to.bytes())}, 0);
}

Result<> apply_on_gpu(const Cut& cut, Work& work, Scratch answer, Scratch spare, const Array& to) {
  const std::byte* summary = answer.device + cut.bytes() - kSummaryBytes;
  KVLANE_TRY(to.queue(work, Direction::gather, spare.device));
  KVLANE_TRY(work.launch(cuda::ApplyChanges{answer.device, summary + offsetof(ChangeSummary, count),
                                            spare.device, static_cast<std::uint32_t>(to.bytes()),
                                            static_cast<std::uint32_t>(cut.room)}));
  KVLANE_TRY(to.queue(work, Direction::scatter, spare.device));
  return queue_checksum(work, {spare.device, static_cast<std::size_t>(to.bytes())}, 0,
                        reinterpret_cast<Checksum*>(answer.host));
}

}  // namespace kvlane::feed
