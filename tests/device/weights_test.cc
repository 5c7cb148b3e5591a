// A shard on a GPU has the bytes of one on the host.
#include <future>

#include "kernels/convert.h"
#include "kvlane/agent.h"
#include "tests/device/rig.h"
#include "tests/support/checkpoint.h"

namespace kvlane::test {
namespace {

using enum ErrorKind;

constexpr auto kDown = "model.layers.0.block_sparse_moe.experts.1.w2.weight";

std::map<std::string, Bytes> bytes_of(const Shard& shard) {
  std::map<std::string, Bytes> all;
  for (const auto& [tensor, view] : must(shard.tensors())) {
    const auto* data = static_cast<const std::byte*>(view.data);
    Bytes& bytes = all[tensor] =
        Bytes(weights::count_elements(view.shape) * element_bytes(view.dtype));
    if (view.device == Device{}) {
      std::copy_n(data, bytes.size(), bytes.begin());
    } else {
      must(download(gpu(), data, bytes));
    }
  }
  return all;
}

testing::AssertionResult same(const Shard& on_gpu, const Shard& on_host) {
  if (must(on_gpu.tensors()).begin()->second.device != gpu().device())
    return testing::AssertionFailure() << "it is on the host";
  const auto expected = bytes_of(on_host);
  for (const auto& [tensor, bytes] : bytes_of(on_gpu)) {
    if (bytes != expected.at(tensor)) return testing::AssertionFailure() << tensor << " differs";
  }
  return testing::AssertionSuccess();
}

ShardOptions on_gpu(ShardOptions options) {
  options.device = gpu().device();
  return options;
}

// In another dtype, and with a gap after each row.
struct Pushed {
  Pushed(const TensorView& tensor, DType dtype, std::int64_t gap)
      : view{.dtype = dtype, .shape = tensor.shape} {
    const std::int64_t columns = tensor.shape.back();
    const std::int64_t rows = weights::count_elements(tensor.shape) / columns;
    const std::int64_t row_bytes = (columns + gap) * element_bytes(dtype);
    bytes.resize(rows * row_bytes);
    for (std::int64_t row = 0; row < rows; ++row)
      convert(static_cast<const float*>(tensor.data) + row * columns, DType::float32,
              &bytes[row * row_bytes], dtype, columns, {.multiplier = 3});
    if (tensor.shape.size() == 2) view.strides = {columns + gap, 1};
    view.data = bytes.data();
  }

  [[nodiscard]] TensorView in(const DeviceBytes& copy) const {
    TensorView there = view;
    there.data = copy.span().data();
    there.device = gpu().device();
    return there;
  }

  TensorView view;
  Bytes bytes;
};

TEST(DeviceWeights, LoadsUpdatesAndShardFilesEqualTheHostsForAnyShapeAndLayout) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const bool large = seed < 4;  // So that a matrix has several bands.
    const std::int64_t tp_size = 1 << random() % 3;
    const Checkpoint checkpoint(large ? 700 : 1 + random() % 300,
                                (large ? 640 : 32 * (1 + random() % 5) * tp_size), random);
    const char* quantization =
        std::array{"fp8_tensor", "fp8_channel", "fp8_block", ""}.at(seed % 4);
    if (seed % 8 == 6) quantization = "mxfp8";
    const ShardOptions options{
        .tp_rank = random() % tp_size,
        .tp_size = tp_size,
        .quantization = quantization,
        .layout = seed % 3 == 1 && seed % 4 != 3 ? "marlin" : "plain",
        .fp8_dtype = seed % 3 == 2 ? DType::float8_e4m3fnuz : DType::float8_e4m3fn,
        .threads = 2};
    std::vector<DeviceBytes> memory;
    ShardOptions borrowing = options;
    borrowing.allocate = [&](const std::string&, DType dtype, const weights::Shape& shape) {
      memory.emplace_back(
          Bytes(weights::count_elements(shape) * element_bytes(dtype), std::byte{0x7F}));
      return Result<TensorView>(
          TensorView{memory.back().span().data(), dtype, gpu().device(), shape});
    };
    Shard host = must(load_shard(checkpoint.folder, options));
    Shard shard = must(load_shard(checkpoint.folder, seed % 5 < 2 ? borrowing : on_gpu(options)));
    ASSERT_TRUE(same(shard, host));

