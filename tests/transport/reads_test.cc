// What transport.h promises of reads.
#include <random>

#include "tests/transport/conformance.h"

namespace kvlane::test {
namespace {

using transport::Read;

constexpr std::size_t kPoolBytes = 16 * kSlotBytes;

// A link between two pools, each of two regions that are neighbours.
struct Pools {
  using Make = std::unique_ptr<Transport> (*)(transport::Options);

  Pools(Make make, transport::LinkTerms terms) {
    write_chunk(7, there);
    const auto options = [](std::span<std::byte> bytes, std::size_t split) {
      return transport::Options{.pool = {{bytes.first(split)}, {bytes.subspan(split)}},
                                .link_reads = true};
    };
    prefill = make(options(there, kSlotBytes + 4096));
    decode = make(options(here, 3 * kSlotBytes + 8192));
    terms.read = true;
    link = std::make_unique<Pair>(*prefill, *decode, terms);
    must(link->connect_sender(link->receiver->address()));
    must(link->receiver->connect(link->sender->address()));
    pool = must(link->receiver->open_pool());
    link->receiver->start(decode->setup_loop());
  }

  // Of the same place in both pools, in runs of up to `longest` bytes.
  bool try_read(std::size_t longest) {
    const std::size_t end = std::min(wanted, asked + pool.piece_bytes);
    if (asked == end || !link->receiver->can_read()) return false;
    Read read{.done = [this](const Result<>& outcome) { outcomes.push_back(outcome); }};
    while (asked < end) {
      const std::size_t bytes = std::min(end - asked, longest - random() % (longest / 8));
      read.runs.push_back({&here[asked], pool.regions[0].address + asked, bytes});
      asked += bytes;
    }
    ++reads;
    link->receiver->read(std::move(read));
    return true;
  }

  // Prefill's transport stands still unless `both`.
  bool run_until(bool both, const std::function<bool()>& done, Clock::duration limit = 30s) const {
    for (const auto deadline = Clock::now() + limit * slowdown(); !done(); progress(*decode)) {
      if (Clock::now() > deadline) return false;
      if (both) progress(*prefill);
    }
    return true;
  }

  std::vector<std::byte> there = std::vector<std::byte>(kPoolBytes);
  std::vector<std::byte> here = std::vector<std::byte>(kPoolBytes);
  std::vector<Result<>> outcomes;
  std::size_t wanted = kPoolBytes;
  std::size_t asked = 0;
  std::size_t reads = 0;
  std::mt19937 random{1};
  std::unique_ptr<Transport> prefill;
  std::unique_ptr<Transport> decode;
  std::unique_ptr<Pair> link;
  transport::PeerPool pool;
};

TEST_P(Conformance, ReadsOfAnyRunsArriveIntactAcrossRegions) {
  for (const std::size_t longest : {2000UL, 70'000UL, 2 * kSlotBytes}) {
    Pools pools(make_transport, terms());
    // libfabric 2's shm takes a millisecond for each short read.
    if (longest < 4096) pools.wanted = 4 * kSlotBytes;
    EXPECT_EQ(pools.pool.hardware, GetParam().strict || !GetParam().device.empty());
    ASSERT_TRUE(pools.run_until(true, [&] {
      pools.try_read(longest);
      EXPECT_LE(pools.reads - pools.outcomes.size(), kWindowSlots);
      return pools.asked == pools.wanted && pools.outcomes.size() == pools.reads;
    }));
    for (const Result<>& outcome : pools.outcomes) must(Result<>(outcome));
    std::ranges::fill(std::span(pools.there).subspan(pools.wanted), std::byte{});
    EXPECT_TRUE(pools.here == pools.there) << longest;
  }
}

TEST_P(Conformance, ReadsEndOnceWhenTheirLinkIsDestroyedAndNothingLandsAfterwards) {
  for (const bool prefill_runs : {true, false}) {
    Pools pools(make_transport, terms());
    ASSERT_TRUE(pools.try_read(kSlotBytes));
    ASSERT_TRUE(pools.run_until(true, [&] { return pools.outcomes.size() == 1; }));
    while (pools.try_read(20'000)) continue;
    pools.link->receiver.reset();
    ASSERT_TRUE(
        pools.run_until(prefill_runs, [&] { return pools.outcomes.size() == pools.reads; }));

    std::ranges::fill(pools.here, std::byte{});
    EXPECT_FALSE(
        pools.run_until(true, [&] { return pools.outcomes.size() != pools.reads; }, 150ms));
    EXPECT_EQ(std::ranges::count(pools.here, std::byte{}), std::ssize(pools.here));
  }
}

TEST_P(Conformance, APoolIsNotExposedUnlessThatWasAgreed) {
  std::vector<std::byte> bytes(4096);
  const auto prefill = make_transport({.pool = {{bytes}}, .link_reads = true});
  const Pair pair(*prefill, *b_, terms());
  pair.connect();
  EXPECT_TRUE(fails(pair.receiver->open_pool(), ErrorKind::denied, "doesn't expose"));
}

}  // namespace
}  // namespace kvlane::test
