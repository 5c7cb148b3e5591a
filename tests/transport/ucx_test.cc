#include <cstdlib>

#include <gmock/gmock.h>

#include "tests/support/results.h"
#include "transport/ucx/context.h"

namespace kvlane::test {
namespace {

TEST(Ucx, AGpuKeepsItsNearestCardsAndTcp) {
  using transport::ucx::near_devices;
  const std::vector<std::string> found{"rc_mlx5/mlx5_0:1", "dc_mlx5/mlx5_1:1", "rc_mlx5/mlx5_1:1",
                                       "tcp/lo",           "sysv/memory",      "cuda_copy/cuda"};
  transport::Options options{.cards = {{"mlx5_1"}, {"mlx5_0"}}};
  unsetenv("UCX_NET_DEVICES");
  EXPECT_THAT(near_devices(found, options), testing::ElementsAre("mlx5_1:1", "lo"));
  EXPECT_EQ(near_devices(found, {.cards = {{"mlx5_0", "mlx5_1"}}}).size(), 3);
  EXPECT_TRUE(near_devices(found, {.cards = {{"mlx5_2"}, {"mlx5_0", "mlx5_1"}}}).empty());
  EXPECT_TRUE(near_devices(found, {.devices = {"mlx5_0:1"}, .cards = options.cards}).empty());

  options.loopback_only = false;
  const auto context =
      must(transport::ucx::Context::create(options, std::array{std::string("lo")}));
  EXPECT_THAT(context->devices(), testing::Contains(testing::StartsWith("tcp/")).Times(1));
  EXPECT_THAT(context->devices(), testing::IsSupersetOf({"tcp/lo", "sysv/memory"}));

  setenv("UCX_NET_DEVICES", "lo", /*replace=*/1);
  EXPECT_TRUE(near_devices(found, options).empty());
}

}  // namespace
}  // namespace kvlane::test
