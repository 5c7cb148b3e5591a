// What transport.h promises, for every transport in the build and every way it can carry a chunk.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "tests/support/results.h"
#include "transport/transport.h"

namespace kvlane::test {
namespace {

using namespace std::chrono_literals;
using transport::kSlotBytes;
using transport::kWindowSlots;
using transport::Transport;
using Clock = std::chrono::steady_clock;

enum class Path : std::uint8_t {
  shared_memory,
  network,
  // Peers that could share memory but don't know it. With UCX the receiver then fetches each chunk,
  // as it does over RDMA.
  unmapped,
};

// Chunk number n holds n, and then bytes that follow from it.
void write_chunk(std::uint32_t number, std::span<std::byte> chunk) {
  for (std::size_t i = 0; i < chunk.size(); ++i) {
    chunk[i] = static_cast<std::byte>(i < 4 ? number >> (8 * i) : number * 131UL + i + (i >> 8));
  }
}

// Both ends of a link, and what has passed through it.
struct Pair {
  Pair(Transport& from, Transport& to, Path path) {
    const auto on_failure = [this](const Error& error) { failures.push_back(error); };
    sender = must(from.open_sender(path == Path::unmapped ? "elsewhere" : to.locality(),
                                   {.on_failure = on_failure}));
    receiver = must(to.open_receiver(
        {.on_chunk = [this](auto chunk) { check(chunk); }, .on_failure = on_failure}));
  }

  void connect() const {
    must(sender->connect(receiver->address()));
    must(receiver->connect(sender->address()));
  }

  bool try_send(std::size_t bytes) {
    return sender->try_send([&](const transport::Slot& slot) {
      EXPECT_EQ(slot.bytes.size(), kSlotBytes);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(slot.bytes.data()) % 64, 0U);
      write_chunk(static_cast<std::uint32_t>(lengths.size()), slot.bytes.first(bytes));
      const std::scoped_lock lock(mutex);
      lengths.push_back(bytes);
      return bytes;
    });
  }

  void check(std::span<const std::byte> chunk) {
    std::uint32_t number = 0;
    std::memcpy(&number, chunk.data(), sizeof number);
    const std::scoped_lock lock(mutex);
    std::vector<std::byte> expected(lengths.at(number));
    write_chunk(number, expected);
    EXPECT_TRUE(std::ranges::equal(chunk, expected)) << "chunk " << number;
    EXPECT_TRUE(received.insert(number).second) << "chunk " << number << " came twice";
  }

  std::unique_ptr<transport::Sender> sender;
  std::unique_ptr<transport::Link> receiver;
  std::mutex mutex;  // For the test whose ends are on two threads.
  std::vector<std::size_t> lengths;
  std::set<std::uint32_t> received;
  std::vector<Error> failures;
};

class Conformance : public testing::TestWithParam<std::tuple<std::string_view, Path>> {
 protected:
  static Path path() { return std::get<1>(GetParam()); }

  static std::unique_ptr<Transport> make_transport() {
    return must(transport::create(
        std::get<0>(GetParam()),
        {.shared_memory = path() != Path::network, .staging_bytes = transport::kMinStagingBytes}));
  }

  // Runs both transports until `done`.
  [[nodiscard]] bool run_until(const std::function<bool()>& done,
                               Clock::duration limit = 30s) const {
    const auto deadline = Clock::now() + limit;
    while (!done()) {
      if (Clock::now() > deadline) return false;
      a_->progress(false);
      b_->progress(false);
    }
    return true;
  }

  [[nodiscard]] bool deliver(Pair& pair, std::size_t chunks, std::size_t bytes = kSlotBytes) const {
    const std::size_t total = pair.lengths.size() + chunks;
    return run_until([&] {
      if (pair.lengths.size() < total) pair.try_send(bytes);
      return pair.received.size() == total;
    });
  }

  // Sends until nothing more fits, while the receiver's transport stands still.
  void fill_window(Pair& pair) const {
    for (const auto end = Clock::now() + 100ms; Clock::now() < end;) {
      pair.try_send(kSlotBytes);
      a_->progress(false);
    }
  }

