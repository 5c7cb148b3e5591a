#include "agent/channel/channel.h"

#include "agent/channel/direct.h"
#include "agent/channel/packed.h"
#include "agent/channel/source.h"
#include "core/error.h"

namespace kvlane {

std::optional<protocol::Permit> Channel::take_permit(std::size_t max_bytes) {
  auto permit = context_.node.take_permit(context_.link, static_cast<std::int64_t>(max_bytes));
  has_work_ = permit.has_value();
  return permit;
}

void Channel::copy(Flight flight, std::uint64_t seed, const LocalCache* source, Landed landed) {
  const auto at = flights_.insert(flights_.end(), std::move(flight));
  context_.copier->start({&at->permit, at->slot.bytes, at->slot.memory, seed, source},
                         [this, at, landed = std::move(landed)](const Result<Checksum>& sum) {
                           landed(*at, sum);
                           flights_.erase(at);
                         });
}

void Channel::count(LinkMeter& meter, const std::string& route,
                    const protocol::Permit& permit) const {
  if (!meter) meter = context_.make_meter(route, permit.kind == protocol::Permit::Kind::gather);
  meter(permit.range.bytes);
}

transport::LinkEvents Channel::events() {
  return {.on_failure = [this](const Error& error) {
    context_.node.link_failed(context_.link, error);
  }};
}

Result<std::unique_ptr<Channel>> open_channel(ChannelContext context, LinkEnd link,
                                              const protocol::ConnectLink& command) {
  KVLANE_TRY(std::visit([&](const auto& end) { return end->connect(command.address); }, link));
  if (auto* sender = std::get_if<0>(&link))
    return std::make_unique<PackedSender>(std::move(context), std::move(*sender));

  auto& receiver = std::get<1>(link);
  if (!command.source)
    return std::make_unique<PackedReceiver>(std::move(context), std::move(receiver));
  const auto pool = receiver->open_pool();
  const auto source = pool ? view_source(*pool, command) : pool.error();
  context.node.source_opened(command.link, source);
  if (!source) return std::make_unique<PackedReceiver>(std::move(context), std::move(receiver));
  if (source->mapped)
    return std::make_unique<MappedChannel>(std::move(context), std::move(receiver), *source, *pool);
  return std::make_unique<ReadChannel>(std::move(context), std::move(receiver), *source, *pool);
}

}  // namespace kvlane