    // From the GPU into a shard there and into one on the host, and from the host.
    Shard crossed = must(create_shard(checkpoint.folder, options));
    std::array updates{must(host.update("1")), must(shard.update("1")), must(crossed.update("1"))};
    for (const auto& [tensor, view] : checkpoint.tensors) {
      const Pushed pushed(view, static_cast<DType>(random() % 3), random() % 2 == 0 ? 0 : 5);
      const DeviceBytes copy(pushed.bytes);
      must(updates[0].push(tensor, pushed.view));
      must(updates[1].push(tensor, random() % 3 == 0 ? pushed.view : pushed.in(copy)));
      must(updates[2].push(tensor, pushed.in(copy)));
    }
    for (Update& update : updates) must(update.commit());
    ASSERT_TRUE(same(shard, host));
    ASSERT_TRUE(same(shard, crossed));
    must(shard.save(checkpoint.folder / "shard"));
    ASSERT_TRUE(same(must(load_shard(checkpoint.folder / "shard", on_gpu({}))), host));
  }
}

// Each tensor is cut in two, anywhere on any axis. With `memory`, most slices are on the GPU.
std::array<std::map<std::string, Slice>, 2> deal(const Checkpoint& checkpoint, std::mt19937& random,
                                                 std::vector<DeviceBytes>* memory) {
  std::array<std::map<std::string, Slice>, 2> ranks;
  for (auto [tensor, view] : checkpoint.tensors) {
    if (memory != nullptr && random() % 8 != 0) {
      const auto bytes = std::as_bytes(std::span(checkpoint.values.at(tensor)));
      view.data = memory->emplace_back(bytes).span().data();
      view.device = gpu().device();
    }
    if (view.shape.size() == 2) view.strides = {view.shape[1], 1};
    const std::size_t axis = random() % view.shape.size();
    const auto at = static_cast<std::int64_t>(random() % view.shape[axis]);
    Slice& first = ranks[0][tensor] = {view, view.shape, weights::Shape(view.shape.size())};
    Slice& second = ranks[1][tensor] = first;
    first.array.shape[axis] = second.offset[axis] = at;
    second.array.shape[axis] -= at;
    second.array.data =
        static_cast<float*>(view.data) + at * (view.strides.empty() ? 1 : view.strides[axis]);
  }
  return ranks;
}

std::int64_t pull_into(Shard& shard, Agent& agent, std::span<const std::string> tickets) {
  Update update = must(shard.update("1"));
  const Pull pull = must(update.pull(agent, tickets));
  must(update.commit());
  return pull.bytes();
}