  std::unique_ptr<Transport> a_ = make_transport();
  std::unique_ptr<Transport> b_ = make_transport();
};

TEST_P(Conformance, ChunksOfAnyLengthArriveIntactAndOnce) {
  Pair pair(*a_, *b_, path());
  pair.connect();
  for (const std::size_t bytes :
       {4UL, 65UL, 1000UL, 8193UL, 70'000UL, kSlotBytes - 1, kSlotBytes}) {
    ASSERT_TRUE(deliver(pair, 2 * kWindowSlots + 1, bytes)) << bytes;
  }
  EXPECT_TRUE(pair.failures.empty());
}

TEST_P(Conformance, ReportsTheRouteReallyTaken) {
  Pair pair(*a_, *b_, path());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 1));
  const std::string& route = pair.receiver->route();
  EXPECT_EQ(route.ends_with("shared memory"), path() == Path::shared_memory) << route;
  if (path() == Path::network) {
    EXPECT_TRUE(route.ends_with("tcp/lo")) << route;
  }
  EXPECT_EQ(pair.sender->route(), route);
}

TEST_P(Conformance, AFewSmallSendsThenSilenceAllComplete) {
  for (const std::size_t chunks : {1, 15, 16, 17, 33}) {
    Pair pair(*a_, *b_, path());
    pair.connect();
    EXPECT_TRUE(deliver(pair, chunks, 16)) << chunks;
  }
}

TEST_P(Conformance, TheReceiverMayConnectFirst) {
  Pair pair(*a_, *b_, path());
  must(pair.receiver->connect(pair.sender->address()));
  EXPECT_FALSE(run_until([&] { return pair.try_send(16); }, 50ms));
  must(pair.sender->connect(pair.receiver->address()));
  EXPECT_TRUE(deliver(pair, 3));
}

TEST_P(Conformance, AnEmptyFillSendsNothingAndCostsNoSlot) {
  Pair pair(*a_, *b_, path());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 1));
  for (int i = 0; i < 100; ++i) {
    ASSERT_FALSE(pair.sender->try_send([](const auto& /*slot*/) { return 0; }));
  }
  EXPECT_TRUE(deliver(pair, 20));
}

TEST_P(Conformance, AStalledReceiverStopsItsSenderAndNoOther) {
  const auto c = make_transport();
  Pair stalled(*a_, *c, path());
  stalled.connect();
  ASSERT_TRUE(run_until([&] {
    c->progress(false);
    return stalled.try_send(16);
  }));
  fill_window(stalled);
  EXPECT_LE(stalled.lengths.size(), kWindowSlots);

  Pair healthy(*a_, *b_, path());
  healthy.connect();
  EXPECT_TRUE(deliver(healthy, 30));

  EXPECT_TRUE(run_until([&] {
    c->progress(false);
    return stalled.received.size() == stalled.lengths.size();
  }));
}

TEST_P(Conformance, StalledReceiversThatHoldEverySlotStopNoOther) {
  const auto c = make_transport();
  std::vector<std::unique_ptr<Pair>> stalled;
  for (int i = 0; i < 8; ++i) {  // There are 4 slots, and 2 rings.
    Pair& pair = *stalled.emplace_back(std::make_unique<Pair>(*a_, *c, path()));
    pair.connect();
    ASSERT_TRUE(run_until([&] {
      c->progress(false);
      if (pair.lengths.empty()) pair.try_send(16);
      return !pair.received.empty();
    }));
  }
  for (const auto& pair : stalled) fill_window(*pair);

  Pair healthy(*a_, *b_, path());
  healthy.connect();
  EXPECT_TRUE(deliver(healthy, 30));
}

TEST_P(Conformance, ConnectingToAnEndThatHasGoneHarmsNothing) {
  for (int round = 0; round < 8; ++round) {
    Pair pair(*a_, *b_, path());
    const bool sender_goes = round % 2 == 0;
    const std::string address = sender_goes ? pair.sender->address() : pair.receiver->address();
    sender_goes ? pair.sender.reset() : pair.receiver.reset();
    // Half of the time, its transport has not yet cleared up after it.
    if (round % 4 >= 2) std::ignore = run_until([] { return false; }, 5ms);
    std::ignore = sender_goes ? pair.receiver->connect(address) : pair.sender->connect(address);
    EXPECT_FALSE(run_until([&] { return !pair.received.empty(); }, 5ms));

    Pair next(*a_, *b_, path());
    next.connect();
    ASSERT_TRUE(deliver(next, 2));
  }
}

