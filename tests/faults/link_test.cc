// Links that damage, lose or delay chunks, or break, while both ends live.
#include <chrono>
#include <csignal>
#include <thread>

#include <fmt/core.h>

#include "tests/faults/peer.h"
#include "transport/transport.h"

namespace kvlane::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

TEST_P(Faults, ADamagedChunkFailsThePullAndTheNextOneWorks) {
  if (!GetParam().packed()) GTEST_SKIP() << "only chunks have checksums";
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

TEST_P(Faults, ALinkThatIsDroppedOrLosesChunksIsReplacedInMidPull) {
  for (const std::int64_t lanes : {1, 3}) {
    const AgentOptions options{
        .lease_seconds = 3600, .peer_timeout_seconds = enough_to_meet(1, lanes), .lanes = lanes};
    Peer& prefill = add(options);
    Peer& decode = add(options);
    ASSERT_TRUE(hands_off(prefill, decode));
    for (const std::string fault : {"fail", "lose", "mute"}) {
      // A copy from a mapping can't be lost.
      if (GetParam().mapped && fault != "fail") continue;
      decode.fault(3, fault);
      EXPECT_TRUE(hands_off(prefill, decode)) << fault;
      EXPECT_EQ(decode.idle(), "ok");
    }
  }
}

TEST_P(Faults, ResetsOfEveryConnectionCostNoPull) {
  const double timeout = enough_to_meet(2);
  Peer& prefill = add({.lease_seconds = 3600, .peer_timeout_seconds = timeout});
  Peer& decode = add({.peer_timeout_seconds = timeout});
  ASSERT_TRUE(hands_off(prefill, decode));
  for (Peer* victim : {&prefill, &decode}) {
    const int before = std::stoi(decode.ask("chunks"));
    decode.fault(1, "slow", 10);
    for (const int slot : {0, 1, 2}) decode.pull(prefill.offer(slot), slot);
    for (const int chunks : {2, 20}) {
      decode.await_chunks(before + chunks);
      victim->ask("reset");
    }
    for (const int slot : {0, 1, 2}) {
      EXPECT_EQ(decode.wait(slot), "ok");
      EXPECT_EQ(prefill.wait(slot), "ok");
    }
    EXPECT_EQ(decode.idle(), "ok");
  }
}

TEST_P(Faults, ASlowReceiverCompletesOnlyAfterItsBytesAndHoldsUpNoOther) {
  const double lease = enough_to_meet(1);
  Peer& prefill = add({.lease_seconds = lease, .peer_timeout_seconds = lease});
  Peer& slow = add({.peer_timeout_seconds = lease});
  Peer& quick = add();
  slow.fault(1, "slow", static_cast<std::int64_t>(250 * lease));
  slow.pull(prefill.offer());
  slow.await_chunks(1);
  const auto began = std::chrono::steady_clock::now();
  EXPECT_TRUE(hands_off(prefill, quick, 1));
  EXPECT_THAT(prefill.wait(0, 0), StartsWith("still_running"));
  // By then it has outlasted both the lease and the timeout, and the rest needn't take as long.
  std::this_thread::sleep_until(began + std::chrono::duration<double>(2 * lease * slowdown()));
  slow.fault(1, "slow", 20);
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
  if (!GetParam().devices.empty()) GTEST_SKIP() << "the cards are in no namespace";
  Peer& prefill = spawn();
  Peer& decode = spawn();
  const std::string cable =
      fmt::format("run ip link add cable type veth peer name cable netns {}", decode.pid());
  for (const auto& [peer, line] : {std::pair<Peer*, std::string>{&prefill, "isolate"},
                                   {&decode, "isolate"},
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
  for (Peer* peer : {&prefill, &decode})
    peer->ask("run until ip link show cable | grep -q 'state UP'; do sleep 0.05; done");
  for (const auto& [peer, host] :
       {std::pair{&prefill, "10.0.0.1:7100"}, {&decode, "10.0.0.2:7100"}}) {
    ASSERT_EQ(peer->start(GetParam(), {.listen = host, .peer_timeout_seconds = 1}), host);
  }
  ASSERT_TRUE(hands_off(prefill, decode));

  decode.fault(1, "slow", 100);
  decode.pull(prefill.offer());
  decode.await_chunks(kLastChunk + 1);
  ASSERT_EQ(prefill.ask("run ip link set cable down"), "ok");
  decode.fault(0, "none");
  decode.pull(prefill.offer(1), 1);
  EXPECT_THAT(decode.wait(0, 2), StartsWith("still_running"));

  ASSERT_EQ(prefill.ask("run ip link set cable up"), "ok");
  for (const int slot : {0, 1}) {
    EXPECT_EQ(decode.wait(slot), "ok");
    EXPECT_EQ(prefill.wait(slot), "ok");
  }
  EXPECT_EQ(decode.idle(), "ok");
}

}  // namespace
}  // namespace kvlane::test