TEST(DeviceWeights, PullsEqualALoadWhereverTheWeightsAndTheSlotsAre) {
  const AgentOptions small{.staging_bytes = 16 << 20, .device_staging_bytes = 16 << 20};
  AgentOptions over_tcp = small;
  over_tcp.shared_memory = false;
  std::array agents{must(Agent::create(gpu().device(), small)),
                    must(Agent::create(gpu().device(), small)),
                    must(Agent::create(gpu().device(), over_tcp)), must(Agent::create({}, small))};
  for (unsigned seed = 0; seed < 15; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Checkpoint checkpoint(seed < 2 ? 1100 : 1 + random() % 300, seed < 2 ? 640 : 192, random);
    ShardOptions options{
        .quantization =
            std::array{"fp8_block", "fp8_tensor", "fp8_channel", "mxfp8", ""}.at(seed % 5),
        .layout = seed % 3 == 1 && seed % 5 != 4 ? "marlin" : "plain",
        .fp8_dtype = seed % 3 == 2 ? DType::float8_e4m3fnuz : DType::float8_e4m3fn};
    Agent& trainer = agents.at(seed % 4);
    Agent& server = agents.at((seed % 4 + 1 + seed / 4 % 3) % 4);
    std::vector<DeviceBytes> memory;
    std::vector<Offer> offers;
    std::vector<std::string> tickets;
    for (const auto& slices : deal(checkpoint, random, seed % 7 == 4 ? nullptr : &memory))
      tickets.push_back(offers.emplace_back(must(trainer.offer_weights("1", slices))).ticket());

    // Two ranks on the GPU, which then seed a replica on the GPU and one on the host.
    std::vector<std::string> of_replica;
    for (const std::int64_t rank : {0, 1}) {
      ShardOptions own = options;
      std::tie(own.tp_rank, own.tp_size) = std::pair(rank, 2);
      Shard shard = must(create_shard(checkpoint.folder, on_gpu(own)));
      pull_into(shard, server, tickets);
      ASSERT_TRUE(same(shard, must(load_shard(checkpoint.folder, own))));
      of_replica.push_back(offers.emplace_back(must(server.offer_weights("1", shard))).ticket());
    }
    Shard there = must(create_shard(checkpoint.folder, on_gpu(options)));
    Shard here = must(create_shard(checkpoint.folder, options));
    pull_into(there, trainer, of_replica);
    pull_into(here, trainer, of_replica);
    ASSERT_TRUE(same(there, here));
    ASSERT_TRUE(same(there, must(load_shard(checkpoint.folder, options))));
    for (const Offer& offer : offers) offer.cancel();
  }
}

TEST(DeviceWeights, OnlyTheChangesCrossToAShardOfThePreviousVersion) {
  Agent agent = must(
      Agent::create(gpu().device(), {.staging_bytes = 16 << 20, .device_staging_bytes = 16 << 20}));
  for (unsigned seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Checkpoint checkpoint(300, 256, random);
    const ShardOptions options{
        .quantization = std::array{"fp8_block", "fp8_tensor", "fp8_channel"}.at(seed % 3),
        .layout = seed < 3 ? "marlin" : "plain",
        .version = "0"};
    Shard shard = must(load_shard(checkpoint.folder, on_gpu(options)));
    Shard host = must(load_shard(checkpoint.folder, options));
    std::vector<DeviceBytes> memory;
    std::mt19937 twin = random;
    const auto before = deal(checkpoint, twin, &memory);
    // Slices on the host change in both versions, so their lists are empty, and wrong.
    Update update = must(host.update("1"));
    for (auto& [tensor, values] : checkpoint.values) {
      for (std::size_t i = 0; i < values.size(); i += tensor == kDown ? 20 : 999) values[i] /= 2;
      must(update.push(tensor, checkpoint.tensors.at(tensor)));
    }
    must(update.commit());
    std::vector<Offer> offers;
    std::vector<std::string> tickets;
    for (std::size_t rank = 0; const auto& slices : deal(checkpoint, random, &memory)) {
      offers.push_back(
          must(agent.offer_weights("1", slices, {.previous = {{"0", before.at(rank++)}}})));
      tickets.push_back(offers.back().ticket());
    }
    Shard empty = must(create_shard(checkpoint.folder, on_gpu(options)));
    EXPECT_LT(pull_into(shard, agent, tickets), pull_into(empty, agent, tickets) * 3 / 4);
    EXPECT_TRUE(same(shard, host));
    for (const Offer& offer : offers) offer.cancel();
  }
}

