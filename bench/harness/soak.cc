// Routes requests between two prefill and two decode processes, cancels some, resets connections,
// pulls cables, and keeps killing one process of each kind. The other two live throughout, so that
// what they leak adds up.
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>
#include <map>
#include <random>
#include <thread>

#include "bench/harness/bench.h"
#include "bench/harness/segments.h"
#include "bench/harness/side.h"
#include "bench/harness/soak_network.h"
#include "bench/harness/soak_report.h"
#include "bench/harness/soak_worker.h"
#include "core/error.h"
#include "core/random.h"

namespace kvlane::harness {
namespace {

constexpr std::size_t kInFlight = 32;
constexpr std::int64_t kRequestsPerKill = 500;
constexpr std::int64_t kRequestsPerLoss = 190;
constexpr double kLongestPullSeconds = 0.2;  // Of a cable.
constexpr std::int64_t kRequestsPerSample = 20'000;
constexpr int kHangSeconds = 20;  // Less than a pull's timeout.

class Process {
 public:
  Process() = default;
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { kill(); }

  // Forks, so this process must have no other thread.
  Result<> start(const std::function<Result<AgentOptions>()>& prepare, std::span<Process> all) {
    KVLANE_ASSIGN(auto ends, Socket::pair());
    socket_ = std::move(ends[0]);
    pid_ = fork();
    if (pid_ != 0) return pid_ > 0 ? Result<>() : errno_error("can't start a process");
    // A router's end of a socket, kept open here, would hide the router's exit from a worker.
    for (Process& process : all) process.socket_ = {};
    run_soak_worker(ends[1], prepare());
    _exit(0);
  }

  void kill() {
    if (pid_ <= 0) return;
    ::kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] int descriptor() const { return socket_.descriptor(); }
  // If it has died, receive says so.
  void send(const Note& note) const {
    std::ignore = socket_.send(std::as_bytes(std::span(&note, 1)));
  }

  Result<Note> receive() const {
    pollfd readable{socket_.descriptor(), POLLIN, 0};
    if (poll(&readable, 1, kHangSeconds * 1000) == 0)
      return fail(ErrorKind::timed_out, "process {} has hung for {} s", pid_, kHangSeconds);
    Note note;
    if (!socket_.receive(std::as_writable_bytes(std::span(&note, 1))))
      return fail(ErrorKind::peer_lost, "process {} died by itself", pid_);
    if (note.type == Note::Type::broken) return fail(ErrorKind::corrupt, "{}", note.text.data());
    return note;
  }

 private:
  pid_t pid_ = 0;
  Socket socket_;
};

class Router {
 public:
  explicit Router(std::string transport) : transport_(std::move(transport)) {}

  Result<SoakReport> run(std::int64_t total) {
    if (!network_) report_.no_cables = network_.error().message;
    const Stopwatch stopwatch;
    for (std::size_t worker = 0; worker < workers_.size(); ++worker) KVLANE_TRY(start(worker));
    // The first sample comes once the staging has been touched.
    for (std::int64_t until = std::min(total / 2, kRequestsPerSample); report_.requests < total;
         until = std::min(total, until + kRequestsPerSample)) {
      KVLANE_TRY(route(until));
      KVLANE_TRY(sample());
    }
    for (Process& worker : workers_) worker.kill();
    report_.segments_left = sweep_segments(pids_);
    report_.seconds = stopwatch.seconds();
    return report_;
  }

 private:
  // Indices into workers_. The one after each is its twin, which gets killed.
  static constexpr std::size_t kPrefill = 0;
  static constexpr std::size_t kDecode = 2;

  struct Request {
    std::size_t prefill;
    std::size_t decode;
    Note pull;
    bool disturbed;  // It may fail.
    bool offering = true;
    bool pulling = false;
    Stopwatch age{};
  };

  struct PulledCable {
    std::size_t host;
    std::size_t cable;
    Stopwatch since{};
  };

  std::int64_t below(std::int64_t end) { return static_cast<std::int64_t>(random_() % end); }

  Result<> start(std::size_t worker) {
    // Both kinds of staging are in use from the start.
    const bool shared = worker % 2 == 0 || (report_.kills != 0 && below(2) == 0);
    const auto prepare = [&]() -> Result<AgentOptions> {
      AgentOptions options{.transport = transport_,
                           .shared_memory = shared,
                           .lease_seconds = 5,
                           .peer_timeout_seconds = 2,
                           .staging_bytes = 16 << 20};
      if (network_) KVLANE_TRY(network_->enter(worker / 2, options));
      return options;
    };
    KVLANE_TRY(workers_[worker].start(prepare, workers_));
    pids_.insert(workers_[worker].pid());
    return {};
  }

  void issue() {
    const auto id = static_cast<std::uint64_t>(++report_.requests);
    const std::int64_t tokens = 1 + below((below(10) == 0 ? 40 : 4) * kSoakBlockSize);
    Note offer{Note::Type::offer, id, tokens};
    Note pull{Note::Type::pull, id, tokens, below(5) == 0 ? below(tokens + 1) : 0};
    const bool cancelled = below(10) == 0;
    if (cancelled) (below(2) == 0 ? offer : pull).cancel_after_us = below(1000);
    report_.cancellations += cancelled ? 1 : 0;
    const Request request{kPrefill + below(2), kDecode + below(2), pull, cancelled};
    requests_.emplace(id, request);
    workers_[request.prefill].send(offer);
  }

