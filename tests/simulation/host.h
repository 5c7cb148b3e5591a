// One simulated process: a real node and a real cache. It keeps its own account of what each
// request may still do, and holds the node to that after every step.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "agent/channel/channel.h"
#include "protocol/node.h"
#include "protocol/requests.h"
#include "tests/simulation/memory.h"

namespace kvlane::simulation {

inline constexpr Ms kPeerTimeout = 100;

using Bytes = std::vector<std::byte>;
using OnEnd = std::function<void(const Result<>&)>;

class Host final : public NodeCalls {
 public:
  using Outlet = std::function<void(Host&, protocol::Action&)>;

  // `outlet` gets the actions that are for the network.
  Host(Schedule& schedule, const RankShape& shape, std::string address,
       protocol::Incarnation incarnation, Ms lease, bool victim, Outlet outlet);

  [[nodiscard]] protocol::Incarnation incarnation() const { return incarnation_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  // Faults strike only victims, and their connections.
  [[nodiscard]] bool victim() const { return victim_; }
  [[nodiscard]] const LocalCache& cache() const { return *memory_.cache(); }
  [[nodiscard]] bool has_gpu() const { return has_gpu_; }
  // Of its pulls that have succeeded.
  [[nodiscard]] const std::map<std::string, std::int64_t>& routes() const { return routes_; }
  [[nodiscard]] const std::array<std::int64_t, 3>& resumed() const { return resumed_; }
  [[nodiscard]] bool dead() const { return dead_; }
  [[nodiscard]] bool has_any(TokenRange tokens) const { return memory_.has_any(tokens); }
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
  protocol::Serial hold(std::uint64_t prompt, std::span<const std::string> sources, bool by_id,
                        Ms timeout, OnEnd on_end);
  // `sources` are tickets, or by id addresses.
  protocol::Serial pull(std::uint64_t prompt, std::span<const std::string> sources, bool by_id,
                        std::int64_t tokens, const PullOptions& options, OnEnd on_end);
  // In host_weights.cc. The pull takes a few rounds, each with a fetch from every offer.
  std::pair<protocol::Serial, std::string> offer_weights(std::uint64_t version,
                                                         std::optional<std::int64_t> readers,
                                                         Ms timeout, OnEnd on_end);
  protocol::Serial pull_weights(std::uint64_t version, std::span<const std::string> tickets,
                                protocol::Reader reader, Ms timeout, OnEnd on_end);
  void cancel(protocol::Serial serial);
  void close();

  // The network's side.

  void step(const std::function<void(protocol::Node&, protocol::Time)>& event);
  void receive(protocol::SocketId socket, protocol::Incarnation from, protocol::Message message);

  // The channels' side.

  std::optional<protocol::Permit> take_permit(protocol::LinkId link,
                                              const protocol::Wanted& wanted) override;
  void give_back(const protocol::Permit& permit, const Result<>& outcome,
                 const std::string& route) override;
  void link_ready(protocol::LinkId link) override;
  void source_opened(protocol::LinkId link, Result<protocol::Source> source) override;
  void link_failed(protocol::LinkId link, const Error& error) override;

  // For a copier or a link, around all that touches a request's blocks. This account doesn't rest
  // on the permits, and so holds the channels to them.
  void begin_copy(protocol::Serial request);
  void end_copy(protocol::Serial request);
  [[nodiscard]] protocol::Serial last_permitted() const { return last_permitted_; }

 private:
  struct Request {
    RequestKind kind;
    Ms deadline;  // An offer's is the latest that its renewals allow.
    OnEnd on_end;
    Region region{};
    protocol::OfferKey key{};
    bool cancelled = false;
    bool gated = false;
    int copies = 0;                               // In progress. A fetch's count for its pull too.
    Ms ends_at = std::numeric_limits<Ms>::max();  // Of an offer, whatever renews it.
    protocol::Serial part_of = 0;                 // Of a fetch.
  };
  // A pull of weights.
  struct Reading {
    protocol::Serial pull;
    std::uint64_t version;
    std::vector<protocol::Ticket> tickets;
    std::int64_t rounds;  // That are yet to begin.
    int fetches = 0;
    Result<> outcome{};
  };

  [[nodiscard]] protocol::Time now() const;
  protocol::Serial start(Request request, Result<protocol::PullSpec> spec);
  void stream(protocol::Serial serial, bool growing, std::vector<std::int64_t> marked);
  // A claim keeps it until the next renewal is due, and then for the lease.
  [[nodiscard]] Ms latest_end() const { return schedule_.now() + lease_ / 3 + lease_; }
  void renew(const std::function<bool(const Request&)>& is_meant);
  void open_gate_soon(protocol::Serial serial, std::function<void(const Region&)> last_work);
  void go_on_soon(const std::shared_ptr<Reading>& reading);
  void go_on(const std::shared_ptr<Reading>& reading);
  void end(const protocol::End& end);
  void check_requests() const;
  void set_timer();

  Schedule& schedule_;
  SimulatedMemory memory_;
  std::string address_;
  protocol::Incarnation incarnation_;
  Ms lease_;
  bool victim_;
  bool has_gpu_;
  Outlet outlet_;
  protocol::Time epoch_;  // No two clocks agree.
  protocol::Node node_;
  bool dead_ = false;
  bool closed_ = false;
  std::map<std::string, std::int64_t> routes_;
  std::array<std::int64_t, 3> resumed_{};  // By Resumed::What.
  protocol::Serial last_permitted_ = 0;
  Ms frozen_until_ = 0;
  std::deque<std::function<void()>> deferred_;
  protocol::Time timer_at_ = protocol::Time::max();
  protocol::Serial last_serial_ = 0;
  std::map<protocol::Serial, Request> requests_;
  // Which offer each claim is of.
  std::map<std::pair<protocol::Incarnation, protocol::ClaimId>, std::function<bool(const Request&)>>
      claims_;
};

}  // namespace kvlane::simulation
