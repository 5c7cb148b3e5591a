#include "tests/simulation/world.h"

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>

#include "protocol/ticket.h"
#include "tests/simulation/network.h"

namespace kvlane::simulation {
namespace {

constexpr Ms kStorm = 200;
constexpr Ms kShortLease = 60;
constexpr Ms kLongLease = 600;  // It outlasts the storm, and the noticing of its last fault.
constexpr Ms kPatience = 2000;  // More than any hand-off takes that nothing disturbs.
constexpr std::int64_t kMostTokens = 12;

struct Deployment {
  std::vector<RankShape> shapes;
  std::vector<Host*> ranks;
  bool victim = false;
};

// What the router or the engines do to a hand-off.
enum class Twist : std::uint8_t {
  none,
  offer_cancelled,
  pull_cancelled,
  short_timeout,
  pulled_late,
  abandoned,
  // These must be refused.
  other_weights,
  other_prompt,
  altered_ticket,
};

struct HandOff {
  std::uint64_t prompt = 0;
  Deployment& prefill;
  Deployment& decode;
  bool calm = false;  // No fault can touch it, so its outcome is certain.
  Twist twist = Twist::none;
  std::int64_t tokens = 0;
  std::int64_t readers = 1;
  bool by_id = false;
  bool whole = false;  // Its pulls take every token.
  std::vector<std::string> tickets{};
  std::int64_t pulls = 0;  // That have been started.
};

// Prefill's ranks play the trainer's.
struct Step {
  std::uint64_t version = 0;
  Deployment& trainer;
  Deployment& servers;
  bool calm = false;
  Twist twist = Twist::none;  // Up to short_timeout.
  bool counted = false;       // Its offers know their readers, and otherwise are cancelled.
  std::vector<std::pair<Host*, protocol::Serial>> offers{};
  std::vector<std::string> tickets{};
  std::size_t pulls = 0;  // That have ended.
};

class World {
 public:
  World(std::uint64_t seed, bool traced, Tally& tally) : schedule_(seed, traced), tally_(tally) {
    const std::int64_t kv_heads = schedule_.between(1, 2);
    for (Deployment& deployment : prefills_) deploy(deployment, "prefill", kv_heads);
    for (Deployment& deployment : decodes_) deploy(deployment, "decode", kv_heads);
  }

  void run() {
    if (mild_) introduce_all();
    for (std::int64_t left = schedule_.between(2, 12); left > 0; --left) {
      const auto twist = static_cast<Twist>(schedule_.percent(50) ? 0 : schedule_.between(1, 8));
      Deployment& prefill = schedule_.pick(prefills_);
      Deployment& decode = schedule_.pick(decodes_);
      const Ms delay = schedule_.between(0, kStorm);
      const bool calm = mild_ || (!prefill.victim && !decode.victim);
      if (trains_ && twist <= Twist::short_timeout && schedule_.percent(50)) {
        train(delay, prefill, decode, calm, twist);
      } else {
        route(delay, prefill, decode, calm, twist);
      }
    }
    for (std::int64_t left = schedule_.between(0, 8); left > 0; --left)
      schedule_.after(schedule_.between(0, kStorm), [this] { strike(); });
    schedule_.run_for(kStorm + 50);

    // Whatever has happened, the next requests must work.
    network_.calm_down();
    settle();
    schedule_.run_for(kLongestDelay + 3 * kPeerTimeout);
    network_.drop_mangled_sessions();
    schedule_.run_for(kPeerTimeout);
    for (Deployment& decode : decodes_) {
      route(0, schedule_.pick(prefills_), decode, true, Twist::none);
      if (trains_) train(0, schedule_.pick(prefills_), decode, true, Twist::none);
    }
    settle();
    for (Host& host : network_.hosts()) {
      host.run([&host] { host.close(); });
      for (const auto& [route, pulls] : host.routes()) tally_["pull ok by " + route] += pulls;
      for (std::size_t i = 0; const char* what : {"connection", "link", "pull"}) {
        if (const auto times = host.resumed().at(i++))
          tally_[fmt::format("resumed {}", what)] += times;
      }
    }
    schedule_.run_for(2 * kLongestDelay);
  }

