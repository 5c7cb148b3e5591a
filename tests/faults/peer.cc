#include "tests/faults/peer.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <functional>
#include <stdexcept>
#include <thread>

#include <fmt/core.h>

#include "bench/harness/segments.h"

namespace kvlane::test {
namespace {

bool names(const std::string& file, pid_t pid) {
  return file.find(fmt::format("-{}-", pid)) != std::string::npos;
}

std::set<std::string> list_shared_files() {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    const std::string name = entry.path().filename();
    if (name.starts_with("ucx") || name.starts_with("kvlane-")) names.insert(name);
  }
  return names;
}

std::uint64_t next_prompt() {
  static std::uint64_t last = 0;
  return ++last;
}

}  // namespace

Peer::Peer() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::runtime_error("no socket");
  socket_ = Descriptor(ends[0]);
  const Descriptor far(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO})
    posix_spawn_file_actions_adddup2(&actions, far.get(), stream);
  std::string program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("fault_peer");
  const std::array<char*, 2> arguments{program.data(), nullptr};
  const int error =
      posix_spawn(&pid_, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::runtime_error("can't start " + program);
}

Peer::~Peer() {
  if (reaped_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Peer::tell(const std::string& line) {
  send(socket_.get(), (line + "\n").data(), line.size() + 1, MSG_NOSIGNAL);
}

std::string Peer::ask(const std::string& line) {
  tell(line);
  return listen(line);
}

std::string Peer::listen(const std::string& line) {
  std::string answer;
  for (char next = 0; read(socket_.get(), &next, 1) == 1; answer += next) {
    if (next == '\n') return answer;
  }
  throw std::runtime_error("the peer died at: " + line);
}

std::string Peer::start(const Route& route, const AgentOptions& options) {
  return ask(fmt::format(R"(start {} "{}" {:d} {} {:d} {:d} {} {} {} {} "{}")", route.transport,
                         route.provider, route.shared_memory, route.path, route.mapped, route.gpu,
                         options.lanes.value_or(1), options.listen,
                         options.lease_seconds * slowdown(),
                         options.peer_timeout_seconds * slowdown(), route.devices));
}

Offered Peer::offer(int slot) {
  const std::uint64_t prompt = next_prompt();
  return {prompt, ask(fmt::format("offer {} {}", slot, prompt))};
}

void Peer::pull(const Offered& offered, int slot, double timeout_seconds) {
  tell(fmt::format("pull {} {} {} {}", slot, offered.prompt, timeout_seconds, offered.ticket));
}

Offered Peer::offer_weights(int readers) {
  const std::uint64_t prompt = next_prompt();
  return {prompt, ask(fmt::format("offer_weights {} {}", prompt, readers))};
}

void Peer::pull_weights(const Offered& offered) {
  tell(fmt::format("pull_weights {} {}", offered.prompt, offered.ticket));
}

std::string Peer::wait(int slot, double seconds) {
  return ask(fmt::format("wait {} {}", slot, seconds * slowdown()));
}

void Peer::fault(std::int64_t chunk, std::string_view kind, std::int64_t argument, pid_t victim) {
  if (kind == "slow") argument *= slowdown();
  ask(fmt::format("fault {} {} {} {}", chunk, kind, argument, victim));
}

void Peer::await_chunks(std::int64_t count) {
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(kPatience * slowdown());
  while (std::stoll(ask("chunks")) < count) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error(fmt::format("chunk {} never came: {}", count, wait(0, 0)));
    // Or the asking would take an emulated machine's only core.
    if (slowdown() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

void Peer::signal(int number) {
  if (reaped_) return;
  kill(pid_, number);
  if (number != SIGCONT) await_signal();
}

void Peer::freeze(bool frozen) {
  if (reaped_) return;
  kill(pid_, SIGCONT);  // One that is stopped already wouldn't report another stop.
  if (frozen) signal(SIGSTOP);
}

void Peer::await_signal() {
  waitpid(pid_, &status_, WUNTRACED);
  reaped_ = !WIFSTOPPED(status_);
}

bool Peer::exit() {
  shutdown(socket_.get(), SHUT_WR);
  await_signal();
  return WIFEXITED(status_) && WEXITSTATUS(status_) == 0;
}

void Faults::strike(Peer& prefill, Peer& decode, int signal, std::int64_t chunk) {
  if (chunk == 0) return prefill.signal(signal);
  if (GetParam().packed() || chunk == kConnecting) return prefill.fault(chunk, "signal", signal);
  // On the direct path only decode knows how far it has come. A prefill that is still taking note
  // of a read may hold shm's lock, and would stop decode with it, as docs/transports.md warns.
  const bool locks = GetParam().provider == "shm";
  decode.fault(chunk, locks ? "late_signal" : "signal", signal, prefill.pid());
}

Peer& Faults::spawn() { return peers_.emplace_back(); }

Peer& Faults::add(const AgentOptions& options) {
  Peer& peer = spawn();
  EXPECT_THAT(peer.start(GetParam(), options), testing::StartsWith("127.0.0.1:"));
  return peer;
}

testing::AssertionResult Faults::hands_off(Peer& prefill, Peer& decode, int slot) {
  decode.pull(prefill.offer(slot), slot);
  const std::string pulled = decode.wait(slot);
  if (pulled != "ok") return testing::AssertionFailure() << "the pull: " << pulled;
  if (const std::string route = decode.ask("route");
      !testing::Value(route, testing::MatchesRegex(GetParam().reported)) &&
      !route.starts_with(GetParam().transport + " tcp/cable"))
    return testing::AssertionFailure() << "it took " << route;
  const std::string offered = prefill.wait(slot);
  return testing::AssertionResult(offered == "ok") << "the offer: " << offered;
}

// An emulated machine takes seconds for each link, and several times that on a busy host.
double Faults::enough_to_meet(double seconds, std::int64_t lanes) {
  if (slowdown() == 1) return seconds;
  AgentOptions options = patient();
  options.lanes = lanes;
  Peer& prefill = add(options);
  Peer& decode = add(options);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(hands_off(prefill, decode));
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  EXPECT_TRUE(decode.exit() && prefill.exit());
  return std::max(seconds, 2 * taken.count() / slowdown());
}

void Faults::SetUp() { shared_files_ = list_shared_files(); }

void Faults::TearDown() {
  std::set<pid_t> pids;
  std::set<pid_t> dead;
  for (const Peer& peer : peers_) {
    pids.insert(peer.pid());
    if (peer.dead()) dead.insert(peer.pid());
  }
  // A link that is being replaced has its files for a moment.
  const auto is_of_the_living = [&](const std::string& name) {
    return std::ranges::any_of(pids,
                               [&](pid_t pid) { return !dead.contains(pid) && names(name, pid); });
  };
  for (int i = 0; i < 500; ++i) {
    for (Peer& peer : peers_) peer.freeze(true);
    if (std::ranges::none_of(list_shared_files(), is_of_the_living)) break;
    for (Peer& peer : peers_) peer.freeze(false);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  peers_.clear();
  EXPECT_EQ(harness::sweep_segments(pids), 0) << "segments with memory in them were left";
  // Other tests run meanwhile. Our files name their process; UCX's don't, but last only a moment.
  for (const std::string& name : list_shared_files()) {
    const auto made_it = std::bind_front(names, name);
    if (name.starts_with("ucx") ? shared_files_.contains(name)
                                : std::ranges::none_of(pids, made_it))
      continue;
    // Killed between making libfabric's file and telling its peer the name.
    if (std::ranges::any_of(dead, made_it)) std::filesystem::remove("/dev/shm/" + name);
    std::this_thread::sleep_for(std::chrono::seconds(1));
    EXPECT_FALSE(list_shared_files().contains(name)) << "a file was left: " << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Routes, Faults, testing::ValuesIn(routes()),
                         testing::PrintToStringParamName());
#ifdef KVLANE_HAS_CUDA
INSTANTIATE_TEST_SUITE_P(GpuRoutes, Faults, testing::ValuesIn(gpu_routes()),
                         testing::PrintToStringParamName());
#endif

}  // namespace kvlane::test
