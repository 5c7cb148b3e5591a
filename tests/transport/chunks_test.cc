// What transport.h promises of chunks.
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "tests/transport/conformance.h"

namespace kvlane::test {
namespace {

TEST_P(Conformance, ChunksOfAnyLengthArriveIntactAndOnce) {
  Pair pair(*a_, *b_, terms());
  pair.connect();
  for (const std::size_t bytes :
       {1UL, 65UL, 1000UL, 8193UL, 70'000UL, kSlotBytes - 65, kSlotBytes}) {
    ASSERT_TRUE(deliver(pair, 2 * kWindowSlots + 1, bytes)) << bytes;
  }
  EXPECT_TRUE(pair.failures.empty());
}

// The slot is overwritten while only the receiver runs. One that had a key would read those bytes.
TEST_P(Conformance, AKeylessReceiverGetsOnlyWhatItsSenderSends) {
  if (!GetParam().keyless) GTEST_SKIP() << "its receiver reads the sender's slots";
  Pair pair(*a_, *b_, terms());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 2 * kWindowSlots, 1000));  // Too little for a bypass.
  const auto run_alone = [](Transport& side) {
    for (const auto end = Clock::now() + 50ms * slowdown(); Clock::now() < end;) progress(side);
  };
  std::optional<transport::Slot> slot;
  ASSERT_TRUE(run_until([&] { return (slot = pair.sender->take()).has_value(); }));
  const std::span<std::byte> chunk = slot->bytes.first(1000);
  pair.submit(std::move(*slot), chunk.size());
  run_alone(*a_);
  std::ranges::fill(chunk, std::byte{0xEE});
  run_alone(*b_);
  write_chunk(2 * kWindowSlots, chunk);
  EXPECT_TRUE(run_until([&] { return pair.received.size() == pair.lengths.size(); }));
  EXPECT_TRUE(pair.failures.empty());
}

TEST_P(Conformance, ReportsTheRouteReallyTaken) {
  Pair pair(*a_, *b_, terms());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 1));
  const std::string& route = pair.receiver->route();
  EXPECT_THAT(route, testing::MatchesRegex(GetParam().reported));
  EXPECT_EQ(pair.sender->route(), route);
}

TEST_P(Conformance, AFewSmallSendsThenSilenceAllComplete) {
  for (const std::size_t chunks : {1, 15, 16, 17, 33}) {
    Pair pair(*a_, *b_, terms());
    pair.connect();
    EXPECT_TRUE(deliver(pair, chunks, 16)) << chunks;
  }
}

TEST_P(Conformance, TheReceiverMayConnectFirst) {
  Pair pair(*a_, *b_, terms());
  must(pair.connect_receiver(pair.sender->address()));
  EXPECT_FALSE(run_until([&] { return pair.try_send(16); }, 50ms));
  must(pair.connect_sender(pair.receiver->address()));
  EXPECT_TRUE(deliver(pair, 3));
}

TEST_P(Conformance, ASlotThatIsDroppedSendsNothingAndCostsNothing) {
  Pair pair(*a_, *b_, terms());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 1));
  for (int i = 0; i < 100; ++i) ASSERT_TRUE(run_until([&] { return !!pair.sender->take(); }));
  EXPECT_TRUE(deliver(pair, 20));
}

TEST_P(Conformance, SlotsMayBeFilledLaterAndSubmittedInAnyOrder) {
  Pair pair(*a_, *b_, terms());
  pair.connect();
  for (int round = 0; round < 10; ++round) {
    std::vector<transport::Slot> slots;
    ASSERT_TRUE(run_until([&] {
      if (auto slot = pair.sender->take()) slots.push_back(std::move(*slot));
      return slots.size() == 3;
    }));
    for (const int which : {2, 0, 1}) pair.submit(std::move(slots[which]), 1000);
  }
  EXPECT_TRUE(run_until([&] { return pair.received.size() == 30; }));
}

TEST_P(Conformance, TheTermsSetTheSlotsSizeAndBoundTheWindow) {
  const transport::Options roomy{.staging_bytes = 512 << 20};
  a_ = make_transport(roomy);
  b_ = make_transport(roomy);
  transport::LinkTerms wide = terms();
  wide.slot_bytes = 4 * kSlotBytes;
  wide.window = 20;
  wide.labelled = true;
  Pair pair(*a_, *b_, wide);
  pair.connect();
  ASSERT_TRUE(deliver(pair, 25, wide.slot_bytes));
  EXPECT_EQ(pair.lengths.back(), wide.slot_bytes);
  ASSERT_TRUE(deliver(pair, 25, 1));

  std::vector<transport::Slot> slots;
  const auto takes = [&](std::size_t count) {
    if (auto slot = pair.sender->take()) slots.push_back(std::move(*slot));
    return slots.size() == count;
  };
  EXPECT_TRUE(run_until([&] { return takes(GetParam().ring ? 3 : kWindowSlots); }));
  EXPECT_FALSE(run_until([&] { return takes(GetParam().ring ? 4 : wide.window + 1); }, 20ms));
}

