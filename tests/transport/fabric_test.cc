// What only a provider for RDMA cards would show.
#include <deque>
#include <thread>

#include "agent/agent_core.h"
#include "protocol/requests.h"
#include "tests/transport/conformance.h"
#include "tests/transport/strict_provider.h"
#include "transport/fabric/provider.h"

namespace kvlane::test {
namespace {

// An agent with two blocks of `block_bytes`.
struct Side {
  Side(std::int64_t block_bytes, const AgentOptions& options) : bytes(2 * block_bytes) {
    const TensorView array{bytes.data(), DType::uint8, {}, {2, 1, 1, block_bytes}};
    core = must(AgentCore::create(
        std::make_shared<const LocalCache>(must(LocalCache::create({{{array}}}, {}))), options,
        make_strict_transport));
  }
  Side(const Side&) = delete;
  Side& operator=(const Side&) = delete;
  ~Side() { core->close(); }

  std::vector<std::byte> bytes;
  std::shared_ptr<AgentCore> core;
};

// Returns the route.
Result<std::string> hand_off(Side& prefill, Side& decode) {
  const std::vector<std::int64_t> blocks{1, 0};
  write_chunk(1, prefill.bytes);
  std::ranges::fill(decode.bytes, std::byte{});
  const Offer offer = must(must(prefill.core->offer(must(protocol::make_offer(
                                    prefill.core->cache(), "r", blocks, 2, {}, {1, 2}))))
                               .as<Offer>());
  const Pull pull =
      must(must(decode.core->pull(must(protocol::make_pull(
                    decode.core->cache(), std::array{offer.ticket()}, blocks, 2, {}))))
               .as<Pull>());
  const Result<> pulled = pull.wait();
  if (!pulled) offer.cancel();
  EXPECT_EQ(offer.wait().has_value(), pulled.has_value());
  if (!pulled) return pulled.error();
  EXPECT_TRUE(prefill.bytes == decode.bytes);
  return pull.transport();
}

int list_four_cards(std::uint32_t /*version*/, const char* /*node*/, const char* /*service*/,
                    std::uint64_t /*flags*/, const fi_info* /*hints*/, fi_info** found) {
  for (const char* domain : {"rdmap0-rdm", "rdmap1-rdm", "rdmap2-rdm", "rdmap3-rdm"}) {
    fi_info* info = *found = transport::fabric::Api::load().value()->dupinfo(nullptr);
    info->ep_attr->max_msg_size = transport::kMaxSlotBytes;
    info->fabric_attr->name = strdup("efa");
    info->fabric_attr->prov_name = strdup("efa");
    info->domain_attr->name = strdup(domain);
    found = &info->next;
  }
  return 0;
}

TEST(Providers, AGpuTakesItsNearestCardUnlessADeviceIsNamed) {
  transport::fabric::Api api = *transport::fabric::Api::load().value();
  api.getinfo = list_four_cards;
  const auto route = [&](std::vector<std::string> devices, const std::string& nearest) {
    return must(transport::fabric::choose_provider(
                    api,
                    {.loopback_only = false, .devices = std::move(devices), .cards = {{nearest}}}))
        .route();
  };
  EXPECT_EQ(route({}, "rdmap2"), "efa/rdmap2-rdm");
  EXPECT_EQ(route({"rdmap1"}, "rdmap2"), "efa/rdmap1-rdm");
  EXPECT_EQ(route({}, "absent"), "efa/rdmap0-rdm");
}

TEST(Providers, EfaIsAskedForItsOwnReadsAndForNoSharedMemory) {
  static std::uint32_t asked = 0;
  transport::fabric::Api api = *transport::fabric::Api::load().value();
  api.version = []() -> std::uint32_t { return FI_VERSION(2, 1); };
  api.getinfo = [](auto version, auto node, auto service, auto flags, auto hints, auto found) {
    return list_four_cards(asked = version, node, service, flags, hints, found);
  };
  const auto chosen = must(transport::fabric::choose_provider(api, {.devices = {"rdmap1:1"}}));
  EXPECT_EQ(chosen.route(), "efa/rdmap1-rdm");
  EXPECT_GE(asked, FI_VERSION(1, 18));
  EXPECT_EQ(chosen.info->caps & (FI_REMOTE_COMM | FI_LOCAL_COMM), FI_REMOTE_COMM);
}

// An agent takes 8 links of each card. Its first 2 peers get both cards, and 12 more get one.
TEST(Providers, OnEfaLaterPeersGetOneCardEachUntilAllAreFull) {
  const AgentOptions options{
      .shared_memory = false, .devices = {"strict", "second"}, .provider = "efa", .lanes = 2};
  for (const bool prefill_is_crowded : {true, false}) {
    Side crowded(1024, options);
    std::deque<Side> peers;
    const auto with = [&](Side& peer) {
      return prefill_is_crowded ? hand_off(crowded, peer) : hand_off(peer, crowded);
    };
    for (int i = 0; i < 14; ++i) must(with(peers.emplace_back(1024, options)));
    const Result<std::string> refused = with(peers.emplace_back(1024, options));
    EXPECT_TRUE(fails(refused, ErrorKind::exhausted,
                      "has 8 links, the most that an agent takes of a card's 9 queue pairs"));
    must(with(peers.front()));

    peers.pop_front();
    for (int tries = 0; !with(peers.back()); ++tries) {
      ASSERT_LT(tries, 500) << "a peer that has left makes no room";
      std::this_thread::sleep_for(10ms);
    }
  }
}

class Strict : public testing::TestWithParam<std::string> {
 protected:
  static AgentOptions options(bool allow_direct) {
    return {.shared_memory = false, .provider = GetParam(), .allow_direct = allow_direct};
  }
  void TearDown() override { EXPECT_EQ(StrictProvider::open_objects, 0); }
};

TEST_P(Strict, DirectIsChosenOnlyForLongRunsThatBothSidesAllow) {
  for (const auto& [block_bytes, prefill_allows, decode_allows, direct] :
       {std::tuple{protocol::kLongRunBytes, true, true, true},
        {protocol::kLongRunBytes / 2, true, true, false},
        {protocol::kLongRunBytes, false, true, false},
        {protocol::kLongRunBytes, true, false, false}}) {
    Side prefill(block_bytes, options(prefill_allows));
    Side decode(block_bytes, options(decode_allows));
    EXPECT_EQ(must(hand_off(prefill, decode)),
              fmt::format("libfabric {}/strict{}", GetParam(), direct ? " direct" : ""));
  }
}

TEST_P(Strict, AnErrorCompletionCostsNoPull) {
  for (const bool direct : {true, false}) {
    Side prefill(1 << 20, options(direct));
    Side decode(1 << 20, options(direct));
    StrictProvider::reads_to_fail = 1;
    must(hand_off(prefill, decode));
    EXPECT_EQ(StrictProvider::reads_to_fail, 0);
  }
}

TEST_P(Strict, ARequestIsStripedOverTheCardsThatBothSidesHave) {
  for (const bool direct : {false, true}) {
    for (const auto& [lanes, devices] : {std::pair{2, 2}, {1, 2}, {5, 2}, {2, 1}}) {
      AgentOptions two = options(direct);
      two.devices = {"strict", "second"};
      Side prefill(16 << 20, two);
      two.lanes = lanes;
      two.devices.resize(devices);
      Side decode(16 << 20, two);
      const std::string expected =
          fmt::format("libfabric {0}/strict{1}{2}", GetParam(),
                      devices == 2 ? "+" + GetParam() + "/second" : "", direct ? " direct" : "");
      // The first link may be done before the second is up.
      int tries = 0;
      while (must(hand_off(prefill, decode)) != expected) ASSERT_LT(++tries, 20) << expected;
    }
  }
}

TEST(Libraries, APeerOfTheFirstReleaseIsRefusedByNameOnLibfabricsVerbs) {
  if (rdma_cards().empty()) GTEST_SKIP() << "it needs an RDMA card; run ./dev test rdma";
  const auto made = must(
      transport::create("libfabric", {.loopback_only = false, .devices = {rdma_cards().front()}}));
  EXPECT_TRUE(fails(made->open_sender({.library = "libfabric", .plain = true}),
                    ErrorKind::unsupported, "a peer of kvlane's first release needs"));
}

INSTANTIATE_TEST_SUITE_P(Providers, Strict, testing::Values("verbs", "cxi"),
                         [](const auto& provider) { return provider.param; });

}  // namespace
}  // namespace kvlane::test
