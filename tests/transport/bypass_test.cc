// The second connection of a busy link over TCP.
#include <netinet/in.h>
#include <sys/socket.h>

#include <map>
#include <thread>

#include "core/descriptor.h"
#include "tests/transport/conformance.h"

namespace kvlane::test {
namespace {

using transport::Memory;

constexpr std::size_t kBusyChunks = 16;

// This process's sockets of IPv4, by their descriptors, with their own ports.
std::map<int, std::uint16_t> sockets(bool listening) {
  std::map<int, std::uint16_t> found;
  for (int socket = 0; socket < 1024; ++socket) {
    sockaddr_in address{};
    socklen_t bytes = sizeof address;
    int listens = 0;
    if (getsockname(socket, reinterpret_cast<sockaddr*>(&address), &bytes) != 0) continue;
    bytes = sizeof listens;
    getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes);
    if (address.sin_family == AF_INET && (listens != 0) == listening)
      found[socket] = address.sin_port;
  }
  return found;
}

class Bypass : public Conformance {
 protected:
  [[nodiscard]] bool is_bypassed(Pair& pair, Clock::duration limit = 30s) const {
    return run_until(
        [&] {
          const auto slot = pair.sender->take();
          return slot && slot->memory == Memory::shared;
        },
        limit);
  }

