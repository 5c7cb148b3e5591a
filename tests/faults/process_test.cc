// Processes that are killed, frozen, restarted, closed or out of descriptors.
#include <csignal>

#include "tests/faults/peer.h"

namespace kvlane::test {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::HasSubstr;
using testing::StartsWith;

// A killed peer must be noticed within a second, and a frozen one soon after the lease.
AgentOptions options_for(int signal, double lease) {
  const double seconds = signal == SIGKILL ? 3600 : lease;
  return {.lease_seconds = seconds, .peer_timeout_seconds = seconds};
}
double deadline_for(int signal, double lease) { return signal == SIGKILL ? 1 : 2 * lease; }

TEST_P(Faults, AFreezeThatIsShorterThanTheLeaseCostsNoPull) {
  const double timeout = enough_to_meet(0.4);
  const AgentOptions options{.lease_seconds = 3600, .peer_timeout_seconds = timeout};
  Peer& prefill = add(patient());
  Peer& hasty_prefill = add(options);
  Peer& decode = add(patient());
  Peer& hasty_decode = add(options);
  for (const auto& [from, to] : {std::pair{&prefill, &hasty_decode}, {&hasty_prefill, &decode}}) {
    ASSERT_TRUE(hands_off(*from, *to));
    Peer& frozen = from == &prefill ? prefill : decode;
    if (&frozen == &prefill) strike(prefill, *to, SIGSTOP, 3);
    if (&frozen == &decode) decode.fault(3, "signal", SIGSTOP);
    to->pull(from->offer());
    frozen.await_signal();
    EXPECT_THAT((&frozen == from ? to : from)->wait(0, 2.5 * timeout), StartsWith("still_running"));
    frozen.signal(SIGCONT);
    EXPECT_EQ(to->wait(), "ok");
    EXPECT_EQ(from->wait(), "ok");
  }
}

TEST_P(Faults, PrefillIsKilledOrFrozenAtAnyMoment) {
  const double lease = enough_to_meet(1);
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Peer& decode = add(options_for(signal, lease));
    Peer& bystander = add();
    for (const auto& [connected, chunk] : {std::pair{false, 0L},
                                           {true, 0L},
                                           {false, kConnecting},
                                           {false, 1L},
                                           {true, 9L},
                                           {true, kLastChunk}}) {
      SCOPED_TRACE(testing::Message() << "signal " << signal << " at chunk " << chunk);
      Peer& prefill = add(options_for(signal, lease));
      if (connected) {
        ASSERT_TRUE(hands_off(prefill, decode));
      }
      const Offered offered = prefill.offer();
      strike(prefill, decode, signal, chunk);
      decode.pull(offered);
      decode.pull(bystander.offer(), 1);
      if (chunk != 0) prefill.await_signal();
      // All of its bytes may be on their way by then, and a mapped cache needs no link.
      const bool may_succeed = chunk == kLastChunk || (chunk == kConnecting && GetParam().mapped);
      EXPECT_THAT(decode.wait(0, deadline_for(signal, lease)),
                  AnyOf(StartsWith("peer_lost"), may_succeed ? "ok" : ""));
      EXPECT_EQ(decode.wait(1), "ok");
      EXPECT_EQ(bystander.wait(), "ok");
      prefill.signal(SIGCONT);
      EXPECT_TRUE(hands_off(signal == SIGSTOP ? prefill : bystander, decode, 2));
      EXPECT_EQ(decode.idle(), "ok");
    }
  }
}

