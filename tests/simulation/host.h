// One simulated process: a real node and a real cache. It keeps its own account of what each
// request may still do, and holds the node to that after every step.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "protocol/node.h"
#include "protocol/requests.h"
#include "tests/simulation/memory.h"

namespace kvlane::simulation {

inline constexpr Ms kLease = 60;
inline constexpr Ms kPeerTimeout = 100;

using Bytes = std::vector<std::byte>;
using OnEnd = std::function<void(const Result<>&)>;

class Host {
 public:
  using Outlet = std::function<void(Host&, protocol::Action&)>;

  // `outlet` gets the actions that are for the network.
  Host(Schedule& schedule, const RankShape& shape, std::string address,
       protocol::Incarnation incarnation, bool victim, Outlet outlet);

  [[nodiscard]] const std::string& address() const { return address_; }
  // Faults strike only victims, and their connections.
  [[nodiscard]] bool victim() const { return victim_; }
  [[nodiscard]] const LocalCache& cache() const { return *memory_.cache(); }
  [[nodiscard]] std::int64_t direct_pulls() const { return direct_pulls_; }
  [[nodiscard]] bool dead() const { return dead_; }
  [[nodiscard]] bool idle() const { return dead_ || (requests_.empty() && deferred_.empty()); }

  // Does that now, or once the process has thawed, or never if it is dead. All that follows must be
  // called from within it.
  void run(std::function<void()> event);
  void freeze(Ms time);
  void die() { dead_ = true; }

  // The caller's side.

  void change_scales() { memory_.change_scales(schedule_); }
  // Unless it is ready, the host goes on to compute and mark it piece by piece.
  std::pair<protocol::Serial, std::string> offer(std::uint64_t prompt, std::int64_t tokens,
                                                 const OfferOptions& options, OnEnd on_end);
  protocol::Serial hold(std::span<const std::string> tickets, Ms timeout, OnEnd on_end);
  // `sources` are tickets, or by id addresses.
  protocol::Serial pull(std::uint64_t prompt, std::span<const std::string> sources, bool by_id,
                        std::int64_t tokens, const PullOptions& options, OnEnd on_end);
  void cancel(protocol::Serial serial);
  void close();

  // The network's side.

  void step(const std::function<void(protocol::Node&, protocol::Time)>& event);
  void receive(protocol::PeerId peer, protocol::Message message);
  // A copy takes `time`, in which anything may happen. Returns false if there is nothing to send.
  bool gather(protocol::PeerId peer, std::int64_t max_bytes, Ms time,
              std::function<void(Bytes)> send);
  void insert(protocol::PeerId peer, Bytes chunk, Ms time);
  std::optional<protocol::Chunk> begin_read(protocol::PeerId peer, std::int64_t max_bytes);
  // It copies what prefill's blocks hold by now. One that fails still writes some of that.
  void end_read(const protocol::Source& source, const protocol::Chunk& chunk,
                const Result<>& outcome);

 private:
  struct Request {
    RequestKind kind;
    Ms deadline;  // An offer's is the latest that its renewals allow.
    OnEnd on_end;
    Region region{};
    protocol::OfferKey key{};
    bool cancelled = false;
    int copies = 0;  // In progress.
  };

  [[nodiscard]] protocol::Time now() const;
  protocol::Serial start(Request request, Result<protocol::PullSpec> spec);
  void stream(protocol::Serial serial, std::vector<std::int64_t> marked);
  void renew(const std::function<bool(const Request&)>& is_meant);
  Request& begin_copy(const protocol::Chunk& chunk);
  void end(const protocol::End& end);
  void check_requests() const;
  void set_timer();

  Schedule& schedule_;
  SimulatedMemory memory_;
  std::string address_;
  bool victim_;
  Outlet outlet_;
  protocol::Time epoch_;  // No two clocks agree.
  protocol::Node node_;
  bool dead_ = false;
  bool closed_ = false;
  std::int64_t direct_pulls_ = 0;
  Ms frozen_until_ = 0;
  std::deque<std::function<void()>> deferred_;
  protocol::Time timer_at_ = protocol::Time::max();
  protocol::Serial last_serial_ = 0;
  std::map<protocol::Serial, Request> requests_;
  // Which offer each claim is of.
  std::map<std::pair<protocol::PeerId, protocol::ClaimId>, std::function<bool(const Request&)>>
      claims_;
};

}  // namespace kvlane::simulation
