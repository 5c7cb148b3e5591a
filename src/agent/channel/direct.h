// The channels on which decode fetches the payload from prefill's cache by itself.
#pragma once

#include <memory>
#include <string>

#include "agent/channel/packed.h"

namespace kvlane {

class DirectChannel : public PackedReceiver {
 public:
  DirectChannel(ChannelContext context, std::unique_ptr<transport::Receiver> link,
                protocol::Source source, const transport::PeerPool& pool)
      : PackedReceiver(std::move(context), std::move(link)),
        source_(std::move(source)),
        route_(pool.route),
        piece_bytes_(pool.piece_bytes),
        memory_(pool.memory) {}

 protected:
  std::optional<protocol::Permit> take_piece();
  // Has the copier do its part, and gives the permit back.
  void finish(protocol::Permit permit, const LocalCache* mapped);

  protocol::Source source_;
  std::string route_;

 private:
  std::size_t piece_bytes_;
  transport::Memory memory_;
  LinkMeter meter_;
};

// One copy from a mapping, which also reshards and converts.
class MappedChannel final : public DirectChannel {
 public:
  using DirectChannel::DirectChannel;

  bool take_turn() override;
};

// A read on the link for each run.
class ReadChannel final : public DirectChannel {
 public:
  using DirectChannel::DirectChannel;

  bool take_turn() override;
};

}  // namespace kvlane
