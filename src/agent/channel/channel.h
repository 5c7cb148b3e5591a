// Turns the node's permits into copies and into traffic on one link.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "agent/channel/copier.h"
#include "protocol/actions.h"
#include "transport/transport.h"

namespace kvlane {

// The node's calls of the same names, for any thread.
class NodeCalls {
 public:
  virtual std::optional<protocol::Permit> take_permit(protocol::LinkId link,
                                                      const protocol::Wanted& wanted) = 0;
  virtual void give_back(const protocol::Permit& permit, const Result<>& outcome,
                         const std::string& route) = 0;
  virtual void link_ready(protocol::LinkId link) = 0;
  virtual void source_opened(protocol::LinkId link, Result<protocol::Source> source) = 0;
  virtual void link_failed(protocol::LinkId link, const Error& error) = 0;

 protected:
  ~NodeCalls() = default;
};

// Counts a link's bytes. The link counts as open until the last copy of this is gone.
using LinkMeter = std::function<void(std::int64_t bytes)>;

// The references outlive the channel and its reads.
struct ChannelContext {
  protocol::LinkId link;
  const LocalCache& cache;
  NodeCalls& node;
  std::shared_ptr<Copier> copier;
  std::function<LinkMeter(const std::string& route, bool sender)> make_meter;
};

// It is made and destroyed on the set-up loop, and belongs to a lane in between.
class Channel {
 public:
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  [[nodiscard]] virtual transport::Link& link() = 0;

  // The node may have permits for it again.
  void wake() { has_work_ = true; }
  [[nodiscard]] bool has_work() const { return has_work_ && !*closed_; }
  // Starts on one permit, if the link has room for that. Returns whether it did.
  virtual bool take_turn() = 0;

  // It starts nothing more. Its link may be stopped once it is no longer busy.
  void close() { *closed_ = true; }
  [[nodiscard]] bool busy() const { return !flights_.empty(); }

 protected:
  // A permit whose copy is under way.
  struct Flight {
    protocol::Permit permit;
    transport::Slot slot{};
  };
  using Landed = std::function<void(Flight&, const Result<Checksum>&)>;

  explicit Channel(ChannelContext context) : context_(std::move(context)) {}

  std::optional<protocol::Permit> take_permit(std::size_t max_bytes);
  // `source` and `seed` are those of a Copy.
  void copy(Flight flight, std::uint64_t seed, const LocalCache* source, Landed landed);
  // `meter` starts with the first bytes, which show the route.
  void count(LinkMeter& meter, const std::string& route, const protocol::Permit& permit) const;
  [[nodiscard]] std::size_t flights() const { return flights_.size(); }
  [[nodiscard]] transport::LinkEvents events();

  ChannelContext context_;
  bool has_work_ = true;
  std::shared_ptr<bool> closed_ = std::make_shared<bool>();  // Reads may outlast the channel.

 private:
  std::list<Flight> flights_;
};

using LinkEnd =
    std::variant<std::unique_ptr<transport::Sender>, std::unique_ptr<transport::Receiver>>;

// Connects the link, and on decode opens prefill's cache if the command says so. The channel is
// that of the best way that has worked.
Result<std::unique_ptr<Channel>> open_channel(ChannelContext context, LinkEnd link,
                                              const protocol::ConnectLink& command);

}  // namespace kvlane
