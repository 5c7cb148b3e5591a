// Agents whose transport damages chunks on their way.
#include <atomic>
#include <functional>
#include <utility>

#include "agent/engine.h"
#include "protocol/requests.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

namespace kvlane::test {
namespace {

using Bytes = std::vector<std::byte>;
// Turns a chunk into those that arrive in its place.
using Fault = std::function<std::vector<Bytes>(Bytes)>;

// Applies a fault to the third chunk that it receives.
class FaultyTransport final : public transport::Transport {
 public:
  FaultyTransport(std::unique_ptr<Transport> real, Fault fault)
      : real_(std::move(real)), fault_(std::move(fault)) {}

  Result<std::unique_ptr<transport::Link>> open_receiver(
      const transport::LinkEvents& events) override {
    transport::LinkEvents faulty = events;
    faulty.on_chunk = [this, deliver = events.on_chunk](std::span<const std::byte> chunk) {
      if (++chunks_ != 3) return deliver(chunk);
      for (const Bytes& arrived : fault_({chunk.begin(), chunk.end()})) deliver(arrived);
    };
    return real_->open_receiver(faulty);
  }
  Result<std::unique_ptr<transport::Sender>> open_sender(
      std::string_view locality, const transport::LinkEvents& events) override {
    return real_->open_sender(locality, events);
  }
  [[nodiscard]] std::string_view name() const override { return real_->name(); }
  [[nodiscard]] const std::string& locality() const override { return real_->locality(); }
  void progress(bool may_sleep) override { real_->progress(may_sleep); }
  void wake() override { real_->wake(); }
  [[nodiscard]] std::size_t staging_bytes() const override { return real_->staging_bytes(); }

 private:
  std::unique_ptr<Transport> real_;
  Fault fault_;
  int chunks_ = 0;
};

// The outcome of a pull that meets the fault. The next pull must be unharmed.
Result<> pull_through(const Fault& fault, double timeout_seconds = 60) {
  const CacheShape shape{.blocks = 20, .block_size = 16, .kv_heads = 8, .head_size = 128};
  std::mt19937_64 random(1);
  const Blocks blocks = random_blocks(20, 20, random);
  TestCache src(shape);
  TestCache dst(shape);
  src.write(blocks, {0, 320}, 1);
  Agent prefill = must(Agent::create(src.cache()));
  const auto decode = must(Engine::create(dst.local(), {}, [&](const transport::Options& options) {
    return std::make_unique<FaultyTransport>(must(transport::create("auto", options)), fault);
  }));

  const auto hand_off = [&](double timeout) {
    dst.poison();
    const Offer offer = must(prefill.offer("r", blocks, 320));
    const auto spec = protocol::make_pull(decode->cache(), std::array{offer.ticket()}, blocks, 320,
                                          {.timeout_seconds = timeout});
    Result<> outcome = must(decode->pull(must(spec))).wait();
    EXPECT_EQ(offer.wait(10).has_value(), outcome.has_value());
    EXPECT_TRUE(offer.done());
    EXPECT_TRUE(!outcome || dst.equals(src));
    return outcome;
  };
  Result<> outcome = hand_off(timeout_seconds);
  EXPECT_TRUE(hand_off(60));
  decode->close();
  return outcome;
}

Fault flip(std::size_t byte) {
  return [byte](Bytes chunk) {
    chunk.at(byte) ^= std::byte{0x10};
    return std::vector<Bytes>(1, chunk);
  };
}

TEST(Faults, AFlippedBitAnywhereFailsThePull) {
  for (const std::size_t in_header : {0, 8, 16, 24, 32, 40}) {
    EXPECT_TRUE(fails(pull_through(flip(in_header)), ErrorKind::corrupt, "header failed"));
  }
  for (const std::size_t in_payload_or_its_sum : {48UL, 56UL, 64UL, transport::kSlotBytes - 1}) {
    EXPECT_TRUE(fails(pull_through(flip(in_payload_or_its_sum)), ErrorKind::corrupt, "at offset"));
  }
}

TEST(Faults, ACutChunkFailsThePull) {
  for (const std::size_t length : {0, 63, 64, 5000}) {
    const Fault cut = [length](Bytes chunk) {
      chunk.resize(length);
      return std::vector<Bytes>(1, chunk);
    };
    EXPECT_TRUE(fails(pull_through(cut), ErrorKind::corrupt)) << length;
  }
}

TEST(Faults, ARepeatedChunkIsHarmless) {
  EXPECT_TRUE(pull_through([](const Bytes& chunk) { return std::vector{chunk, chunk}; }));
}

TEST(Faults, ALostChunkIsNeverSuccess) {
  const Fault lose = [](const Bytes& /*chunk*/) { return std::vector<Bytes>(); };
  EXPECT_TRUE(fails(pull_through(lose, 1), ErrorKind::timed_out));
}

}  // namespace
}  // namespace kvlane::test
