#include "transport/slot_pool.h"

#include <random>

#include <gmock/gmock.h>

#include "tests/support/results.h"

namespace kvlane::test {
namespace {

using transport::kSlotBytes;
using transport::SlotPool;

std::unique_ptr<SlotPool> pool_of(std::size_t units) {
  return must(SlotPool::allocate(nullptr, MemoryKind::pinned, units * kSlotBytes));
}

TEST(SlotPool, StalledLinksLeaveSomethingForEachThatComesAfter) {
  const auto pool = pool_of(48);
  std::array<std::size_t, 7> held{};
  std::vector<SlotPool::Lease> leases;
  std::vector<std::size_t> units;
  for (std::size_t& link : held) {
    while (auto lease = pool->take(kSlotBytes, pool->longest_slot_bytes(), link)) {
      units.push_back(lease->bytes().size() / kSlotBytes);
      leases.push_back(std::move(*lease));
    }
  }
  EXPECT_THAT(units, testing::ElementsAre(16, 16, 8, 4, 2, 1, 1));
  EXPECT_THAT(held, testing::ElementsAre(2, 1, 1, 1, 1, 1, 0));
}

TEST(SlotPool, LeasesNeverOverlapAndAllComesBackInOnePiece) {
  const auto pool = pool_of(40);
  std::mt19937 random(1);
  std::array<std::size_t, 4> held{};
  std::vector<SlotPool::Lease> leases;
  for (int step = 0; step < 5000; ++step) {
    const std::size_t most = 1 + random() % (8 * kSlotBytes);
    const std::size_t least = 1 + random() % most;
    if (auto lease = pool->take(least, most, held.at(random() % 4))) {
      ASSERT_GE(lease->bytes().size(), least);
      lease->shrink(random() % lease->bytes().size());
      for (const SlotPool::Lease& other : leases) {
        ASSERT_TRUE(lease->offset() >= other.offset() + other.bytes().size() ||
                    other.offset() >= lease->offset() + lease->bytes().size());
      }
      leases.push_back(std::move(*lease));
    } else {
      leases.erase(leases.begin() + static_cast<int>(random() % leases.size()));
    }
  }
  leases.clear();
  EXPECT_THAT(held, testing::Each(0));
  EXPECT_TRUE(pool->take(40 * kSlotBytes, 40 * kSlotBytes, held[0]));
}

}  // namespace
}  // namespace kvlane::test