// The receiver runs only now and then, which to the sender looks like distance.
TEST_P(Conformance, TheWindowGrowsOverALongRoundTrip) {
  if (GetParam().ring || GetParam().plain) GTEST_SKIP() << "its window is fixed";
  const transport::Options roomy{.staging_bytes = 256 << 20};
  a_ = make_transport(roomy);
  b_ = make_transport(roomy);
  transport::LinkTerms wide = terms();
  wide.window = 40;  // More than one credit has bits.
  std::size_t most = 0;
  // On a busy machine, only a longer pause outweighs the time that receiving takes.
  for (auto pause = 80ms * slowdown(); pause < 3s && most <= 32; pause *= 3) {
    Pair pair(*a_, *b_, wide);
    pair.connect();
    ASSERT_TRUE(run_until([&] { return pair.readies != 0; }));
    for (int round = 0; round < 10 && most < wide.window; ++round) {
      for (const auto end = Clock::now() + pause / 4; Clock::now() < end; progress(*a_))
        pair.try_send(100);
      std::this_thread::sleep_for(pause);  // Also for the chunk that left last.
      most = std::max(most, pair.lengths.size() - pair.received.size());
      ASSERT_TRUE(run_until([&] { return pair.received.size() == pair.lengths.size(); }));
      // The last credits must not wait for the next pause.
      ASSERT_TRUE(run_until([turns = 0]() mutable { return ++turns > 200; }));
    }
  }
  EXPECT_GT(most, 32U);
  EXPECT_LE(most, wide.window);
}

TEST_P(Conformance, TheReceiverHearsWhenItsSenderIsReady) {
  Pair pair(*a_, *b_, terms());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 2));
  EXPECT_TRUE(run_until([&] { return pair.readies == (GetParam().plain ? 0 : 1); }));
}

TEST_P(Conformance, AStalledReceiverStopsItsSenderAndNoOther) {
  const auto c = make_transport();
  Pair stalled(*a_, *c, terms());
  stalled.connect();
  ASSERT_TRUE(run_until([&] {
    progress(*c);
    return stalled.try_send(16);
  }));
  fill_window(stalled);
  EXPECT_LE(stalled.lengths.size(), kWindowSlots);

  Pair healthy(*a_, *b_, terms());
  healthy.connect();
  EXPECT_TRUE(deliver(healthy, 30));

  EXPECT_TRUE(run_until([&] {
    progress(*c);
    return stalled.received.size() == stalled.lengths.size();
  }));
}

TEST_P(Conformance, StalledReceiversThatHoldEverySlotStopNoOther) {
  const auto c = make_transport();
  std::vector<std::unique_ptr<Pair>> stalled;
  for (int i = 0; i < 8; ++i) {  // There are 4 slots, and 2 whole rings.
    Pair& pair = *stalled.emplace_back(std::make_unique<Pair>(*a_, *c, terms()));
    pair.connect();
    ASSERT_TRUE(run_until([&] {
      progress(*c);
      if (pair.lengths.empty()) pair.try_send(16);
      return !pair.received.empty();
    }));
  }
  for (const auto& pair : stalled) fill_window(*pair);

  Pair healthy(*a_, *b_, terms());
  healthy.connect();
  EXPECT_TRUE(deliver(healthy, 30));
}

TEST_P(Conformance, ConnectingToAnEndThatHasGoneHarmsNothing) {
  for (int round = 0; round < 8; ++round) {
    Pair pair(*a_, *b_, terms());
    const bool sender_goes = round % 2 == 0;
    const std::string address = sender_goes ? pair.sender->address() : pair.receiver->address();
    if (sender_goes) {
      pair.sender.reset();
    } else {
      pair.receiver.reset();
    }
    // Half of the time, its transport has not yet cleared up after it.
    if (round % 4 >= 2) std::ignore = run_until([] { return false; }, 5ms);
    std::ignore = sender_goes ? pair.connect_receiver(address) : pair.connect_sender(address);
    EXPECT_FALSE(run_until([&] { return !pair.received.empty(); }, 5ms));

    Pair next(*a_, *b_, terms());
    next.connect();
    ASSERT_TRUE(deliver(next, 2));
  }
}

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_P(Conformance, LinksThatEndWhileConnectingLeaveNoDescriptor) {
  Pair first(*a_, *b_, terms());  // The library has now opened all that it keeps.
  first.connect();
  ASSERT_TRUE(deliver(first, 2));
  const auto before = open_descriptors();
  for (int round = 0; round < 8; ++round) {
    Pair pair(*a_, *b_, terms());
    pair.connect();
    for (int step = 0; step < round / 2; ++step) {
      progress(*a_);
      progress(*b_);
    }
    round % 2 == 0 ? pair.sender.reset() : pair.receiver.reset();
  }
  EXPECT_TRUE(run_until([&] { return open_descriptors() <= before; }, 10s))
      << open_descriptors() - before << " are left";
}

