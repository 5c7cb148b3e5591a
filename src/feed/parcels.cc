#include "feed/parcels.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "kernels/copy.h"

namespace kvlane::feed {
namespace {

// A GPU takes so many cuts between two waits, which bounds its scratch.
constexpr std::size_t kCutsInStep = 16;

class WordParcel final : public Parcel {
 public:
  WordParcel(Direction direction, std::shared_ptr<Words> words)
      : direction_(direction), words_(std::move(words)) {}

  [[nodiscard]] std::int64_t bytes() const override { return std::ssize(all()); }
  [[nodiscard]] std::int64_t align(std::int64_t offset) const override { return offset; }
  [[nodiscard]] Gpu* gpu() const override { return nullptr; }
  Result<Checksum> move(std::int64_t offset, std::span<std::byte> chunk,
                        std::uint64_t seed) const override {
    const Walk walk = Walk::flat(all());
    return direction_ == Direction::gather
               ? gather({&walk, 1}, offset, chunk, seed, Stores::cached)
               : scatter(chunk, {&walk, 1}, offset, seed, Stores::cached);
  }

 private:
  [[nodiscard]] std::span<const std::byte> all() const { return std::as_bytes(std::span(*words_)); }

  Direction direction_;
  std::shared_ptr<Words> words_;
};

}  // namespace

SharedParcel parcel_of_words(Direction direction, std::shared_ptr<Words> words) {
  return std::make_shared<const WordParcel>(direction, std::move(words));
}

Result<> queue_checksum(Work& work, std::span<const std::byte> bytes, std::uint64_t seed,
                        Checksum* result) {
  KVLANE_ASSIGN(const Scratch tally, work.scratch(sizeof(cuda::Tally)));
  KVLANE_TRY(work.zero(tally.device, sizeof(cuda::Tally)));
  return work.launch(
      cuda::Sum{{bytes.data(), seed, reinterpret_cast<cuda::Tally*>(tally.device), result},
                std::ssize(bytes)});
}

void CutParcel::add(Cut cut, Gpu* gpu) {
  starts_.push_back(starts_.back() + cut.bytes());
  cuts_.push_back(std::move(cut));
  if (gpu != nullptr) gpu_ = gpu;
}

std::size_t CutParcel::index_at(std::int64_t offset) const {
  return std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
}

std::int64_t CutParcel::align(std::int64_t offset) const { return starts_[index_at(offset)]; }

Result<Checksum> CutParcel::move(std::int64_t offset, std::span<std::byte> chunk,
                                 std::uint64_t seed) const {
  const std::size_t first = index_at(offset);
  const std::size_t end = index_at(offset + std::ssize(chunk));
  std::unique_ptr<Stream> stream;
  if (gpu_ != nullptr) {
    KVLANE_ASSIGN(stream, gpu_->make_stream());
  }
  // A checksum is made of plain sums, so each step takes its own while its bytes are at hand.
  Checksum sum;
  const std::size_t step = stream ? kCutsInStep : 1;
  for (std::size_t index = first; index < end; index += step) {
    const std::int64_t at = starts_[index] - offset;
    const std::uint64_t own_seed = seed + static_cast<std::uint64_t>(at) / 8 * kChecksumStep;
    Checksum part;
    if (stream) {
      KVLANE_ASSIGN(part,
                    move_on_gpu(*stream, index, std::min(end, index + step), &chunk[at], own_seed));
    } else {
      KVLANE_TRY(move_on_host(index, &chunk[at]));
      part = checksum(chunk.subspan(at, cuts_[index].bytes()), own_seed);
    }
    sum = {sum.words + part.words, sum.products + part.products};
  }
  return sum;
}

// By way of the GPU's own memory, so that a pinned chunk crosses PCIe only once.
Result<Checksum> CutParcel::move_on_gpu(Stream& stream, std::size_t first, std::size_t end,
                                        std::byte* place, std::uint64_t seed) const {
  const bool fills = direction_ == Direction::gather;
  const auto bytes = static_cast<std::size_t>(starts_[end] - starts_[first]);
  Work work(*gpu_, stream);
  KVLANE_ASSIGN(const Scratch answers, work.scratch(bytes + sizeof(Checksum)));
  KVLANE_ASSIGN(const Scratch spare, work.scratch(fills ? kMaxCutElements * 8 : kMaxCutBytes));
  KVLANE_TRY(fills ? work.zero(answers.device, bytes) : work.copy(answers.device, place, bytes));
  for (std::size_t index = first; index < end; ++index) {
    const std::int64_t at = starts_[index] - starts_[first];
    KVLANE_TRY(queue(index, work, {answers.host + at, answers.device + at}, spare));
  }
  auto* sum = reinterpret_cast<Checksum*>(answers.host + bytes);
  KVLANE_TRY(queue_checksum(work, {answers.device, bytes}, seed, sum));
  if (fills) KVLANE_TRY(work.copy(place, answers.device, bytes));
  KVLANE_TRY(work.seal());
  KVLANE_TRY(work.wait());
  for (std::size_t index = first; index < end; ++index)
    KVLANE_TRY(land(index, answers.host + starts_[index] - starts_[first]));
  return *sum;
}

}  // namespace kvlane::feed