TEST(DeviceWeights, Fp8WeightsAndKvScalesAreTakenAsTheyCome) {
  std::mt19937 random(1);
  const Checkpoint checkpoint(100, 96, random);
  for (const auto& [layout, dtype] :
       {std::pair("marlin", DType::float8_e4m3fn), {"plain", DType::float8_e4m3fnuz}}) {
    const ShardOptions options{.quantization = "fp8_tensor", .layout = layout, .fp8_dtype = dtype};
    std::array shards{must(load_shard(checkpoint.folder, on_gpu(options))),
                      must(load_shard(checkpoint.folder, options))};
    Pushed codes(checkpoint.tensors.at(kDown), DType::float8_e4m3fn, 0);
    codes.bytes[5] = std::byte{0x80};
    float scale = 0.25F;
    for (Shard& shard : shards) {
      Update update = must(shard.update("1"));
      must(update.push(kDown, codes.view));
      for (const std::string& tensor :
           {std::string(kDown) + "_scale", std::string("model.layers.0.self_attn.k_scale")})
        must(update.push(tensor, {.data = &scale, .dtype = DType::float32, .shape = {1}}));
      must(update.commit());
    }
    EXPECT_TRUE(same(shards[0], shards[1]));
  }
}

TEST(DeviceWeights, AnUpdateAndAPushWaitForTheCallersStream) {
  std::mt19937 random(2);
  const Checkpoint checkpoint(64, 64, random);
  Shard shard = must(load_shard(checkpoint.folder, on_gpu({.quantization = "fp8"})));
  Shard host = must(load_shard(checkpoint.folder, {.quantization = "fp8"}));
  const Pushed pushed(checkpoint.tensors.at(kDown), DType::bfloat16, 0);
  const DeviceBytes trained{Bytes(pushed.bytes.size())};
  const auto after_release = [](HeldStream& stream, auto call) {
    auto result = std::async(std::launch::async, call, stream.after(/*as_event=*/false));
    EXPECT_EQ(result.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
    stream.release();
    return must(result.get());
  };
  HeldStream engine;
  Update update = after_release(engine, [&](After after) { return shard.update("1", {}, after); });
  HeldStream trainer(pushed.bytes, &trained);
  after_release(trainer,
                [&](After after) { return update.push(kDown, pushed.in(trained), after); });
  must(update.commit());
  update = must(host.update("1"));
  must(update.push(kDown, pushed.view));
  must(update.commit());
  EXPECT_TRUE(same(shard, host));
}

TEST(DeviceWeights, WhatIsNotFiniteOrNotForAGpuIsRefusedByName) {
  std::mt19937 random(3);
  Checkpoint checkpoint(64, 64, random);
  checkpoint.values.at(kDown).back() = NAN;
  for (const char* quantization : {"", "fp8_tensor", "fp8_block"}) {
    Shard shard = must(load_shard(checkpoint.folder, on_gpu({.quantization = quantization})));
    std::vector<float> x(128);
    EXPECT_TRUE(fails(fp8_linear(shard, "model.layers.0.self_attn.o_proj",
                                 {x.data(), DType::float32, {}, {1, 128}},
                                 {x.data(), DType::float32, {}, {1, 64}}),
                      unsupported, "cuda:0"));
    EXPECT_TRUE(fails(must(shard.update("1")).push(kDown, checkpoint.tensors.at(kDown)), corrupt,
                      "not finite"));
    EXPECT_FALSE(shard.usable());
    Update update = must(shard.update("2"));
    must(update.load(checkpoint.folder));
    must(update.commit());
    EXPECT_TRUE(same(shard, must(load_shard(checkpoint.folder, {.quantization = quantization}))));
  }
}

TEST(DeviceWeights, OnTheStandInAFailedCallFailsTheLoad) {
  NEED_STAND_IN();
  std::mt19937 random(4);
  const Checkpoint checkpoint(8, 8, random);
  for (std::int64_t calls = 0;; ++calls) {
    DRIVER(stand_in_fail_after)(calls);
    const auto shard = load_shard(checkpoint.folder, on_gpu({.quantization = "fp8"}));
    DRIVER(stand_in_fail_after)(-1);
    if (shard) {
      EXPECT_GT(calls, 50);
      EXPECT_TRUE(same(*shard, must(load_shard(checkpoint.folder, {.quantization = "fp8"}))));
      break;
    }
    ASSERT_TRUE(fails(shard, io, "a planted fault"));
  }
}

}  // namespace
}  // namespace kvlane::test