  // Until its sender listens, which its receiver doesn't know yet. Returns the port.
  [[nodiscard]] std::uint16_t make_busy(Pair& pair) const {
    pair.connect();
    EXPECT_TRUE(deliver(pair, kBusyChunks - 1));
    const auto before = sockets(/*listening=*/true);
    EXPECT_TRUE(run_until([&] { return pair.try_send(kSlotBytes); }));
    progress(*a_);
    for (const auto& [socket, port] : sockets(/*listening=*/true)) {
      if (!before.contains(socket)) return port;
    }
    return 0;
  }
};

TEST_P(Bypass, CarriesChunksOfAnyLengthAndGivesEverythingBack) {
  std::size_t with = 0;
  {
    Pair pair(*a_, *b_, terms());
    ASSERT_NE(make_busy(pair), 0);
    ASSERT_TRUE(is_bypassed(pair));
    for (const std::size_t bytes : {kSlotBytes, 1UL, 300'000UL, 65UL, kSlotBytes - 65, 8193UL})
      ASSERT_TRUE(deliver(pair, 9, bytes)) << bytes;
    EXPECT_EQ(pair.receiver->route(), GetParam().reported);
    EXPECT_TRUE(pair.failures.empty());
    with = a_->staging_bytes();
  }
  EXPECT_EQ(a_->staging_bytes(), with - 4 * kSlotBytes);
  EXPECT_TRUE(run_until([] { return sockets(true).empty() && sockets(false).empty(); }));
}

TEST_P(Bypass, WhatTheKernelStillHoldsIsNeverAnotherPeers) {
  auto c = make_transport();
  Pair frozen(*a_, *b_, terms());
  ASSERT_NE(make_busy(frozen), 0);
  ASSERT_TRUE(is_bypassed(frozen));
  ASSERT_TRUE(deliver(frozen, 4, 1000));
  const std::size_t received = frozen.received.size();
  ASSERT_TRUE(frozen.try_send(1000));
  frozen.sender.reset();

  std::swap(b_, c);
  Pair next(*a_, *b_, terms());
  ASSERT_NE(make_busy(next), 0);
  ASSERT_TRUE(is_bypassed(next));
  ASSERT_TRUE(deliver(next, 20));
  std::swap(b_, c);

  // The pair checks the chunk's bytes, unless it hears of the loss first.
  EXPECT_TRUE(run_until([&] { return !frozen.failures.empty(); }));
  EXPECT_LE(frozen.received.size(), received + 1);
}

TEST_P(Bypass, CallersWithoutTheTokenGetNothingAndKeepNobodyOut) {
  Pair pair(*a_, *b_, terms());
  sockaddr_in address{AF_INET, make_busy(pair), {htonl(INADDR_LOOPBACK)}, {}};
  const Descriptor silent(socket(AF_INET, SOCK_STREAM, 0));
  const Descriptor wrong(socket(AF_INET, SOCK_STREAM, 0));
  for (const int caller : {silent.get(), wrong.get()})
    ASSERT_EQ(connect(caller, reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(send(wrong.get(), "12345678", 8, 0), 8);
  ASSERT_TRUE(is_bypassed(pair));
  EXPECT_TRUE(deliver(pair, 9));
  char byte = 0;
  EXPECT_EQ(recv(wrong.get(), &byte, 1, MSG_DONTWAIT), 0);
  EXPECT_LE(recv(silent.get(), &byte, 1, MSG_DONTWAIT), 0);
}

TEST_P(Bypass, OneThatCannotBeReachedLeavesTheLinkAsItIs) {
  Pair pair(*a_, *b_, terms());
  const std::uint16_t port = make_busy(pair);
  for (const auto& [socket, its_port] : sockets(/*listening=*/true)) {
    if (its_port == port) shutdown(socket, SHUT_RDWR);
  }
  EXPECT_FALSE(is_bypassed(pair, 100ms));
  EXPECT_TRUE(deliver(pair, 20));
  EXPECT_TRUE(pair.failures.empty());
}

TEST_P(Bypass, OneThatIsLostFailsTheLink) {
  Pair pair(*a_, *b_, terms());
  const std::uint16_t port = make_busy(pair);
  ASSERT_TRUE(is_bypassed(pair));
  for (const auto& [socket, its_port] : sockets(/*listening=*/false)) {
    if (its_port == port) shutdown(socket, SHUT_RDWR);
  }
  ASSERT_TRUE(run_until([&] {
    pair.try_send(100);
    return pair.failures.size() == 2;
  }));
  for (const Error& error : pair.failures) EXPECT_EQ(error.kind, ErrorKind::peer_lost);
}

// The receiver runs only now and then, which to the sender looks like distance.
TEST_P(Bypass, OverALongRoundTripTheLibraryCarriesTheRest) {
  a_ = make_transport({.staging_bytes = 256 << 20});
  transport::LinkTerms wide = terms();
  wide.window = 40;
  Pair pair(*a_, *b_, wide);
  pair.connect();
  ASSERT_TRUE(run_until([&] { return pair.readies != 0; }));
  std::map<Memory, std::size_t> taken;
  for (int round = 0; round < 20 && taken[Memory::shared] == 0; ++round) {
    taken.clear();
    for (const auto end = Clock::now() + 30ms; Clock::now() < end; progress(*a_)) {
      auto slot = pair.sender->take();
      if (!slot) continue;
      ++taken[slot->memory];
      pair.submit(std::move(*slot), pair.lengths.size() < kBusyChunks ? kSlotBytes : 100);
    }
    std::this_thread::sleep_for(100ms);
    ASSERT_TRUE(run_until([&] { return pair.received.size() == pair.lengths.size(); }));
    ASSERT_TRUE(run_until([turns = 0]() mutable { return ++turns > 200; }));
  }
  EXPECT_GT(taken[Memory::shared], 0U);
  EXPECT_GT(taken[Memory::host], 0U);
}

TEST_P(Bypass, NoneOpensBeyondThePortsOrTheBudget) {
  Pair first(*a_, *b_, terms());
  ASSERT_NE(make_busy(first), 0);
  Pair second(*a_, *b_, terms());
  EXPECT_EQ(make_busy(second), 0);
  EXPECT_TRUE(deliver(second, 9));

  auto fenced = make_transport({.ports = {20'000, 30'000}});
  std::swap(a_, fenced);
  {
    Pair third(*a_, *b_, terms());
    EXPECT_EQ(make_busy(third), 0);
    EXPECT_TRUE(deliver(third, 9));
  }
  std::swap(a_, fenced);
}

std::vector<Carrier> over_tcp() {
  std::vector<Carrier> all{{"ucx", "ucx tcp/lo", "ucx", "", false},
                           {"libfabric", "libfabric tcp/lo", "libfabric", "tcp", false}};
  std::erase_if(all, [](const Carrier& carrier) { return !is_built_in(carrier.library); });
  return all;
}

INSTANTIATE_TEST_SUITE_P(OverTcp, Bypass, testing::ValuesIn(over_tcp()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kvlane::test