  // Neither may cost a request.
  Result<> reset_or_pull_cable() {
    if (!network_ || pulled_ || below(2) == 0) {
      ++report_.resets;
      workers_[below(4)].send({Note::Type::reset});
      return {};
    }
    ++report_.cable_pulls;
    pulled_ = {static_cast<std::size_t>(below(2)), static_cast<std::size_t>(1 + below(2))};
    return network_->set_cable(pulled_->host, pulled_->cable, /*up=*/false);
  }

  Result<> plug_in(double after_seconds) {
    if (!pulled_ || pulled_->since.seconds() < after_seconds) return {};
    const PulledCable pulled = *std::exchange(pulled_, std::nullopt);
    return network_->set_cable(pulled.host, pulled.cable, /*up=*/true);
  }

  Result<> kill_and_restart(std::size_t victim) {
    workers_[victim].kill();
    ++report_.kills;
    for (auto& [id, request] : requests_) {
      if (request.prefill == victim) {
        request.offering = false;
        request.disturbed = true;
      } else if (request.decode == victim && request.pull.text[0] != 0) {
        // Even if its pull has ended, the release may not have left.
        request.pulling = false;
        request.disturbed = true;
        // A few are left to their lease.
        if (below(200) != 0) workers_[request.prefill].send({Note::Type::cancel, id});
      }
    }
    std::erase_if(requests_,
                  [](auto& entry) { return !entry.second.offering && !entry.second.pulling; });
    return start(victim);
  }

  Result<> hear(std::size_t worker) {
    KVLANE_ASSIGN(const Note note, workers_[worker].receive());
    Request& request = requests_.at(note.request);
    if (note.type == Note::Type::offered) {
      request.pull.text = note.text;
      request.pulling = true;
      workers_[request.decode].send(request.pull);
      return {};
    }
    const bool explained = request.disturbed && (note.failure == ErrorKind::cancelled ||
                                                 note.failure == ErrorKind::peer_lost ||
                                                 note.failure == ErrorKind::expired);
    if (note.failure && !explained) {
      return fail(ErrorKind::corrupt,
                  "request {} failed, and no cancellation or kill explains it: {}", note.request,
                  note.text.data());
    }
    const bool pulled = worker == request.decode;
    ++(pulled ? report_.pulls
              : report_.offers)[std::string(note.failure ? name(*note.failure) : "ok")];
    report_.bytes += note.bytes;
    (pulled ? request.pulling : request.offering) = false;
    if (!request.offering && !request.pulling) requests_.erase(note.request);
    return {};
  }

  // Until that many requests have been made, and have ended.
  Result<> route(std::int64_t until) {
    while (report_.requests < until || !requests_.empty()) {
      while (report_.requests < until && requests_.size() < kInFlight) {
        issue();
        if (report_.requests % kRequestsPerKill == 0)
          KVLANE_TRY(kill_and_restart((below(2) == 0 ? kPrefill : kDecode) + 1));
        if (report_.requests % kRequestsPerLoss == 0) KVLANE_TRY(reset_or_pull_cable());
      }
      KVLANE_TRY(plug_in(kLongestPullSeconds));
      if (!requests_.empty() && requests_.begin()->second.age.seconds() > kHangSeconds) {
        return fail(ErrorKind::timed_out, "request {} has hung for {} s", requests_.begin()->first,
                    kHangSeconds);
      }
      std::array<pollfd, 4> sockets{};
      for (std::size_t i = 0; i < sockets.size(); ++i)
        sockets[i] = {workers_[i].descriptor(), POLLIN, 0};
      poll(sockets.data(), sockets.size(), 100);
      for (std::size_t i = 0; i < sockets.size(); ++i) {
        if (sockets[i].revents != 0) KVLANE_TRY(hear(i));
      }
    }
    return plug_in(0);
  }

  Result<> take_stock(SoakReport::Sample& sample) const {
    for (const Process& worker : workers_) {
      worker.send({Note::Type::report});
      KVLANE_ASSIGN(const Note note, worker.receive());
      if (note.stats.requests != 0)
        return fail(ErrorKind::exhausted, "{} requests were left running", note.stats.requests);
      sample.pinned_blocks += note.stats.pinned_blocks;
    }
    return {};
  }

  // With nothing in flight, and no peer but each other, so that the samples compare.
  Result<> sample() {
    SoakReport::Sample& sample = report_.samples.emplace_back(report_.requests);
    KVLANE_TRY(take_stock(sample));
    for (const std::size_t kind : {kPrefill, kDecode}) KVLANE_TRY(kill_and_restart(kind + 1));
    std::this_thread::sleep_for(std::chrono::milliseconds(1500));  // A link may take 1 s to close.
    KVLANE_TRY(take_stock(sample));
    sample.prefill = Footprint::of(workers_[kPrefill].pid());
    sample.decode = Footprint::of(workers_[kDecode].pid());
    return {};
  }

  std::string transport_;
  Result<SoakNetwork> network_ = SoakNetwork::create();
  std::optional<PulledCable> pulled_;
  std::mt19937_64 random_{1};
  std::array<Process, 4> workers_;
  std::set<pid_t> pids_;
  std::map<std::uint64_t, Request> requests_;
  SoakReport report_;
};

}  // namespace

Result<> soak(const BenchOptions& options) {
  // Its own faults are nothing to warn of.
  setenv("KVLANE_LOG", "off", /*replace=*/0);
  setenv("KVLANE_SECRET", fmt::format("{:016x}{:016x}", secure_random(), secure_random()).c_str(),
         1);
  KVLANE_ASSIGN(const SoakReport report,
                within("soak", Router(options.agent.transport).run(options.requests)));
  fmt::print("{}", options.json ? report.json() : report.table());
  return within("soak", report.verdict());
}

}  // namespace kvlane::harness
