// Links that damage, lose or delay chunks, or break, while both ends live.
#include <csignal>

#include <fmt/core.h>

#include "tests/faults/peer.h"
#include "transport/transport.h"

namespace kvlane::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

TEST_P(Faults, ADamagedChunkOrADroppedLinkFailsThePullAndTheNextOneWorks) {
  Peer& prefill = add();
  Peer& decode = add();
  const auto check = [&](const char* fault, std::int64_t argument, const char* kind,
                         const char* words) {
    SCOPED_TRACE(fmt::format("{} {}", fault, argument));
    decode.fault(3, fault, argument);
    decode.pull(prefill.offer());
    EXPECT_THAT(decode.wait(), AllOf(StartsWith(kind), HasSubstr(words)));
    EXPECT_THAT(prefill.wait(), StartsWith(kind));
    EXPECT_TRUE(hands_off(prefill, decode));
  };
  check("fail", 0, "peer_lost", "dropped");
  EXPECT_EQ(decode.idle(), "ok");
  if (!GetParam().packed()) return;  // Direct has no checksum.
  for (const int in_header : {0, 8, 16, 24, 32, 40})
    check("flip", in_header, "corrupt", "header failed");
  for (const int in_payload_or_its_sum : {48, 56, 64, int{transport::kSlotBytes - 1}})
    check("flip", in_payload_or_its_sum, "corrupt", "at offset");
  for (const int length : {0, 63, 64, 5000}) check("cut", length, "corrupt", "chunk");
  EXPECT_EQ(decode.idle(), "ok");
}

TEST_P(Faults, ARepeatedChunkIsHarmless) {
  if (!GetParam().packed()) GTEST_SKIP() << "a read can't be repeated";
  Peer& prefill = add();
  Peer& decode = add();
  for (const std::int64_t chunk : {1L, kLastChunk}) {
    decode.fault(chunk, "repeat");
    EXPECT_TRUE(hands_off(prefill, decode));
  }
  EXPECT_EQ(decode.idle(), "ok");
}

TEST_P(Faults, ALinkThatLosesChunksIsReplaced) {
  if (GetParam().mapped) GTEST_SKIP() << "a copy from a mapping can't be lost";
  Peer& prefill = add();
  Peer& decode = add({.peer_timeout_seconds = 1});
  for (const char* fault : {"lose", "mute"}) {
    decode.fault(3, fault);
    decode.pull(prefill.offer());
    EXPECT_THAT(decode.wait(), AllOf(StartsWith("peer_lost"), HasSubstr("delivered nothing")));
    EXPECT_THAT(prefill.wait(), StartsWith("peer_lost"));
    EXPECT_TRUE(hands_off(prefill, decode));
  }
}

TEST_P(Faults, OneOfSeveralLanesLinksGoesMuteOrIsDropped) {
  if (GetParam().mapped || GetParam().name == "gpu_ring") GTEST_SKIP() << "it has only one link";
  // Each of libfabric's links fills 85 MiB, which takes seconds on a busy machine.
  AgentOptions options{.peer_timeout_seconds = 8, .lanes = 3};
  Peer& prefill = add(options);
  options.lanes = 2;
  Peer& decode = add(options);
  for (const char* fault : {"mute", "fail"}) {
    ASSERT_TRUE(hands_off(prefill, decode));
    decode.fault(3, fault);
    decode.pull(prefill.offer());
    EXPECT_THAT(decode.wait(), StartsWith("peer_lost"));
    EXPECT_THAT(prefill.wait(), StartsWith("peer_lost"));
    EXPECT_EQ(decode.idle(), "ok");
  }
  EXPECT_TRUE(hands_off(prefill, decode));
}

TEST_P(Faults, ASlowReceiverCompletesOnlyAfterItsBytesAndHoldsUpNoOther) {
  Peer& prefill = add({.lease_seconds = 1, .peer_timeout_seconds = 1});
  Peer& slow = add({.peer_timeout_seconds = 1});
  Peer& quick = add();
  slow.fault(1, "slow", 250);
  slow.pull(prefill.offer());
  while (slow.ask("chunks") == "0") continue;
  EXPECT_TRUE(hands_off(prefill, quick, 1));
  EXPECT_THAT(prefill.wait(0, 0), StartsWith("still_running"));
  EXPECT_EQ(prefill.wait(), "ok");
  EXPECT_EQ(slow.ask("chunks"), std::to_string(kLastChunk));
  EXPECT_EQ(slow.wait(), "ok");
}

TEST_P(Faults, FrozenReceiversWithFullWindowsHoldUpNoOther) {
  Peer& prefill = add();
  for (const int slot : {0, 1}) {
    Peer& frozen = add();
    frozen.fault(1, "signal", SIGSTOP);
    frozen.pull(prefill.offer(slot));
    frozen.await_signal();
  }
  EXPECT_TRUE(hands_off(prefill, add(), 2));
  EXPECT_THAT(prefill.wait(0, 0), StartsWith("still_running"));
}

// The namespaces have no name and no way out, and go with their processes.
TEST_P(Faults, TheCableBetweenTwoHostsIsCutAndMended) {
  if (GetParam().shared_memory) GTEST_SKIP() << "shared memory needs no cable";
  Peer& prefill = spawn();
  Peer& decode = spawn();
  const std::string cable =
      fmt::format("run ip link add cable type veth peer name cable netns {}", decode.pid());
  for (const auto& [peer, line] : {std::pair<Peer*, std::string>{&prefill, "isolate cable"},
                                   {&decode, "isolate cable"},
                                   {&prefill, cable}}) {
    if (const std::string answer = peer->ask(line); answer != "ok")
      GTEST_SKIP() << "it needs root and iproute2: " << answer;
  }
  for (const auto& [peer, host] : {std::pair{&prefill, "10.0.0.1"}, {&decode, "10.0.0.2"}}) {
    ASSERT_EQ(peer->ask(fmt::format("run ip address add {}/24 dev cable && ip link set cable up && "
                                    "ip link set lo up",
                                    host)),
              "ok");
  }
  const auto await_carrier = [&] {
    for (Peer* peer : {&prefill, &decode})
      peer->ask("run until ip link show cable | grep -q 'state UP'; do sleep 0.05; done");
  };
  await_carrier();
  for (const auto& [peer, host] :
       {std::pair{&prefill, "10.0.0.1:7100"}, {&decode, "10.0.0.2:7100"}}) {
    ASSERT_EQ(peer->start(GetParam(), {.listen = host, .peer_timeout_seconds = 1}), host);
  }
  ASSERT_TRUE(hands_off(prefill, decode));

  decode.fault(1, "slow", 100);
  decode.pull(prefill.offer());
  while (decode.ask("chunks") == std::to_string(kLastChunk)) continue;
  ASSERT_EQ(prefill.ask("run ip link set cable down"), "ok");
  EXPECT_THAT(prefill.wait(0, 1.5), StartsWith("peer_lost"));
  EXPECT_THAT(decode.wait(0, 1.5), StartsWith("peer_lost"));
  decode.fault(0, "none");
  const Offered waiting = prefill.offer();
  decode.pull(waiting);
  EXPECT_THAT(decode.wait(0, 1.5), StartsWith("peer_lost"));

  ASSERT_EQ(prefill.ask("run ip link set cable up"), "ok");
  await_carrier();
  decode.ask("run ip neighbour flush dev cable");
  decode.pull(waiting);
  EXPECT_EQ(decode.wait(), "ok");
  EXPECT_EQ(prefill.wait(), "ok");
  EXPECT_EQ(decode.idle(), "ok");
}

}  // namespace
}  // namespace kvlane::test