TEST_P(Conformance, MoreLinksThanSlotsShareTheStaging) {
  std::vector<std::unique_ptr<Pair>> pairs;
  for (int i = 0; i < 12; ++i) {
    pairs.push_back(i % 4 == 0 ? std::make_unique<Pair>(*b_, *a_, terms())
                               : std::make_unique<Pair>(*a_, *b_, terms()));
    pairs.back()->connect();
  }
  EXPECT_TRUE(run_until([&] {
    for (const auto& pair : pairs) {
      if (pair->lengths.size() < 10) pair->try_send(kSlotBytes);
    }
    return std::ranges::all_of(pairs, [](const auto& pair) { return pair->received.size() == 10; });
  }));
  for (const auto& pair : pairs)
    EXPECT_THAT(pair->receiver->route(), testing::MatchesRegex(GetParam().reported));
  EXPECT_LE(a_->staging_bytes(), transport::kMinStagingBytes);
  EXPECT_LE(b_->staging_bytes(), transport::kMinStagingBytes);
}

TEST_P(Conformance, LinksDestroyedInMidStreamGiveEverythingBack) {
  std::ptrdiff_t descriptors = 0;
  // More rounds than there are slots or rings.
  for (int round = 0; round < 10; ++round) {
    Pair pair(*a_, *b_, terms());
    pair.connect();
    ASSERT_TRUE(deliver(pair, 2)) << round;
    EXPECT_EQ(pair.receiver->route().ends_with("shared memory"), GetParam().ring);
    if (round == 0) descriptors = open_descriptors();
    fill_window(pair);
    if (round % 2 == 0) {
      const std::size_t received = pair.received.size();
      pair.receiver.reset();
      EXPECT_FALSE(run_until([&] { return pair.received.size() != received; }, 20ms));
    } else {
      pair.sender.reset();
      // What still arrives is checked like any chunk.
      std::ignore = run_until([] { return false; }, 20ms);
    }
  }
  // A link takes some, unless its provider has none.
  EXPECT_TRUE(
      run_until([&] { return open_descriptors() < descriptors + (GetParam().sleeps ? 0 : 1); }));
}

TEST_P(Conformance, AMalformedAddressIsRefused) {
  const Pair pair(*a_, *b_, terms());
  const std::string address = pair.sender->address();
  EXPECT_TRUE(fails(pair.receiver->connect(""), ErrorKind::corrupt));
  EXPECT_TRUE(
      fails(pair.receiver->connect(address.substr(0, 8) + std::string(address.size(), '\xFF')),
            ErrorKind::corrupt));
  EXPECT_TRUE(
      fails(pair.receiver->connect(address.substr(0, address.size() / 2)), ErrorKind::corrupt));
}

TEST_P(Conformance, SleepsWhenIdleAndWakesForAChunkOrACall) {
  if (!GetParam().sleeps) GTEST_SKIP() << "this provider has no descriptor, so it is polled";
  Pair pair(*a_, *b_, terms());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 1));
  ASSERT_TRUE(pair.try_send(16));
  ASSERT_TRUE(run_until([&] { return pair.received.size() == 2; }));

  std::atomic<int> returns = 0;
  std::atomic<bool> stop = false;
  std::jthread receiver([&] {
    for (; !stop; ++returns) b_->setup_loop().progress(true);
  });
  const auto falls_asleep = [&] {
    for (int tries = 0; tries < 100; ++tries) {
      const int before = returns;
      progress(*a_);
      std::this_thread::sleep_for(100ms);
      if (returns == before) return true;
    }
    return false;
  };
  EXPECT_TRUE(falls_asleep());
  EXPECT_TRUE(pair.try_send(16));
  EXPECT_TRUE(falls_asleep());
  const int before = returns;
  b_->setup_loop().post([&] { stop = true; });
  receiver.join();
  EXPECT_LE(returns, before + 2);
  EXPECT_EQ(pair.received.size(), 3U);
}

// Keeps a run that is meant for other releases from passing on the system's.
TEST(Libraries, AreTheVersionsThatTheRunIsMeantFor) {
  SystemReport report;
  transport::describe(report);
  for (const auto& [name, version, file] : report.libraries) {
    const char* expected =
        std::getenv(name == "ucx" ? "KVLANE_EXPECT_UCX" : "KVLANE_EXPECT_LIBFABRIC");
    EXPECT_THAT(version, testing::StartsWith(expected == nullptr ? "" : expected));
    EXPECT_THAT(version, testing::MatchesRegex("[0-9.]+"));
  }
}

}  // namespace
}  // namespace kvlane::test
