// A forked child of a process with agents, on every route.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "core/descriptor.h"
#include "tests/support/results.h"
#include "tests/support/routes.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

std::set<int> tcp_sockets() {
  std::set<int> found;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    int protocol = 0;
    socklen_t bytes = sizeof protocol;
    if (getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &bytes) == 0 &&
        protocol == IPPROTO_TCP)
      found.insert(descriptor);
  }
  return found;
}

bool holds_in_a_child(const auto& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

class Forks : public testing::TestWithParam<Route> {
 protected:
  Result<> hand_off() {
    const Offer offer = must(prefill_.offer("r", Blocks{0, 1}, 8));
    return must(decode_.pull(std::array{offer.ticket()}, Blocks{2, 3}, 8)).wait(60);
  }

  std::set<int> programs_sockets_ = tcp_sockets();
  TestCache source_{CacheShape()};
  TestCache target_{CacheShape()};
  Agent prefill_ = must(Agent::create(source_.cache(), GetParam().apply({})));
  Agent decode_ = must(Agent::create(target_.cache(), GetParam().apply({})));
};

TEST_P(Forks, AChildKeepsOnlyTheProgramsOwnSockets) {
  const Descriptor own(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in loopback{};
  loopback.sin_family = AF_INET;
  loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  ASSERT_EQ(bind(own.get(), reinterpret_cast<sockaddr*>(&loopback), sizeof loopback), 0);
  programs_sockets_.insert(own.get());

  ASSERT_TRUE(hand_off());
  EXPECT_GE(tcp_sockets().size(), programs_sockets_.size() + (GetParam().shared_memory ? 4 : 7));
  EXPECT_TRUE(holds_in_a_child([&] { return tcp_sockets() == programs_sockets_; }));
  EXPECT_TRUE(hand_off());
}

TEST_P(Forks, AChildIsToldSoAndLeavesTheAgentsAlone) {
  ASSERT_TRUE(hand_off());
  const Offer running = must(prefill_.offer("r", Blocks{0}, 4));
  EXPECT_TRUE(holds_in_a_child([&] {
    running.cancel();
    const bool refused = !prefill_.check_process() && !running.wait() && prefill_.poll().empty() &&
                         prefill_.stats().requests == 0 && prefill_.metrics().empty();
    prefill_ = std::move(decode_);
    return refused;
  }));
  EXPECT_FALSE(running.done());
  EXPECT_TRUE(hand_off());
}

std::vector<Route> packed_routes() {
  std::vector<Route> all = routes();
  std::erase_if(all, [](const Route& route) { return !route.packed(); });
  return all;
}

INSTANTIATE_TEST_SUITE_P(Routes, Forks, testing::ValuesIn(packed_routes()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kvlane::test