 private:
  void deploy(Deployment& deployment, const std::string& role, std::int64_t kv_heads) {
    RankShape shape{.kv_heads = kv_heads,
                    .block_size = schedule_.between(2, 4),
                    .dtype = schedule_.percent(50) ? DType::float32 : DType::bfloat16,
                    .tp_size = schedule_.percent(35) ? 2 : 1,
                    .stages = schedule_.percent(15) ? 2 : 1};
    shape.direct = {schedule_.percent(70) ? protocol::Path::direct : protocol::Path::automatic,
                    schedule_.percent(60), schedule_.percent(25), true, schedule_.percent(25)};
    if (mild_ || deals_ || trains_ || schedule_.percent(85)) {
      shape.capacity = {protocol::kPlainSlotBytes, protocol::kPlainWindow,
                        schedule_.percent(60) ? 2 : 1, schedule_.percent(20) ? 2 : 1,
                        schedule_.percent(50)};
    }
    if (deals_ && shape.stages * shape.tp_size < 4 && schedule_.percent(70))
      shape.cp = {0, 2, schedule_.between(1, 3)};
    if (schedule_.percent(30)) shape.locality = "there";
    deployment.victim = mild_ || schedule_.percent(50);
    for (shape.stage = 0; shape.stage < shape.stages; ++shape.stage) {
      for (std::int64_t rank = 0; rank < shape.tp_size * shape.cp.size; ++rank) {
        shape.tp_rank = rank / shape.cp.size;
        shape.cp.rank = rank % shape.cp.size;
        const std::string address = fmt::format("{}:{}", role, network_.hosts().size());
        deployment.shapes.push_back(shape);
        deployment.ranks.push_back(&network_.add_host(shape, address, deployment.victim));
      }
    }
  }

  // Only peers that have met get a second chance.
  void introduce_all() {
    for (Deployment& prefill : prefills_) {
      for (Deployment& decode : decodes_) {
        HandOff& hand_off = route(0, prefill, decode, true, Twist::none);
        hand_off.tokens = kMostTokens;  // So that all ranks meet that ever will.
        hand_off.whole = true;
        if (trains_) train(0, prefill, decode, true, Twist::none);
      }
    }
    settle();
    schedule_.run_for(20);
  }

  // Until every step of every hand-off has been taken, and every request has ended.
  void settle() {
    const Ms limit = schedule_.now() + 5 * kPatience;
    while (schedule_.now() <= last_step_ || !std::ranges::all_of(network_.hosts(), &Host::idle)) {
      require(schedule_.now() < limit, "promise 3: a request never ended");
      schedule_.run_for(10);
    }
  }

  // On whichever process is that rank by then.
  void later(Ms delay, Host*& rank, const std::function<void(Host&)>& event) {
    last_step_ = std::max(last_step_, schedule_.now() + delay);
    schedule_.after(delay, [&rank, event] { rank->run([host = rank, event] { event(*host); }); });
  }

  void strike() {
    Deployment& deployment = schedule_.pick(schedule_.percent(50) ? prefills_ : decodes_);
    const std::int64_t rank = schedule_.between(0, std::ssize(deployment.ranks) - 1);
    Host& host = *deployment.ranks[rank];
    const std::int64_t fault = deployment.victim ? schedule_.between(0, mild_ ? 5 : 7) : 0;
    schedule_.trace([&] {
      constexpr std::array kFaults{"new scales",  "freeze",       "partition", "broken connection",
                                   "broken link", "pulled cable", "crash",     "close"};
      return fmt::format("{}: {}", host.address(), kFaults.at(fault));
    });
    const Ms time = schedule_.between(1, kLongestDelay);
    if (fault == 0) return host.run([&host] { host.change_scales(); });
    if (fault == 1) return host.freeze(time);
    if (fault == 2) return network_.partition(host, time);
    if (fault == 3) return network_.break_connection(host);
    if (fault == 4) return network_.break_link(host);
    if (fault == 5) return network_.pull_cable(host, schedule_.between(0, 1), time);
    if (host.dead()) return;
    if (fault == 7) host.run([&host] { host.close(); });
    network_.crash(host, /*noticed=*/schedule_.percent(70));
    schedule_.after(schedule_.between(0, 40), [this, &deployment, rank, &host] {
      deployment.ranks[rank] = &network_.add_host(deployment.shapes[rank], host.address(), true);
    });
  }

  HandOff& route(Ms delay, Deployment& prefill, Deployment& decode, bool calm, Twist twist) {
    HandOff& hand_off = hand_offs_.emplace_back(HandOff{
        .prompt = hand_offs_.size() + 1,
        .prefill = prefill,
        .decode = decode,
        .calm = calm,
        .twist = twist,
        .tokens = schedule_.between(1, kMostTokens),
        .readers = schedule_.percent(20) ? 2 : 1,
        .by_id = twist != Twist::altered_ticket && (mild_ ? mild_by_id_ : schedule_.percent(25))});
    for (Host*& rank : prefill.ranks) {
      later(delay + schedule_.between(0, 10), rank,
            [this, &hand_off](Host& host) { offer(hand_off, host); });
    }
    if (hand_off.by_id) send_to_decode(hand_off, delay);
    return hand_off;
  }

