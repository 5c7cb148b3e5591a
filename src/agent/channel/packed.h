// The packed path: prefill gathers chunks into slots, and decode inserts and verifies them.
#pragma once

#include <memory>

#include "agent/channel/channel.h"

namespace kvlane {

class PackedSender final : public Channel {
 public:
  PackedSender(ChannelContext context, std::unique_ptr<transport::Sender> link);

  [[nodiscard]] transport::Link& link() override { return *link_; }
  bool take_turn() override;

 private:
  std::unique_ptr<transport::Sender> link_;
  LinkMeter meter_;
};

// Prefill may send chunks on any path, so decode's other channels extend this one.
class PackedReceiver : public Channel {
 public:
  PackedReceiver(ChannelContext context, std::unique_ptr<transport::Receiver> link);

  [[nodiscard]] transport::Link& link() override { return *link_; }
  bool take_turn() override { return has_work_ = false; }

 protected:
  std::unique_ptr<transport::Receiver> link_;

 private:
  void insert(transport::Slot slot);

  LinkMeter meter_;
};

}  // namespace kvlane
