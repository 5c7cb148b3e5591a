#include "agent/control_channel.h"

#include <future>
#include <thread>
#include <vector>

#include "protocol/framer.h"
#include "tests/support/results.h"

namespace kvlane::test {
namespace {

using protocol::kMaxMessageBytes;
using protocol::Message;
using protocol::SocketId;

// A channel that dials itself: peer 1 is the end that dials, and peer 2 the one that accepts.
class Loop : public testing::Test {
 protected:
  void start() {
    must(channel_->start(
        {.on_accept = [](const std::string& /*address*/) { return SocketId{2}; },
         .on_turned_away = {},
         .on_message = [this](SocketId, Message m) { received_.push_back(std::move(m)); },
         .on_failure =
             [this](SocketId peer, const Error& error, bool /*refused*/) {
               channel_->hang_up(peer);
               if (!std::exchange(failed_, true)) ended_.set_value(error);
             },
         .on_timer = [this] { on_timer_(); }}));
    channel_->dial(1, channel_->bound().address.format(), 0, "");
  }

  // Why the first end to fail did.
  Error finish() {
    Error error = ended_.get_future().get();
    channel_->stop();
    return error;
  }

  std::unique_ptr<ControlChannel> channel_ = must(ControlChannel::bind({"127.0.0.1", 0}, {}));
  std::function<void()> on_timer_;
  std::vector<Message> received_;
  bool failed_ = false;
  std::promise<Error> ended_;
};

TEST_F(Loop, CallsKeepTheirOrderAcrossThreads) {
  on_timer_ = [this] {
    channel_->send(1, protocol::Renew{1});
    std::thread([this] { channel_->send(1, protocol::Renew{2}); }).join();
    channel_->hang_up(1);
  };
  start();
  channel_->set_timer({});
  finish();
  ASSERT_EQ(received_.size(), 2U);
  EXPECT_EQ(std::get<protocol::Renew>(received_[0]).claim, 1U);
  EXPECT_EQ(std::get<protocol::Renew>(received_[1]).claim, 2U);
}

TEST_F(Loop, LongMessagesArriveWholeUpToTheLimit) {
  start();
  const protocol::Pull longest{.weights_version = std::string(kMaxMessageBytes - 170, 'v')};
  channel_->send(1, longest);
  channel_->send(1, protocol::Pull{.weights_version = std::string(kMaxMessageBytes, 'v')});
  EXPECT_TRUE(fails(Result<>(finish()), ErrorKind::corrupt, "over the limit of 4194304"));
  ASSERT_EQ(received_.size(), 1U);
  EXPECT_EQ(std::get<protocol::Pull>(received_[0]).weights_version, longest.weights_version);
}

TEST_F(Loop, APeerThatReadsNothingIsGivenUpAtTheLimit) {
  // All are queued before the channel's thread can read or write any.
  on_timer_ = [this] {
    for (int i = 0; i < 200; ++i)
      channel_->send(1, protocol::Pull{.weights_version = std::string(1 << 20, 'v')});
  };
  start();
  channel_->set_timer({});
  EXPECT_TRUE(
      fails(Result<>(finish()), ErrorKind::exhausted, "134217728 bytes of messages unread"));
}

}  // namespace
}  // namespace kvlane::test