TEST_P(Faults, DecodeIsKilledOrFrozenDuringATransferOrBeforeItsRelease) {
  const double lease = enough_to_meet(1);
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Peer& prefill = add(options_for(signal, lease));
    Peer& bystander = add();
    for (const std::int64_t chunk : {kConnecting, 1L, kLastChunk}) {
      // A decode that reads claims nothing before it has connected, so that is the lease's case.
      if (chunk == kConnecting && !GetParam().packed()) continue;
      SCOPED_TRACE(testing::Message() << "signal " << signal << " at chunk " << chunk);
      Peer& decode = add();
      decode.fault(chunk, "signal", signal);
      decode.pull(prefill.offer());
      decode.await_signal();
      EXPECT_THAT(
          prefill.wait(0, deadline_for(signal, lease)),
          AnyOf(StartsWith("peer_lost"), StartsWith(signal == SIGSTOP ? "expired" : "peer_lost")));
      EXPECT_TRUE(hands_off(prefill, bystander));
      EXPECT_EQ(prefill.idle(), "ok");
      if (signal == SIGKILL) continue;
      // The blocks have been reused, so it may succeed only on what was read before. So have the
      // shared slots that it reads without prefill's help, and a chunk's checks may tell that
      // first.
      decode.signal(SIGCONT);
      const bool shares_slots = GetParam().name == "gpu_ring" || GetParam().name == "libfabric_shm";
      EXPECT_THAT(decode.wait(), AnyOf(StartsWith("peer_lost"), StartsWith("expired"),
                                       StartsWith(shares_slots ? "corrupt" : "expired"),
                                       chunk == kLastChunk ? "ok" : ""));
      EXPECT_TRUE(hands_off(prefill, decode));
    }
  }
}

TEST_P(Faults, DecodeIsKilledOrFrozenBeforeItPullsAndTheLeaseFreesTheBlocks) {
  const double lease = enough_to_meet(1);
  Peer& prefill = add({.lease_seconds = lease});
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Peer& decode = add();
    ASSERT_TRUE(hands_off(prefill, decode));
    decode.signal(signal);
    decode.pull(prefill.offer());
    EXPECT_THAT(prefill.wait(0, 1.5 * lease), StartsWith("expired"));
    EXPECT_EQ(prefill.idle(), "ok");
    decode.signal(SIGCONT);
    EXPECT_THAT(signal == SIGSTOP ? decode.wait() : "expired", StartsWith("expired"));
  }
}

TEST_P(Faults, AHandOffStandsWhenEitherSideIsKilledOrFrozenAfterIt) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    for (const bool prefill_goes : {true, false}) {
      Peer& prefill = add();
      Peer& decode = add();
      decode.pull(prefill.offer());
      ASSERT_EQ(prefill.wait(), "ok");
      (prefill_goes ? prefill : decode).signal(signal);
      EXPECT_EQ(prefill_goes ? decode.wait() : prefill.idle(), "ok");
      EXPECT_TRUE((prefill_goes ? decode : prefill).exit());
    }
  }
}

TEST_P(Faults, AfterARestartOnTheSamePortOldTicketsFailAndNewOnesWork) {
  Peer& decode = add();
  Peer& first = spawn();
  const std::string address = first.start(GetParam(), {});
  ASSERT_TRUE(hands_off(first, decode));
  const Offered stale = first.offer();
  first.signal(SIGKILL);
  decode.pull(stale);
  EXPECT_THAT(decode.wait(0, 1), AllOf(StartsWith("peer_lost"), HasSubstr(address)));

  Peer& second = add({.listen = address});
  EXPECT_TRUE(hands_off(second, decode));
  decode.pull(stale);
  EXPECT_THAT(decode.wait(), StartsWith("expired"));
  EXPECT_TRUE(hands_off(second, decode));
}

TEST_P(Faults, ALeaseThatLapsesBeforeOrInTheMiddleOfAReadFailsThePull) {
  Peer& decode = add();
  Peer& hasty = add({.lease_seconds = 0.05});
  const Offered lapsed = hasty.offer();
  EXPECT_THAT(hasty.wait(), StartsWith("expired"));
  hasty.offer();
  decode.pull(lapsed);
  EXPECT_THAT(decode.wait(), StartsWith("expired"));

  Peer& prefill = add({.lease_seconds = enough_to_meet(1), .peer_timeout_seconds = 3600});
  decode.fault(2, "signal", SIGSTOP);
  decode.pull(prefill.offer());
  decode.await_signal();
  EXPECT_THAT(prefill.wait(), StartsWith("expired"));
  prefill.offer();
  decode.signal(SIGCONT);
  EXPECT_THAT(decode.wait(), StartsWith("expired"));
}

