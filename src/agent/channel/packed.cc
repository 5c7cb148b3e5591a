#include "agent/channel/packed.h"

#include "agent/channel/chunk.h"
#include "core/error.h"

namespace kvlane {

PackedSender::PackedSender(ChannelContext context, std::unique_ptr<transport::Sender> link)
    : Channel(std::move(context)), link_(std::move(link)) {
  link_->listen(events());
}

// The slot comes first, so that a permit never waits for a peer.
bool PackedSender::take_turn() {
  std::optional<transport::Slot> slot = link_->take();
  auto permit = slot ? take_permit(slot->bytes.size()) : std::nullopt;
  if (!slot || !permit) return false;
  slot->shrink(permit->range.bytes);
  ChunkHeader header = ChunkHeader::of(permit->range);
  copy({std::move(*permit), std::move(*slot)}, header.payload_seed(), nullptr,
       [this, header](Flight& flight, const Result<Checksum>& sum) mutable {
         if (!sum) return context_.node.give_back(flight.permit, sum.error(), "");
         header.payload_sum = *sum;
         flight.slot.label = header.label();
         count(meter_, link_->route(), flight.permit);
         if (!*closed_) link_->submit(std::move(flight.slot));
         context_.node.give_back(flight.permit, {}, "");
       });
  return true;
}

PackedReceiver::PackedReceiver(ChannelContext context, std::unique_ptr<transport::Receiver> link)
    : Channel(std::move(context)), link_(std::move(link)) {
  transport::LinkEvents all = events();
  all.on_chunk = [this](transport::Slot slot) { insert(std::move(slot)); };
  all.on_ready = [this] { context_.node.link_ready(context_.link); };
  link_->listen(std::move(all));
}

void PackedReceiver::insert(transport::Slot slot) {
  // A damaged header doesn't say whose chunk was lost, so all of the peer's pulls must fail.
  const auto header = ChunkHeader::read(slot.label, slot.bytes.size());
  if (!header) return context_.node.link_failed(context_.link, header.error());
  auto permit = context_.node.take_permit(context_.link, header->range);
  if (!permit) return;
  count(meter_, link_->route(), *permit);
  copy({std::move(*permit), std::move(slot)}, header->payload_seed(), nullptr,
       [this, expected = header->payload_sum](const Flight& flight, const Result<Checksum>& sum) {
         Result<> outcome = sum ? Result<>() : sum.error();
         if (sum && *sum != expected) {
           outcome = fail(ErrorKind::corrupt, "the chunk at offset {} failed its checksum",
                          flight.permit.range.offset);
         }
         context_.node.give_back(flight.permit, outcome, link_->route());
       });
}

}  // namespace kvlane
