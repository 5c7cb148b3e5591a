#include "bench/gpu/pair.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

namespace kvlane::bench {
namespace {

Cache describe(const Pool& pool) {
  std::vector<Layer> layers;
  for (std::int64_t index = 0; index < kPlanes; index += 2)
    layers.push_back({{pool.plane(index)}, {pool.plane(index + 1)}});
  return must(Cache::create(layers));
}

void send_packet(const Descriptor& socket, std::string_view bytes) {
  if (send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0)
    throw std::runtime_error("the other process has failed");
}

// Empty once the other process has gone.
std::string receive_packet(const Descriptor& socket) {
  std::string bytes(4096, '\0');
  bytes.resize(std::max<ssize_t>(0, recv(socket.get(), bytes.data(), bytes.size(), 0)));
  return bytes;
}

// One of the stand-in's counters, or 0 on a real driver.
template <class... Arguments>
std::int64_t ask_stand_in(const char* function, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  auto* found = reinterpret_cast<std::int64_t (*)(Arguments...)>(dlsym(driver, function));
  return found == nullptr ? 0 : found(arguments...);
}

}  // namespace

Usage Usage::so_far() {
  Usage usage{.driver_calls = ask_stand_in("stand_in_calls", "")};
  for (const char* function : {"cuMemAlloc", "cuMemHostAlloc", "cuMemHostRegister",
                               "cuIpcGetMemHandle", "cuIpcOpenMemHandle"})
    usage.allocations += ask_stand_in("stand_in_calls", function);
  const std::int64_t in_driver_ns = ask_stand_in("stand_in_cpu_ns");
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  usage.cpu_ms =
      static_cast<double>(time.tv_sec * 1'000'000'000 + time.tv_nsec - in_driver_ns) / 1e6;
  return usage;
}

Usage Usage::since(const Usage& before) const {
  return {cpu_ms - before.cpu_ms, driver_calls - before.driver_calls,
          allocations - before.allocations};
}

Pair::End::End(const Route& route, bool prefill, std::int64_t bytes)
    : pool(*must(Gpu::open({DeviceKind::cuda})), route.places.at(prefill ? 0 : 1), DType::bfloat16,
           bytes, !prefill && route.transposes, prefill && route.allocated),
      agent(must(Agent::create(describe(pool), route.options))) {}

// It answers each packet with a ticket, and once that offer has ended with what it has used.
void Pair::serve(const Descriptor& socket, const Route& route, std::int64_t bytes) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  End prefill(route, /*prefill=*/true, bytes);
  const Blocks blocks = prefill.pool.draw(1);
  prefill.pool.fill(blocks);
  while (!receive_packet(socket).empty()) {
    const Usage before = Usage::so_far();
    const Offer offer =
        must(prefill.agent.offer("bench", blocks, std::ssize(blocks) * kBlockTokens));
    send_packet(socket, offer.ticket());
    must(offer.wait());
    const Usage used = Usage::so_far().since(before);
    send_packet(socket, {reinterpret_cast<const char*>(&used), sizeof used});
  }
  prefill.agent.close();
  _exit(0);
}

Pair::Pair(const Route& route, std::int64_t bytes) : reported_(route.reported) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0)
    must<void>(errno_error("no socket"));
  child_ = fork();
  if (child_ < 0) must<void>(errno_error("can't fork"));
  close(ends.at(child_ == 0 ? 0 : 1));
  socket_ = Descriptor(ends.at(child_ == 0 ? 1 : 0));
  if (child_ == 0) serve(socket_, route, bytes);
  decode_.emplace(route, /*prefill=*/false, bytes);
}

Pair::~Pair() {
  decode_.reset();
  socket_ = Descriptor();
  waitpid(child_, nullptr, 0);
}

HandOff Pair::hand_off() {
  const Pool& pool = decode_->pool;
  const Blocks blocks = pool.draw(++seed_);
  pool.fill({});
  send_packet(socket_, "?");
  const std::string ticket = receive_packet(socket_);
  if (ticket.empty()) throw std::runtime_error("the prefill process has failed");

  HandOff result;
  std::string route;
  const Usage before = Usage::so_far();
  result.seconds = seconds_of([&] {
    const Pull pull = must(decode_->agent.pull(
        {&ticket, 1}, blocks, std::ssize(blocks) * kBlockTokens, {.timeout_seconds = 600}));
    must(pull.wait());
    route = pull.transport();
  });
  result.usage[1] = Usage::so_far().since(before);
  if (receive_packet(socket_).copy(reinterpret_cast<char*>(result.usage.data()), sizeof(Usage)) ==
      0)
    throw std::runtime_error("the prefill process has failed");
  if (!route.ends_with(reported_)) throw std::runtime_error("it took another route: " + route);
  pool.verify(blocks);
  return result;
}

}  // namespace kvlane::bench
