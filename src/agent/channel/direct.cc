#include "agent/channel/direct.h"

#include "cache/direct_copy.h"

namespace kvlane {

std::optional<protocol::Permit> DirectChannel::take_piece() {
  auto permit = take_permit(piece_bytes_);
  if (permit) count(meter_, route_, *permit);
  return permit;
}

void DirectChannel::finish(protocol::Permit permit, const LocalCache* mapped) {
  Flight piece{std::move(permit)};
  piece.slot.memory = memory_;
  copy(std::move(piece), 0, mapped, [this](const Flight& flight, const Result<Checksum>& done) {
    context_.node.give_back(flight.permit, done ? Result<>() : done.error(), route_);
  });
}

bool MappedChannel::take_turn() {
  // Enough to keep a GPU busy, and to leave room for other peers.
  constexpr std::size_t kMostCopies = 3;
  auto permit = flights() < kMostCopies ? take_piece() : std::nullopt;
  if (!permit) return false;
  finish(std::move(*permit), source_.cache.get());
  return true;
}

bool ReadChannel::take_turn() {
  const auto permit = link_->can_read() ? take_piece() : std::nullopt;
  if (!permit) return false;
  transport::Read read;
  for_each_run({*source_.cache, *permit->source}, {context_.cache, *permit->selection},
               permit->range.offset, permit->range.bytes,
               [&](const std::byte* there, std::byte* here, std::int64_t bytes) {
                 read.runs.push_back({here, reinterpret_cast<std::uintptr_t>(there),
                                      static_cast<std::size_t>(bytes)});
               });
  read.done = [this, &node = context_.node, closed = closed_, permit = *permit](Result<> outcome) {
    if (outcome && !*closed) return finish(permit, nullptr);
    if (outcome) outcome = Error{ErrorKind::peer_lost, "the link was closed"};
    node.give_back(permit, outcome, "");
  };
  link_->read(std::move(read));
  return true;
}

}  // namespace kvlane