TEST_P(Faults, AStalledTransferIsCancelledAndItsBlocksGoToAnotherRequest) {
  Peer& decode = add();
  Peer& other = add();
  for (const int then : {SIGCONT, SIGKILL}) {
    Peer& stalled = add();
    strike(stalled, decode, SIGSTOP, 3);
    decode.pull(stalled.offer());
    stalled.await_signal();
    decode.ask("cancel 0");
    EXPECT_THAT(decode.wait(0, 0), StartsWith("cancelled"));
    decode.pull(other.offer());
    ASSERT_EQ(other.wait(), "ok");
    stalled.signal(then);
    // This one's chunks come behind the stale ones.
    EXPECT_TRUE(hands_off(then == SIGCONT ? stalled : other, decode, 1));
    EXPECT_EQ(decode.wait(), "ok");
    EXPECT_EQ(decode.idle(), "ok");
  }
}

TEST_P(Faults, EitherSideShutsDownWithWorkInFlight) {
  for (const bool prefill_goes : {true, false}) {
    Peer& prefill = add();
    Peer& decode = add();
    decode.fault(1, "slow", 100);
    for (const int slot : {0, 1, 2}) decode.pull(prefill.offer(slot), slot);
    decode.await_chunks(1);
    Peer& leaver = prefill_goes ? prefill : decode;
    Peer& stayer = prefill_goes ? decode : prefill;
    leaver.ask("close");
    for (const int slot : {0, 1, 2}) {
      EXPECT_THAT(leaver.wait(slot, 0), StartsWith("cancelled"));
      EXPECT_THAT(stayer.wait(slot), AnyOf(StartsWith("cancelled"), StartsWith("peer_lost")));
    }
    EXPECT_EQ(leaver.idle(), "ok");
    EXPECT_TRUE(leaver.exit());
    EXPECT_EQ(stayer.idle(), "ok");
  }
}

// As an engine does that goes to sleep. The stand-in driver aborts if a peer still has it open.
TEST_P(Faults, PrefillClosesAndFreesItsCacheWhileDecodeIsBusyOrFrozen) {
  for (const bool frozen : {false, true}) {
    Peer& prefill = add();
    Peer& decode = add();
    decode.fault(2, frozen ? "signal" : "slow", frozen ? SIGSTOP : 100);
    decode.pull(prefill.offer());
    if (frozen) decode.await_signal();
    if (!frozen) decode.await_chunks(1);
    prefill.ask("close");
    EXPECT_EQ(prefill.ask("free"), "ok");
    decode.signal(SIGCONT);
    EXPECT_THAT(decode.wait(), AnyOf(StartsWith("cancelled"), StartsWith("peer_lost")));
    EXPECT_TRUE(prefill.exit());
    decode.fault(0, "none");
    EXPECT_TRUE(hands_off(add(), decode));
    EXPECT_EQ(decode.idle(), "ok");
  }
}

TEST_P(Faults, WithoutDescriptorsNewPeersAreRefusedAndOldOnesGoOn) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan needs a descriptor for its checks of dynamic types";
#endif
  if (GetParam().gpu) GTEST_SKIP() << "the driver itself can't start without descriptors";
  for (const bool prefill_lacks : {true, false}) {
    Peer& short_of = spawn();
    short_of.ask("descriptors 0");
    EXPECT_THAT(short_of.start(GetParam(), patient()), StartsWith("exhausted"));
    short_of.ask("descriptors -1");
    ASSERT_THAT(short_of.start(GetParam(), patient()), StartsWith("127.0.0.1"));
    Peer& known = add();
    Peer& fresh = add();
    const auto with = [&](Peer& other) {
      return prefill_lacks ? std::tie(short_of, other) : std::tie(other, short_of);
    };
    ASSERT_TRUE(hands_off(get<0>(with(known)), get<1>(with(known))));

    const auto [prefill, decode] = with(fresh);
    for (const int spare : {0, 0, 1, 2, 5, 12, 30}) {
      short_of.ask("descriptors " + std::to_string(spare));
      decode.pull(prefill.offer());
      EXPECT_THAT(decode.wait(), StartsWith("exhausted")) << spare;
      prefill.ask("cancel 0");
      EXPECT_TRUE(hands_off(get<0>(with(known)), get<1>(with(known)), 1));
    }
    short_of.ask("descriptors -1");
    EXPECT_TRUE(hands_off(prefill, decode));
  }
}

}  // namespace
}  // namespace kvlane::test