  static std::vector<std::int64_t> token_ids(std::uint64_t prompt, std::int64_t tokens) {
    std::vector<std::int64_t> ids(tokens);
    std::iota(ids.begin(), ids.end(), prompt);
    return ids;
  }

  void count(RequestKind kind, const Result<>& outcome) {
    ++tally_[fmt::format("{} {}", name(kind), outcome ? "ok" : name(outcome.error().kind))];
  }

  void offer(HandOff& hand_off, Host& host) {
    if (schedule_.percent(15)) host.change_scales();
    const auto on_end = [this, &hand_off, start = schedule_.now()](const Result<>& outcome) {
      count(RequestKind::offer, outcome);
      require(!outcome || hand_off.pulls == hand_off.readers * std::ssize(hand_off.decode.ranks),
              "promise 1: an offer succeeded before all its readers had come");
      if (!hand_off.calm) return;
      require(outcome || hand_off.twist != Twist::none, "promise 4: an undisturbed offer failed");
      require(hand_off.twist != Twist::abandoned || schedule_.now() >= start + lease_,
              "promise 3: a lease lapsed early");
    };
    const bool ready = schedule_.percent(65);
    const auto [serial, ticket] =
        host.offer(hand_off.prompt, hand_off.tokens,
                   {.readers = hand_off.readers,
                    .weights_version = "a",
                    .token_ids = token_ids(hand_off.prompt, hand_off.tokens),
                    .ready = ready,
                    .by_id = hand_off.by_id,
                    .growing = !ready && schedule_.percent(50)},
                   on_end);
    if (hand_off.twist == Twist::offer_cancelled) cancel_soon(host, serial, 30);
    auto sent = protocol::Ticket::parse(ticket).value();
    if (hand_off.twist == Twist::altered_ticket) ++sent.nonce[0];
    hand_off.tickets.push_back(sent.format());
    if (!hand_off.by_id && hand_off.tickets.size() == hand_off.prefill.ranks.size())
      send_to_decode(hand_off, 0);
  }

  void cancel_soon(Host& host, protocol::Serial serial, Ms within) {
    schedule_.after(schedule_.between(0, within),
                    [&host, serial] { host.run([&host, serial] { host.cancel(serial); }); });
  }

  void send_to_decode(HandOff& hand_off, Ms delay) {
    if (hand_off.twist == Twist::abandoned) return;
    const bool holds = hand_off.twist != Twist::pulled_late && schedule_.percent(25);
    const Ms queued =
        holds || hand_off.twist == Twist::pulled_late ? schedule_.between(0, 2 * lease_) : 0;
    for (Host*& rank : hand_off.decode.ranks) {
      for (std::int64_t reader = 0; reader < hand_off.readers; ++reader) {
        const Ms arrival = delay + schedule_.between(0, 15);
        if (holds) later(arrival, rank, [this, &hand_off](Host& host) { hold(hand_off, host); });
        later(arrival + queued, rank, [this, &hand_off](Host& host) { pull(hand_off, host); });
      }
    }
  }

  static std::vector<std::string> sources_of(const HandOff& hand_off) {
    if (!hand_off.by_id) return hand_off.tickets;
    std::vector<std::string> addresses;
    addresses.reserve(hand_off.prefill.ranks.size());
    for (const Host* rank : hand_off.prefill.ranks) addresses.push_back(rank->address());
    return addresses;
  }

  void hold(HandOff& hand_off, Host& host) {
    const Ms timeout =
        hand_off.twist == Twist::short_timeout ? schedule_.between(1, 50) : 3 * lease_;
    host.hold(hand_off.prompt, sources_of(hand_off), hand_off.by_id, timeout,
              [this, &hand_off](const Result<>& outcome) {
                count(RequestKind::hold, outcome);
                require(outcome || !hand_off.calm || hand_off.twist != Twist::none,
                        "promise 4: an undisturbed hold failed");
              });
  }

