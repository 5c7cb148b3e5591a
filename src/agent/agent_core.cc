#include "agent/agent_core.h"

#include <atomic>
#include <type_traits>
#include <utility>

#include "agent/settings.h"
#include "agent/system.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "core/thread.h"

namespace kvlane {
namespace {

using protocol::Node;
using protocol::SocketId;
using protocol::Time;

// A caller that only waits never polls, so the list must be bounded. One that polls loses nothing,
// since fewer than this can be in flight.
constexpr std::size_t kMaxEnded = 100'000;
static_assert(kMaxEnded > protocol::kMaxRequests);

Result<std::string> advertised_address(const ControlChannel::Bound& bound,
                                       const std::string& advertise) {
  if (advertise.empty()) {
    if (!bound.wildcard) return bound.address.format();
    return invalid("peers can't dial {}; set `advertise` to this host's address, or listen on that",
                   bound.address.host);
  }
  KVLANE_ASSIGN(Address address, within("advertise", Address::parse(advertise, 0)));
  if (address.host == "0.0.0.0" || address.host == "::") {
    return invalid("advertise: peers can't dial {}; give this host's address", address.host);
  }
  if (address.port == 0) address.port = bound.address.port;
  return address.format();
}

// Says where in the network the agent is, and so which devices its links take by default.
void find_place(transport::Options& options, const ControlChannel::Bound& bound,
                const std::string& advertised) {
  options.loopback_only = bound.loopback;
  options.home = transport::find_home(
      bound.wildcard ? Address::parse(advertised).value_or(Address()).host : bound.address.host);
  if (bound.loopback) return;
  if (options.gpu != nullptr) options.cards = cards_of_gpu(options.gpu->device().index);
  if (options.cards.nearest.empty()) options.cards = transport::sort_cards_for_host(options.home);
}

// On cards that have room for only so many links each, peers that take every card get a quarter of
// that room. The rest then serves the most peers, with one link each.
void spare_links(protocol::Config& config, std::size_t room) {
  protocol::Capacity& capacity = config.capacity;
  capacity.most_links = std::min(capacity.most_links, capacity.cards * capacity.lanes_per_card);
  config.striped_peers = room / 4 / capacity.lanes_per_card;
}

std::string describe(const RequestState& request) {
  return fmt::format("{} of request {}", name(request.kind), quote(request.request_id));
}

std::string describe_end(const RequestState& request, const Result<>& outcome, double seconds) {
  if (outcome) return fmt::format("{} succeeded in {:.1f} ms", describe(request), seconds * 1e3);
  return fmt::format("{} failed ({}): {}", describe(request), name(outcome.error().kind),
                     outcome.error().message);
}

}  // namespace

AgentCore::AgentCore(protocol::Config config, Trust trust)
    : cache_(config.cache),
      address_(config.address),
      trust_(std::move(trust)),
      metrics_(config.transports.front()),
      node_(std::move(config)) {}

Result<std::shared_ptr<AgentCore>> AgentCore::create(const std::shared_ptr<const LocalCache>& cache,
                                                     const AgentOptions& options,
                                                     const TransportFactory& make_transport,
                                                     DataPath::CopierFilter filter) {
  KVLANE_ASSIGN(Settings settings, Settings::from(cache, options));
  protocol::Config& config = settings.protocol;
  KVLANE_ASSIGN(const Address listen, within("listen", Address::parse(options.listen)));
  KVLANE_ASSIGN(Trust trust, Trust::create(options));
  config.secret = trust.secret();

  KVLANE_ASSIGN(auto control, ControlChannel::bind(listen, {config.secret, config.incarnation,
                                                            config.peer_timeout}));
  if (!control->bound().loopback && !config.secret && !options.allow_unauthenticated) {
    return fail(ErrorKind::denied,
                "listen: {} is beyond loopback, and there is no secret; set KVLANE_SECRET_FILE, or "
                "allow_unauthenticated on a network that you trust",
                listen.format());
  }
  KVLANE_ASSIGN(config.address, advertised_address(control->bound(), options.advertise));
  find_place(settings.transport, control->bound(), config.address);
  // A library finds the GPU, ranks the cards and registers the cache by the current context.
  KVLANE_ASSIGN(const auto visit, Gpu::visit(cache->gpu));
  KVLANE_ASSIGN(auto transport, make_transport(settings.transport));
  config.transports = transport->libraries();
  config.locality = transport->locality();
  const bool gpu = cache->gpu != nullptr;
  const LanePlan lanes = LanePlan::of(transport->cards(), gpu, available_cores(), options.lanes);
  config.capacity = {static_cast<std::int64_t>(transport->slot_bytes()),
                     static_cast<std::int64_t>(transport->window()), lanes.cards,
                     lanes.lanes_per_card(), gpu};
  for (std::int64_t card = 0; card < lanes.cards; ++card) {
    const std::string& interface = transport->cards()[card].interface;
    if (!interface.empty() && interface == settings.transport.home.interface)
      config.home_card = card;
  }
  // A range of ports was sized for one on each card, unless its owner also thought of lanes.
  if (!options.data_ports.empty())
    config.capacity.most_links = std::max(lanes.cards, options.lanes.value_or(1));
  if (const auto room = transport->cards().front().most_links) spare_links(config, *room);

  std::shared_ptr<AgentCore> core(new AgentCore(std::move(config), std::move(trust)));
  if (auto started =
          core->start(std::move(control), std::move(transport), lanes, std::move(filter));
      !started) {
    core->close();
    return started.error();
  }
  log(LogLevel::info, "agent listens on {}, {} a secret; lanes: {}", core->address(),
      core->trust_.secret() ? "with" : "without", lanes.lanes);
  return core;
}

Result<> AgentCore::start(std::unique_ptr<ControlChannel> control,
                          std::unique_ptr<transport::Transport> transport, LanePlan lanes,
                          DataPath::CopierFilter filter) {
  control_ = std::move(control);
  data_ = std::make_unique<DataPath>(
      *cache_, std::move(transport), lanes, metrics_, [this](const auto& event) { step(event); },
      std::move(filter));
  KVLANE_TRY(data_->start());
  if (cache_->gpu != nullptr) KVLANE_TRY(fences_.start(*cache_->gpu));

  ControlChannel::Events events;
  events.on_accept = [this](const std::string& address) {
    Result<SocketId> socket;
    step([&](Node& node, Time now) { socket = node.accept(now, address); });
    return socket;
  };
  events.on_turned_away = [this](const Error& error) {
    step([&](Node&, Time) { note_disconnect(error); });
  };
  events.on_message = [this](SocketId socket, protocol::Message message) {
    step([&](Node& node, Time now) { node.receive(now, socket, std::move(message)); });
  };
  events.on_failure = [this](SocketId socket, const Error& error, bool refused) {
    step([&](Node& node, Time now) { node.disconnected(now, socket, error, refused); });
  };
  events.on_timer = [this] {
    step([&](Node& node, Time now) {
      timer_at_ = Time::max();
      node.tick(now);
    });
  };
  return control_->start(std::move(events));
}

void AgentCore::step(const std::function<void(Node&, Time)>& event) {
  const std::scoped_lock lock(mutex_);
  event(node_, std::chrono::steady_clock::now());
  for (protocol::Action& action : node_.take_actions()) carry_out(std::move(action));
  // Moved only forward: a tick that comes early finds nothing due, and sets it again.
  if (const Time next = node_.next_deadline(); next < timer_at_ && control_) {
    timer_at_ = next;
    control_->set_timer(next);
  }
}

void AgentCore::carry_out(protocol::Action action) {
  const auto handle = [this]<class A>(A& a) {
    if constexpr (std::is_same_v<A, protocol::End>) {
      end(std::move(a));
    } else if constexpr (std::is_same_v<A, protocol::Arrived>) {
      arrive(a);
    } else if constexpr (std::is_same_v<A, protocol::Served>) {
      metrics_.served(a.bytes);
    } else if constexpr (std::is_same_v<A, protocol::Resumed>) {
      metrics_.resumed(a.what);
    } else if constexpr (std::is_same_v<A, protocol::Warn>) {
      log_about_peer(LogLevel::warning, std::move(a.text));
    } else if constexpr (std::is_same_v<A, protocol::Dial>) {
      control_->dial(a.socket, std::move(a.address), a.incarnation,
                     a.card ? data_->cards().at(*a.card).interface : "");
    } else if constexpr (std::is_same_v<A, protocol::Send>) {
      control_->send(a.socket, std::move(a.message));
    } else if constexpr (std::is_same_v<A, protocol::HangUp>) {
      if (a.reason) note_disconnect(*a.reason);
      control_->hang_up(a.socket);
    } else {
      data_->carry_out(std::move(a));
    }
  };
  std::visit(handle, action);
}

void AgentCore::note_disconnect(const Error& reason) {
  metrics_.disconnected(reason.kind);
  // Peers come and go, and any request that this fails says so itself.
  log_about_peer(reason.kind == ErrorKind::peer_lost ? LogLevel::info : LogLevel::warning,
                 reason.message);
}

// Anyone who reaches the port can cause these, so they are rationed. The metrics count them all.
void AgentCore::log_about_peer(LogLevel level, std::string text) {
  constexpr int kLinesInTenSeconds = 100;
  if (!log_enabled(level)) return;
  const Time now = std::chrono::steady_clock::now();
  if (now - peer_lines_since_ > std::chrono::seconds(10)) {
    peer_lines_since_ = now;
    peer_lines_ = 0;
  }
  if (peer_lines_ == kLinesInTenSeconds) return;
  if (++peer_lines_ == kLinesInTenSeconds) text += " (more such lines are left out for up to 10 s)";
  queue_log_line(level, text);
}

void AgentCore::arrive(const protocol::Arrived& arrived) {
  RequestState& request = *running_.at(arrived.request);
  {
    const std::scoped_lock lock(request.mutex);
    for (const std::int64_t layer : arrived.layers) request.arrived[layer] = true;
  }
  request.progressed.notify_all();
}

void AgentCore::report(const std::shared_ptr<RequestState>& request, const protocol::End& end) {
  const std::chrono::duration<double> taken =
      std::chrono::steady_clock::now() - request->started_at;
  metrics_.ended(request->kind, end, taken.count());
  const bool routine = end.outcome || end.outcome.error().kind == ErrorKind::cancelled;
  const LogLevel failed =
      request->kind == RequestKind::offer ? LogLevel::warning : level_of_failed_pulls();
  if (const LogLevel level = routine ? LogLevel::debug : failed; log_enabled(level)) {
    queue_log_line(level, describe_end(*request, end.outcome, taken.count()));
  }
  if (ended_.size() == kMaxEnded) ended_.pop_front();
  ended_.push_back(Handle(request));
}

void AgentCore::end(protocol::End end) {
  const auto request = std::move(running_.extract(end.request).mapped());
  pinned_blocks_ -= request->blocks;
  fences_.drop(end.request);
  request->loan.reset();
  if (!request->is_fetch) report(request, end);
  {
    const std::scoped_lock lock(request->mutex);
    request->end = std::move(end);
    request->done = true;
  }
  request->ended.notify_all();
  request->progressed.notify_all();
}

Result<SharedEvent> AgentCore::mark(const After& after, std::optional<protocol::Serial> offer) {
  KVLANE_TRY(check_process());
  return marker_.mark(cache_->gpu, after, offer);
}

void AgentCore::await(protocol::Serial serial, SharedEvent fence,
                      std::function<void(Node&, Time)> event) {
  if (!running_.contains(serial)) return;
  fences_.add(serial, std::move(fence),
              [this, serial, event = std::move(event)](const Result<>& passed) {
                step([&](Node& node, Time now) {
                  if (passed) return event(node, now);
                  node.abort(serial, passed.error().within("the GPU failed"));
                });
              });
}

Result<Handle> AgentCore::submit(RequestKind kind, std::string_view request_id, TokenRange tokens,
                                 const SharedEvent& gate,
                                 const std::function<Result<>(RequestState&, Time)>& begin) {
  KVLANE_TRY(check_process());
  static std::atomic<protocol::Serial> last_serial = 0;
  auto request = std::make_shared<RequestState>();
  request->kind = kind;
  request->serial = ++last_serial;
  request->request_id = request_id;
  request->core = weak_from_this();
  request->layers = kind == RequestKind::pull ? std::ssize(cache_->description.layers) : 0;
  request->arrived.resize(request->layers);
  request->blocks = count_blocks(*cache_, tokens);

  Result<> begun;
  step([&](Node&, Time now) {
    begun = begin(*request, now);
    if (!begun) return;
    request->started_at = now;
    running_.emplace(request->serial, request);
    if (gate)
      await(request->serial, gate,
            [serial = request->serial](Node& node, Time) { node.open_gate(serial); });
    pinned_blocks_ += request->blocks;
    if (request->is_fetch) return;
    metrics_.started(kind);
    if (log_enabled(LogLevel::debug))
      queue_log_line(LogLevel::debug, describe(*request) + " began");
  });
  if (!begun) return begun.error();
  return Handle(std::move(request));
}

Result<Handle> AgentCore::offer(protocol::OfferSpec spec, const After& after) {
  KVLANE_ASSIGN(const SharedEvent gate, mark(after));
  spec.gated = gate != nullptr;
  return submit(RequestKind::offer, spec.request_id, {0, spec.terms.num_tokens}, gate,
                [&](RequestState& request, Time now) -> Result<> {
                  KVLANE_ASSIGN(request.ticket, node_.offer(now, request.serial, std::move(spec)));
                  return {};
                });
}

Result<Handle> AgentCore::offer_weights(protocol::OfferSpec spec,
                                        std::shared_ptr<const void> loan) {
  return submit(RequestKind::offer, spec.request_id, {}, nullptr,
                [&](RequestState& request, Time now) -> Result<> {
                  KVLANE_ASSIGN(request.ticket, node_.offer(now, request.serial, std::move(spec)));
                  request.loan = std::move(loan);
                  return {};
                });
}

Result<> AgentCore::mark_ready(protocol::Serial serial, const Readiness& ready) {
  KVLANE_ASSIGN(const SharedEvent fence, mark(ready.after, serial));
  const auto apply = [serial, layer = ready.layer, tokens = ready.num_tokens](Node& node,
                                                                              Time now) {
    std::ignore = node.mark_ready(now, serial, layer, tokens);
  };
  Result<> marked;
  step([&](Node& node, Time now) {
    marked = node.check_ready(serial, ready.layer, ready.num_tokens);
    if (marked) marked = node.grow(serial, ready.blocks, ready.num_tokens);
    if (!marked) return;
    if (fence) return await(serial, fence, apply);
    apply(node, now);
  });
  return marked;
}

Result<Handle> AgentCore::pull(protocol::PullSpec spec, const After& after) {
  for (const protocol::Ticket& ticket : spec.tickets)
    KVLANE_TRY(trust_.check_ticket_address(ticket.address));
  KVLANE_ASSIGN(const SharedEvent gate, spec.tokens.size() == 0 ? SharedEvent() : mark(after));
  spec.gated = gate != nullptr;
  return submit(spec.is_plain_hold() ? RequestKind::hold : RequestKind::pull,
                spec.tickets.front().request_id, spec.tokens, gate,
                [&](RequestState& request, Time now) {
                  request.is_fetch = spec.fetch.has_value();
                  return node_.pull(now, request.serial, std::move(spec));
                });
}

void AgentCore::conclude(protocol::Serial serial, const Result<>& outcome) {
  if (!check_process()) return;
  step([&](Node& node, Time) {
    if (outcome) return node.conclude(serial);
    node.abort(serial, outcome.error());
  });
}

void AgentCore::cancel(protocol::Serial serial) {
  if (!check_process()) return;
  step([&](Node& node, Time) { node.cancel(serial); });
}

std::vector<Handle> AgentCore::poll() {
  if (!check_process()) return {};
  const std::scoped_lock lock(mutex_);
  std::vector<Handle> ended(std::move_iterator(ended_.begin()), std::move_iterator(ended_.end()));
  ended_.clear();
  return ended;
}

AgentStats AgentCore::stats() {
  if (!check_process()) return {};
  const std::scoped_lock lock(mutex_);
  return {.requests = static_cast<std::int64_t>(node_.requests()),
          .peers = static_cast<std::int64_t>(node_.peers()),
          .staging_bytes = data_ ? static_cast<std::int64_t>(data_->staging_bytes()) : 0,
          .pinned_blocks = pinned_blocks_};
}

Result<> AgentCore::check_process() const {
  if (getpid() != process_) return invalid("an agent can't be used after a fork; make a new one");
  return {};
}

void AgentCore::close() {
  // A forked child has none of our threads to wait for, and the libraries' state is the parent's.
  if (!check_process()) {
    leaked_ = shared_from_this();
    return;
  }
  std::call_once(closed_, [this] {
    step([](Node& node, Time) { node.close(); });
    fences_.stop();
    data_->stop();
    control_->stop();
    const auto visit = Gpu::visit(cache_->gpu);
    // A closed node asks for nothing more, so these can go, outside the lock.
    std::unique_lock lock(mutex_);
    const auto data = std::move(data_);
    const auto control = std::move(control_);
    lock.unlock();
  });
  flush_log();
}

}  // namespace kvlane
