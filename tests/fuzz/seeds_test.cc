// Keeps the targets working between fuzzing runs.
#include <random>

#include <gtest/gtest.h>

#include "tests/fuzz/targets.h"

namespace kvlane::fuzz {
namespace {

TEST(FuzzTargets, TakeTheirSeedsAndRefuseSomeChangesToThem) {
  std::mt19937_64 random(1);
  for (const Target& target : targets()) {
    for (const std::string& seed : target.seeds()) {
      EXPECT_TRUE(target.run(seed)) << target.name << ": " << seed;
      int refused = 0;
      for (int round = 0; round < 100; ++round) {
        std::string input = seed;
        input[random() % input.size()] = "0179-\"{/x"[random() % 9];
        refused += target.run(input) ? 0 : 1;
      }
      EXPECT_GT(refused, 0) << target.name << ": " << seed;
    }
  }
}

}  // namespace
}  // namespace kvlane::fuzz