TEST_P(Conformance, MoreLinksThanSlotsShareTheStaging) {
  std::vector<std::unique_ptr<Pair>> pairs;
  for (int i = 0; i < 12; ++i) {
    pairs.push_back(i % 4 == 0 ? std::make_unique<Pair>(*b_, *a_, path())
                               : std::make_unique<Pair>(*a_, *b_, path()));
    pairs.back()->connect();
  }
  EXPECT_TRUE(run_until([&] {
    for (const auto& pair : pairs) {
      if (pair->lengths.size() < 10) pair->try_send(kSlotBytes);
    }
    return std::ranges::all_of(pairs, [](const auto& pair) { return pair->received.size() == 10; });
  }));
  EXPECT_LE(a_->staging_bytes(), transport::kMinStagingBytes);
  EXPECT_LE(b_->staging_bytes(), transport::kMinStagingBytes);
}

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_P(Conformance, LinksDestroyedInMidStreamGiveEverythingBack) {
  std::ptrdiff_t descriptors = 0;
  // More rounds than there are slots or rings.
  for (int round = 0; round < 10; ++round) {
    Pair pair(*a_, *b_, path());
    pair.connect();
    ASSERT_TRUE(deliver(pair, 2)) << round;
    EXPECT_EQ(pair.receiver->route().ends_with("shared memory"), path() == Path::shared_memory);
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
  EXPECT_TRUE(run_until([&] { return open_descriptors() < descriptors; }));
}

TEST_P(Conformance, AMalformedAddressIsRefused) {
  const Pair pair(*a_, *b_, path());
  const std::string address = pair.sender->address();
  EXPECT_TRUE(fails(pair.receiver->connect(""), ErrorKind::corrupt));
  EXPECT_TRUE(
      fails(pair.receiver->connect(address.substr(0, 8) + std::string(address.size(), '\xFF')),
            ErrorKind::corrupt));
  EXPECT_TRUE(
      fails(pair.receiver->connect(address.substr(0, address.size() / 2)), ErrorKind::corrupt));
}

TEST_P(Conformance, SleepsWhenIdleAndWakesForAChunkOrACall) {
  Pair pair(*a_, *b_, path());
  pair.connect();
  ASSERT_TRUE(deliver(pair, 1));
  ASSERT_TRUE(pair.try_send(16));
  ASSERT_TRUE(run_until([&] { return pair.received.size() == 2; }));

  std::atomic<int> returns = 0;
  std::atomic<bool> stop = false;
  std::jthread receiver([&] {
    for (; !stop; ++returns) b_->progress(true);
  });
  const auto falls_asleep = [&] {
    for (int tries = 0; tries < 100; ++tries) {
      const int before = returns;
      a_->progress(false);
      std::this_thread::sleep_for(100ms);
      if (returns == before) return true;
    }
    return false;
  };
  EXPECT_TRUE(falls_asleep());
  EXPECT_TRUE(pair.try_send(16));
  EXPECT_TRUE(falls_asleep());
  const int before = returns;
  stop = true;
  b_->wake();
  receiver.join();
  EXPECT_LE(returns, before + 1);
  EXPECT_EQ(pair.received.size(), 3U);
}

std::string name_of(const testing::TestParamInfo<Conformance::ParamType>& test) {
  constexpr std::array kPaths{"_shared_memory", "_network", "_unmapped"};
  const auto [transport, path] = test.param;
  return std::string(transport) + kPaths.at(static_cast<int>(path));
}

INSTANTIATE_TEST_SUITE_P(Transports, Conformance,
                         testing::Combine(testing::ValuesIn(transport::names()),
                                          testing::Values(Path::shared_memory, Path::network,
                                                          Path::unmapped)),
                         name_of);

// Keeps a run that is meant for another UCX from passing on the system's.
TEST(Ucx, IsTheVersionThatTheRunIsMeantFor) {
  SystemReport report;
  transport::describe(report);
  const char* expected = std::getenv("KVLANE_EXPECT_UCX");
  EXPECT_TRUE(report.libraries.front().version.starts_with(expected == nullptr ? "1." : expected))
      << report.libraries.front().version;
}

}  // namespace
}  // namespace kvlane::test
