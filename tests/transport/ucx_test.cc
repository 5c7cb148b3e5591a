#include <cstdlib>

#include <gmock/gmock.h>

#include "tests/support/log_of.h"
#include "tests/support/results.h"
#include "transport/ucx/traits.h"

namespace kvlane::test {
namespace {

TEST(Ucx, AGpuKeepsItsNearestCardsAndTcp) {
  using transport::ucx::near_devices;
  const std::vector<std::string> found{"rc_mlx5/mlx5_0:1", "dc_mlx5/mlx5_1:1", "rc_mlx5/mlx5_1:1",
                                       "tcp/lo",           "sysv/memory",      "cuda_copy/cuda"};
  transport::Options options{.cards = {{"mlx5_1"}, {"mlx5_0"}}};
  unsetenv("UCX_NET_DEVICES");
  EXPECT_THAT(near_devices(found, options), testing::ElementsAre("mlx5_1:1", "lo"));
  const transport::Cards both{{"mlx5_0", "mlx5_1"}};
  EXPECT_THAT(near_devices(found, {.cards = both.narrowed_to("mlx5_0")}),
              testing::ElementsAre("mlx5_0:1", "lo"));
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

TEST(Ucx, WithoutTheHostsCardItSaysThatLinksWillTakeTcp) {
  const auto log_with = [](const transport::Cards& cards) {
    return log_of([&] { must(transport::create("ucx", {.cards = cards, .home = {"lo"}})); });
  };
  EXPECT_THAT(log_with({{"unknown_0"}}), testing::HasSubstr("links will take TCP"));
  EXPECT_EQ(log_with({}), "");
}

TEST(Ucx, OfTcpsDevicesOnlyTheAgentsHomeIsKept) {
  using transport::ucx::near_devices;
  const std::vector<std::string> found{"tcp/docker0", "tcp/eth0", "rc_verbs/rxe0:1", "tcp/lo"};
  unsetenv("UCX_NET_DEVICES");
  EXPECT_THAT(near_devices(found, {.home = {"eth0"}}), testing::ElementsAre("eth0", "rxe0:1"));
  EXPECT_THAT(near_devices(found, {.home = {"eth0"}, .rdma = false}), testing::ElementsAre("eth0"));
  EXPECT_TRUE(near_devices(found, {.home = {"br0"}}).empty());
  setenv("UCX_NET_DEVICES", "lo", /*replace=*/1);
}

TEST(Ucx, OnlyACardIsHardwareAndCudasOwnTransportsAreNoRoute) {
  const auto traits = [](const std::string& reader) {
    return transport::ucx::traits_of(std::array<std::string, 2>{"tcp/lo", reader});
  };
  const auto local = traits("cuda_ipc/cuda");
  EXPECT_EQ(std::tie(local.route, local.hardware, local.pushes), std::tuple("tcp/lo", false, true));
  EXPECT_TRUE(local.emulates_reads && traits("sysv/memory").emulates_reads);
  EXPECT_FALSE(traits("cma/memory").emulates_reads || traits("srd/efa_0:1").emulates_reads);
  const auto card = traits("rc_mlx5/mlx5_0:1");
  EXPECT_EQ(std::tie(card.route, card.hardware, card.pushes),
            std::tuple("rc_mlx5/mlx5_0:1", true, false));
}

TEST(Ucx, AnUnknownRouteGetsEveryPrecaution) {
  for (const std::vector<std::string>& lanes : {std::vector<std::string>{}, {"novel/x"}}) {
    const auto traits = transport::ucx::traits_of(lanes);
    EXPECT_TRUE(traits.cma && traits.pushes && traits.emulates_reads && !traits.hardware);
  }
}

// This is how a card's reach of a GPU's memory is found out.
TEST(Ucx, AKeyTellsWhichDevicesHaveTheMemory) {
  const auto context = must(transport::ucx::Context::create({}));
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
  params.length = 4096;
  params.flags = UCP_MEM_MAP_ALLOCATE;
  ucp_mem_h allocated = nullptr;
  ASSERT_EQ(ucp_mem_map(context->get(), &params, &allocated), UCS_OK);
  EXPECT_THAT(must(context->devices_reaching(allocated)), testing::Contains("sysv/memory"));
  ucp_mem_unmap(context->get(), allocated);

  std::array<std::byte, 64> own{};
  transport::LinkMemory memory(own);
  EXPECT_THAT(must(context->devices_reaching(must(context->handle_of(memory)))),
              testing::Not(testing::Contains("sysv/memory")));
}

}  // namespace
}  // namespace kvlane::test
