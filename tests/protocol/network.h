// Nodes joined by a network and a clock that move only when a test says so.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "protocol/node.h"
#include "protocol/requests.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {

class Network {
 public:
  static constexpr protocol::Duration kLease{300};
  static constexpr protocol::Duration kPeerTimeout{10'000};

  struct Traits {
    protocol::Duration lease = kLease;
    std::int64_t cards = 1;
    bool heals = true;  // Otherwise it is of the first release.
    bool gpu = false;   // All hosts that have one are on one machine.
  };

  struct Host {
    Host(const CacheShape& shape, std::string name, protocol::Incarnation incarnation,
         const Traits& traits)
        : cache(shape),
          local(cache.local()),
          address(std::move(name)),
          node({.cache = local,
                .incarnation = incarnation,
                .address = address,
                .transports = {"test"},
                .locality = traits.gpu ? "machine" : "",
                .lease = traits.lease,
                .peer_timeout = kPeerTimeout,
                .capacity = {.slot_bytes = traits.heals ? protocol::kPlainSlotBytes : 0,
                             .cards = traits.cards,
                             .gpu = traits.gpu}}) {}

    TestCache cache;
    std::shared_ptr<const LocalCache> local;
    std::string address;
    protocol::Node node;
    bool frozen = false;       // It gets neither messages nor ticks.
    bool unreachable = false;  // Connections to it and from it are reset as they are made.
    bool links_open = true;
    int closed_links = 0;
    std::map<protocol::Resumed::What, int> resumed;
  };
  using Endpoint = std::pair<Host*, protocol::SocketId>;

  // A later host at the same address replaces the earlier for new connections.
  Host& add(const CacheShape& shape = {}, std::string address = "") {
    return add(shape, std::move(address), Traits());
  }
  Host& add(const CacheShape& shape, std::string address, const Traits& traits) {
    if (address.empty()) address = "host:" + std::to_string(hosts_.size());
    return *(listeners_[address] = &hosts_.emplace_back(shape, address, hosts_.size() + 1, traits));
  }

  std::pair<protocol::Serial, std::string> offer(Host& host, const OfferOptions& options = {}) {
    auto spec = must(
        protocol::make_offer(*host.local, "request", Blocks{0, 1}, 8, options, {11, ++serial_}));
    return {serial_, must(host.node.offer(now_, serial_, std::move(spec)))};
  }

  protocol::Serial pull(Host& host, const std::vector<std::string>& tickets,
                        const PullOptions& options = {}, std::int64_t tokens = 8) {
    return start(host, protocol::make_pull(*host.local, tickets, Blocks{2, 3, 4}, tokens, options));
  }

  protocol::Serial pull_by_id(Host& host, const std::vector<std::string>& addresses,
                              std::int64_t tokens = 8) {
    return start(host, protocol::make_pull_by_id(*host.local, "request", addresses, Blocks{2, 3},
                                                 tokens, {}));
  }

  protocol::Serial hold(Host& host, const std::vector<std::string>& tickets) {
    return start(host, protocol::make_hold(tickets, {.timeout_seconds = 60}));
  }

  // Delivers control messages until none is left. Chunks move only when a test moves them.
  void settle() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (Host& host : hosts_) {
        for (protocol::Action& action : host.node.take_actions()) {
          std::visit([&](auto& a) { carry_out(host, a); }, action);
          moved = true;
        }
      }
      for (auto& [to, text] : std::exchange(in_flight_, {})) moved |= deliver(to, text);
    }
  }

  // Lets time pass, from one deadline to the next.
  void pass(protocol::Duration time) {
    for (const auto end = now_ + time; settle(), now_ < end;) {
      protocol::Time next = end;
      for (const Host& host : hosts_) {
        if (!host.frozen) next = std::min(next, host.node.next_deadline());
      }
      now_ = std::max(now_, next);
      for (Host& host : hosts_) {
        if (!host.frozen) host.node.tick(now_);
      }
    }
  }

  // The two ends of the latest link with that index from `prefill` to `decode`.
  std::pair<protocol::LinkId, protocol::LinkId> link(Host& prefill, Host& decode,
                                                     std::int64_t index = 0) {
    settle();
    const auto [near, far] = peers_.at({&prefill, &decode});
    const auto latest = [&](Host& host, protocol::PeerId peer) {
      return protocol::LinkId{peer, index, epochs_[{&host, peer, index}]};
    };
    return {latest(prefill, near), latest(decode, far)};
  }

  // The ranges of the chunks that prefill has for decode, up to `most`.
  std::vector<protocol::ChunkRange> gather(Host& prefill, Host& decode, std::int64_t bytes = 128,
                                           std::int64_t index = 0, std::size_t most = 1000) {
    const protocol::LinkId id = link(prefill, decode, index).first;
    std::vector<protocol::ChunkRange> ranges;
    while (ranges.size() < most) {
      const auto permit = prefill.node.take_permit(now_, id, bytes);
      if (!permit) break;
      ranges.push_back(permit->range);
      prefill.node.give_back(now_, *permit, {}, "");
    }
    return ranges;
  }

  // Returns whether decode wanted the chunk.
  bool insert(Host& prefill, Host& decode, const protocol::ChunkRange& range, bool intact = true,
              std::int64_t index = 0) {
    const auto permit = decode.node.take_permit(now_, link(prefill, decode, index).second, range);
    const Result<> outcome = intact ? Result<>() : Error{ErrorKind::corrupt, "a bad checksum"};
    if (permit) decode.node.give_back(now_, *permit, outcome, "test");
    return permit.has_value();
  }

  void transfer(Host& prefill, Host& decode, std::int64_t index = 0) {
    for (const auto& range : gather(prefill, decode, 128, index))
      insert(prefill, decode, range, true, index);
  }

  // Resets all of the host's connections. What the hosts have yet to send on them is lost.
  void cut(Host& host) {
    std::vector<Endpoint> both;
    std::erase_if(ends_, [&](const auto& entry) {
      if (entry.first.first != &host && entry.second.first != &host) return false;
      both.push_back(entry.first);
      return true;
    });
    for (const Endpoint& end : both) in_flight_.emplace_back(end, "");
  }

  void kill(Host& host) {
    host.frozen = true;
    listeners_.erase(host.address);
    cut(host);
  }

  // ErrorKind::still_running until the request has ended.
  Result<> outcome(protocol::Serial request) {
    settle();
    const auto found = outcomes_.find(request);
    return found == outcomes_.end() ? Error{ErrorKind::still_running} : found->second;
  }
  bool running(protocol::Serial request) {
    return fails(outcome(request), ErrorKind::still_running);
  }

  [[nodiscard]] protocol::Time now() const { return now_; }

  bool repeat_requests = false;  // Delivers every message about a claim twice.
  std::map<protocol::Serial, std::vector<std::int64_t>> arrived;  // Each pull's layers, in order.

 private:
  protocol::Serial start(Host& host, Result<protocol::PullSpec> spec) {
    must(host.node.pull(now_, ++serial_, must(std::move(spec))));
    return serial_;
  }

  // An empty text is the end of the stream.
  bool deliver(const Endpoint& to, const std::string& text) {
    if (to.first->frozen) {
      in_flight_.emplace_back(to, text);
      return false;
    }
    if (text.empty()) {
      to.first->node.disconnected(now_, to.second, {ErrorKind::peer_lost, "closed"});
      return true;
    }
    const bool repeat = repeat_requests && text.find("\"claim\":") != std::string::npos;
    for (int i = 0; i < (repeat ? 2 : 1); ++i) {
      to.first->node.receive(now_, to.second, must(protocol::decode(text)));
    }
    return true;
  }

  void post(const Endpoint& from, std::string text) {
    if (ends_.contains(from)) in_flight_.emplace_back(ends_.at(from), std::move(text));
  }

  void carry_out(Host& host, const protocol::Dial& dial) {
    const bool refused = !listeners_.contains(dial.address);
    if (refused || host.unreachable || listeners_.at(dial.address)->unreachable)
      return host.node.disconnected(now_, dial.socket, {ErrorKind::peer_lost, "no"}, refused);
    Host* other = listeners_.at(dial.address);
    const protocol::SocketId accepted = must(other->node.accept(now_, host.address));
    ends_[{&host, dial.socket}] = {other, accepted};
    ends_[{other, accepted}] = {&host, dial.socket};
  }
  void carry_out(Host& host, const protocol::Send& send) {
    const auto* hello = std::get_if<protocol::Hello>(&send.message);
    if (hello != nullptr && hello->resumption.session == send.socket &&
        ends_.contains({&host, send.socket})) {
      const auto [prefill, socket] = ends_.at({&host, send.socket});
      peers_[{prefill, &host}] = {socket, send.socket};
    }
    post({&host, send.socket}, protocol::encode(send.message));
  }
  void carry_out(Host& host, const protocol::HangUp& hang_up) { post({&host, hang_up.socket}, ""); }
  void carry_out(Host& host, const protocol::OpenLink& open) {
    if (!host.links_open)
      return host.node.link_failed(now_, open.link, {ErrorKind::io, "it won't open"});
    epochs_[{&host, open.link.peer, open.link.index}] = open.link.epoch;
    host.node.link_opened(open.link, "link");
  }
  static void carry_out(Host& host, const protocol::ConnectLink& connect) {
    host.node.link_ready(connect.link);
  }
  static void carry_out(Host& host, const protocol::CloseLink& /*close*/) { ++host.closed_links; }
  static void carry_out(Host& host, const protocol::Resumed& news) { ++host.resumed[news.what]; }
  static void carry_out(Host& /*host*/, const protocol::WakeLinks& /*start*/) {}
  static void carry_out(Host& /*host*/, const protocol::Served& /*served*/) {}
  static void carry_out(Host& /*host*/, const protocol::Warn& /*warn*/) {}
  void carry_out(Host& /*host*/, const protocol::Arrived& news) {
    for (const std::int64_t layer : news.layers) arrived[news.request].push_back(layer);
  }
  void carry_out(Host& /*host*/, const protocol::End& end) {
    EXPECT_TRUE(outcomes_.emplace(end.request, end.outcome).second) << "a request ended twice";
  }

  protocol::Time now_;
  protocol::Serial serial_ = 0;
  std::deque<Host> hosts_;
  std::map<std::string, Host*> listeners_;
  std::map<Endpoint, Endpoint> ends_;
  std::map<std::pair<Host*, Host*>, std::pair<protocol::PeerId, protocol::PeerId>> peers_;
  std::map<std::tuple<Host*, protocol::PeerId, std::int64_t>, std::int64_t> epochs_;
  std::vector<std::pair<Endpoint, std::string>> in_flight_;
  std::map<protocol::Serial, Result<>> outcomes_;
};

}  // namespace kvlane::test
