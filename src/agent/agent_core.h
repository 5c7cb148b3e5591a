// Runs the protocol: feeds the node events from the caller and from its own threads, under one
// lock that is never held across a copy or a wait, and carries out its actions.
#pragma once

#include <unistd.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "agent/control_channel.h"
#include "agent/data_path.h"
#include "agent/fences.h"
#include "agent/metrics.h"
#include "agent/request_state.h"
#include "agent/trust.h"
#include "core/log.h"
#include "device/after.h"
#include "kvlane/agent.h"
#include "protocol/node.h"

namespace kvlane {

class AgentCore : public std::enable_shared_from_this<AgentCore> {
 public:
  using TransportFactory =
      std::function<Result<std::unique_ptr<transport::Transport>>(const transport::Options&)>;

  // The caller must close the core before it lets go of it.
  static Result<std::shared_ptr<AgentCore>> create(const std::shared_ptr<const LocalCache>& cache,
                                                   const AgentOptions& options,
                                                   const TransportFactory& make_transport,
                                                   DataPath::CopierFilter filter = {});

  static const std::shared_ptr<AgentCore>& of(const Agent& agent) { return agent.core_; }
  static Agent wrap(std::shared_ptr<AgentCore> core) { return Agent(std::move(core)); }

  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] const LocalCache& cache() const { return *cache_; }
  [[nodiscard]] const Trust& trust() const { return trust_; }
  [[nodiscard]] Metrics& metrics() { return metrics_; }

  Result<Handle> offer(protocol::OfferSpec spec, const After& after = {});
  // `loan` is let go of under the agent's lock, before the offer is done.
  Result<Handle> offer_weights(protocol::OfferSpec spec, std::shared_ptr<const void> loan);
  Result<> mark_ready(protocol::Serial serial, const Readiness& ready);
  Result<Handle> pull(protocol::PullSpec spec, const After& after = {});
  // Ends a pull of weights.
  void conclude(protocol::Serial serial, const Result<>& outcome);
  void cancel(protocol::Serial serial);
  std::vector<Handle> poll();
  AgentStats stats();
  void close();
  // Fails in a forked child, where nothing would ever end.
  Result<> check_process() const;

 private:
  AgentCore(protocol::Config config, Trust trust);

  Result<> start(std::unique_ptr<ControlChannel> control,
                 std::unique_ptr<transport::Transport> transport, LanePlan lanes,
                 DataPath::CopierFilter filter);
  void step(const std::function<void(protocol::Node&, protocol::Time)>& event);
  // Starts a request, whose state `begin` may still fill in.
  Result<Handle> submit(RequestKind kind, std::string_view request_id, TokenRange tokens,
                        const SharedEvent& gate,
                        const std::function<Result<>(RequestState&, protocol::Time)>& begin);
  // Null for a cache in host memory.
  Result<SharedEvent> mark(const After& after, std::optional<protocol::Serial> offer = {});
  // Runs `event` once the fence has passed. Needs the lock.
  void await(protocol::Serial serial, SharedEvent fence,
             std::function<void(protocol::Node&, protocol::Time)> event);
  void carry_out(protocol::Action action);
  void note_disconnect(const Error& reason);
  void log_about_peer(LogLevel level, std::string text);
  void arrive(const protocol::Arrived& arrived);
  void end(protocol::End end);
  void report(const std::shared_ptr<RequestState>& request, const protocol::End& end);

  std::shared_ptr<const LocalCache> cache_;
  std::string address_;
  Trust trust_;
  Metrics metrics_;
  Marker marker_;
  Fences fences_;
  std::once_flag closed_;
  pid_t process_ = getpid();
  std::shared_ptr<AgentCore> leaked_;

  std::mutex mutex_;  // For all that follows.
  protocol::Node node_;
  std::unique_ptr<ControlChannel> control_;
  std::unique_ptr<DataPath> data_;
  protocol::Time timer_at_ = protocol::Time::max();
  std::unordered_map<protocol::Serial, std::shared_ptr<RequestState>> running_;
  std::int64_t pinned_blocks_ = 0;
  std::deque<Handle> ended_;
  protocol::Time peer_lines_since_;
  int peer_lines_ = 0;
};

}  // namespace kvlane
