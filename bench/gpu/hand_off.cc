// A hand-off between the device caches of two processes, against the same between host caches.
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "bench/gpu/pool.h"
#include "core/descriptor.h"

namespace kvlane::bench {
namespace {

constexpr std::int64_t kBytes = 256 << 20;

struct Side {
  Side(Place place, bool shared_memory, Effort effort)
      : pool(*must(Gpu::open({DeviceKind::cuda})), place, DType::bfloat16, kBytes / effort.divisor),
        agent(must(Agent::create(describe(pool), {.shared_memory = shared_memory}))) {}

  static Cache describe(const Pool& pool) {
    std::vector<Layer> layers;
    for (std::int64_t index = 0; index < kPlanes; index += 2)
      layers.push_back({{pool.plane(index)}, {pool.plane(index + 1)}});
    return must(Cache::create(layers));
  }

  Pool pool;
  Agent agent;
};

// For each byte that it is sent, it offers from that one of its sides, and answers with the ticket.
void run_prefill(int socket, Effort effort) {
  std::array sides{Side(Place::device, true, effort), Side(Place::pageable, true, effort)};
  const Blocks blocks = sides[0].pool.draw(1);
  for (const Side& side : sides) side.pool.fill(blocks);
  for (std::uint8_t which = 0; recv(socket, &which, 1, 0) == 1;) {
    const Offer offer =
        must(sides.at(which).agent.offer("bench", blocks, std::ssize(blocks) * kBlockTokens));
    if (send(socket, offer.ticket().data(), offer.ticket().size(), MSG_NOSIGNAL) < 0) return;
    must(offer.wait());
  }
}

void run_decode(int socket, bool shared_memory, Effort effort) {
  std::array sides{Side(Place::device, shared_memory, effort),
                   Side(Place::pageable, shared_memory, effort)};
  std::uint64_t seed = 1;
  const auto pull = [&](std::uint8_t which) {
    Side& side = sides.at(which);
    const Blocks blocks = side.pool.draw(++seed);
    side.pool.fill({});
    std::string ticket(4096, '\0');
    const auto length = send(socket, &which, 1, MSG_NOSIGNAL) == 1
                            ? recv(socket, ticket.data(), ticket.size(), 0)
                            : 0;
    if (length <= 0) throw std::runtime_error("the prefill process has failed");
    ticket.resize(length);
    const double seconds = seconds_of([&] {
      must(must(side.agent.pull({&ticket, 1}, blocks, std::ssize(blocks) * kBlockTokens)).wait());
    });
    side.pool.verify(blocks);
    return seconds;
  };
  compare(
      effort, kBytes / effort.divisor, [&] { return pull(0); }, "host_caches",
      [&] { return pull(1); });
}

void run(bool shared_memory, Effort effort) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) != 0)
    must<void>(errno_error("no socket"));
  const pid_t child = fork();
  if (child < 0) must<void>(errno_error("can't fork"));
  close(ends.at(child == 0 ? 0 : 1));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run_prefill(ends[1], effort);
    _exit(0);
  }
  {
    const Descriptor socket(ends[0]);
    run_decode(socket.get(), shared_memory, effort);
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0)
    throw std::runtime_error("the prefill process has failed");
}

}  // namespace

std::vector<Benchmark> hand_off_benchmarks() {
  return {{"hand-off of 256 MiB between GPU caches: shared memory", std::bind_front(run, true)},
          {"hand-off of 256 MiB between GPU caches: TCP", std::bind_front(run, false)}};
}

}  // namespace kvlane::bench