  void pull(HandOff& hand_off, Host& host) {
    if (schedule_.percent(15)) host.change_scales();
    const Twist twist = hand_off.twist;
    const std::int64_t tokens = schedule_.between(
        hand_off.whole || schedule_.percent(70) ? hand_off.tokens : 1, hand_off.tokens);
    const std::int64_t skip =
        hand_off.whole || schedule_.percent(70) ? 0 : schedule_.between(0, tokens);
    const Ms timeout = twist == Twist::short_timeout                      ? schedule_.between(1, 20)
                       : mild_ || (hand_off.calm && twist == Twist::none) ? kPatience
                                                                          : 4 * kPeerTimeout;
    const bool empty = !host.has_any({skip, tokens});
    const auto on_end = [this, &hand_off, twist, empty](const Result<>& outcome) {
      count(RequestKind::pull, outcome);
      require(outcome || !hand_off.calm || twist != Twist::none,
              "promise 4: an undisturbed pull failed");
      if (twist < Twist::other_weights || empty) return;
      require(!outcome, "promise 5: a pull of something else succeeded");
      // An altered ticket renews nothing, so its offer may have lapsed.
      require(!hand_off.calm || twist == Twist::altered_ticket ||
                  outcome.error().kind == ErrorKind::mismatch,
              "promise 5: a mismatch was not named");
    };
    ++hand_off.pulls;
    const auto serial = host.pull(
        hand_off.prompt, sources_of(hand_off), hand_off.by_id, tokens,
        {.skip_tokens = skip,
         .weights_version = twist == Twist::other_weights ? "b" : "a",
         .timeout_seconds = static_cast<double>(timeout) / 1000,
         .token_ids = token_ids(hand_off.prompt + (twist == Twist::other_prompt ? 1 : 0), tokens)},
        on_end);
    if (twist == Twist::pull_cancelled) cancel_soon(host, serial, 20);
  }

  void train(Ms delay, Deployment& trainer, Deployment& servers, bool calm, Twist twist) {
    constexpr std::uint64_t kFirstVersion = 1000;  // Above any prompt.
    Step& step = steps_.emplace_back(
        Step{kFirstVersion + steps_.size(), trainer, servers, calm, twist, schedule_.percent(50)});
    for (Host*& rank : trainer.ranks) {
      later(delay + schedule_.between(0, 10), rank,
            [this, &step](Host& host) { offer_weights(step, host); });
    }
  }

  void offer_weights(Step& step, Host& host) {
    const auto on_end = [this, &step](const Result<>& outcome) {
      ++tally_[fmt::format("weights offer {}", outcome ? "ok" : name(outcome.error().kind))];
      require(!outcome || (step.counted && step.pulls == step.servers.ranks.size()),
              "promise 1: an offer of weights succeeded before all its readers had come");
      require(outcome || !step.calm || !step.counted || step.twist != Twist::none,
              "promise 4: an undisturbed offer of weights failed");
    };
    const auto [serial, ticket] =
        host.offer_weights(step.version, step.counted ? std::optional(1) : std::nullopt,
                           step.calm ? kPatience : 3 * kPeerTimeout, on_end);
    if (step.twist == Twist::offer_cancelled) cancel_soon(host, serial, 30);
    step.offers.emplace_back(&host, serial);
    step.tickets.push_back(ticket);
    if (step.tickets.size() != step.trainer.ranks.size()) return;
    for (std::int64_t rank = 0; rank < std::ssize(step.servers.ranks); ++rank) {
      later(schedule_.between(0, 15), step.servers.ranks[rank],
            [this, &step, rank](Host& server) { pull_weights(step, server, rank); });
    }
  }

  void pull_weights(Step& step, Host& host, std::int64_t rank) {
    const auto on_end = [this, &step](const Result<>& outcome) {
      ++tally_[fmt::format("weights pull {}", outcome ? "ok" : name(outcome.error().kind))];
      require(outcome || !step.calm || step.twist != Twist::none,
              "promise 4: an undisturbed pull of weights failed");
      if (++step.pulls != step.servers.ranks.size() || step.counted) return;
      for (const auto& [trainer, serial] : step.offers) cancel_soon(*trainer, serial, 5);
    };
    const Ms timeout = step.twist == Twist::short_timeout ? schedule_.between(1, 20) : kPatience;
    const auto serial = host.pull_weights(step.version, step.tickets,
                                          {rank, std::ssize(step.servers.ranks)}, timeout, on_end);
    if (step.twist == Twist::pull_cancelled) cancel_soon(host, serial, 20);
  }

  Schedule schedule_;
  Tally& tally_;
  // All its faults pass, and so must cost no request.
  bool mild_ = schedule_.percent(12);
  bool mild_by_id_ = schedule_.percent(25);  // Those pulls have connections of their own.
  bool deals_ = schedule_.percent(12);   // It may have context parallelism, and so no older agent.
  bool trains_ = schedule_.percent(20);  // It may move weights, and so has none either.
  Ms lease_ = mild_ || schedule_.percent(8) ? kLongLease : kShortLease;
  Network network_{schedule_, lease_, mild_};
  std::array<Deployment, 2> prefills_;
  std::array<Deployment, 2> decodes_;
  std::deque<HandOff> hand_offs_;
  std::deque<Step> steps_;
  Ms last_step_ = 0;
};

}  // namespace

void simulate(std::uint64_t seed, bool traced, Tally& tally) { World(seed, traced, tally).run(); }

}  // namespace kvlane::simulation
