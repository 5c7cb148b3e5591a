// What the sanitizers should see of the weight core. tests/python/weights has its cases.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "tests/support/checkpoint.h"

namespace kvlane::test {
namespace {

using weights::count_elements;
using weights::Shape;

constexpr auto kDown = "model.layers.0.mlp.experts.w2";

std::map<std::string, std::string> bytes_of(const Shard& shard) {
  std::map<std::string, std::string> bytes;
  for (const auto& [tensor, view] : must(shard.tensors())) {
    bytes[tensor].assign(static_cast<const char*>(view.data),
                         count_elements(view.shape) * element_bytes(view.dtype));
  }
  return bytes;
}

// Of the second expert's down projection, with inputs that are all 1.
Result<std::vector<float>> row_sums(const Shard& shard) {
  const ModuleInfo info = shard.modules().at(kDown);
  std::vector<float> x(info.columns, 1);
  std::vector<float> out(info.rows);
  const auto done = fp8_linear(
      shard, kDown, {.data = x.data(), .dtype = DType::float32, .shape = {1, info.columns}},
      {.data = out.data(), .dtype = DType::float32, .shape = {1, info.rows}}, {.expert = 1});
  if (!done) return done.error();
  return out;
}

TEST(Weights, AQuantizedCheckpointLoadsAsOnlineQuantizationDoes) {
  std::mt19937 random(1);
  const Checkpoint checkpoint(333, 320, random);
  for (const char* quantization : {"fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"}) {
    SCOPED_TRACE(quantization);
    const FilePath out = checkpoint.folder / quantization;
    QuantizeOptions options{.quantization = quantization, .threads = 3};
    options.progress = [](std::string_view, std::int64_t done, std::int64_t) { return done < 9; };
    EXPECT_EQ(quantize_model(checkpoint.folder, out, options).error().kind, ErrorKind::cancelled);
    EXPECT_FALSE(is_present(out));
    options.progress = {};
    must(quantize_model(checkpoint.folder, out, options));
    const ShardOptions rank{.tp_rank = 1, .tp_size = 2, .quantization = quantization};
    EXPECT_TRUE(bytes_of(must(load_shard(out, rank))) ==
                bytes_of(must(load_shard(checkpoint.folder, rank))));
  }
}

TEST(Weights, FilesPushesAndShardFilesAgreeForAnyShapeAndLayout) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto hidden = static_cast<std::int64_t>(1 + random() % 400);
    const std::int64_t tp_size = 1 << random() % 3;
    const auto width = static_cast<std::int64_t>(1 + random() % 5) * 32 * tp_size;
    const Checkpoint checkpoint(hidden, width, random);
    // Each tensor has an allocation of its own, so that a write past its end shows.
    std::vector<std::vector<char>> memory;
    ShardOptions options{
        .tp_size = tp_size,
        .quantization = std::array{"fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"}[seed / 6],
        .layout = seed % 4 < 2 ? "plain" : "marlin",
        .fp8_dtype = seed % 4 == 0 ? DType::float8_e4m3fnuz : DType::float8_e4m3fn,
        .threads = 3};
    options.allocate = [&](const std::string&, DType dtype, const Shape& shape) {
      memory.emplace_back(count_elements(shape) * element_bytes(dtype), '\x7F');
      return Result<TensorView>(
          TensorView{.data = memory.back().data(), .dtype = dtype, .shape = shape});
    };

    std::vector<float> sums(hidden);
    for (std::int64_t rank = 0; rank < tp_size; ++rank) {
      options.tp_rank = rank;
      const Shard loaded = must(load_shard(checkpoint.folder, options));
      Shard pushed = must(create_shard(checkpoint.folder, options));
      std::vector<std::pair<std::string, TensorView>> order(checkpoint.tensors.begin(),
                                                            checkpoint.tensors.end());
      std::ranges::shuffle(order, random);
      Update update = must(pushed.update("pushed"));
      for (const auto& [tensor, view] : order) must(update.push(tensor, view));
      must(update.commit());
      must(pushed.save(checkpoint.folder / "shard"));
      ASSERT_TRUE(bytes_of(must(load_shard(checkpoint.folder / "shard"))) == bytes_of(loaded));
      std::ranges::transform(sums, must(row_sums(loaded)), sums.begin(), std::plus<>());
    }
    const auto& down = checkpoint.values.at("model.layers.0.block_sparse_moe.experts.1.w2.weight");
    for (std::int64_t row = 0; row < hidden; ++row) {
      const auto first = down.begin() + row * width;
      ASSERT_NEAR(sums[row], std::accumulate(first, first + width, 0.0), 0.1 * std::sqrt(width));
    }
  }
}

TEST(Weights, AReaderSeesOneVersionOrIsRefused) {
  std::mt19937 random(1);
  Checkpoint checkpoint(64, 64, random);
  Shard shard = must(load_shard(checkpoint.folder, {.quantization = "fp8"}));
  const std::string down = "model.layers.0.block_sparse_moe.experts.1.w2.weight";
  const auto set_all = [&](float value) {
    std::ranges::fill(checkpoint.values.at(down), value);
    Update update = must(shard.update("next"));
    must(update.push(down, checkpoint.tensors.at(down)));
    must(update.commit());
  };
  set_all(1);
  std::atomic<int> reads = 0;
  const std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const auto sums = row_sums(shard);
      EXPECT_TRUE(!sums || std::ranges::count(*sums, sums->front()) == 64);
      reads += sums ? 1 : 0;
      std::this_thread::yield();
    }
  });
  for (int version = 2; version < 200 || reads < 20; ++version) {
    set_all(static_cast<float>(version));
    std::this_thread::yield();
  }
}

TEST(Weights, ProgressCancelsByReturningFalse) {
  std::mt19937 random(2);
  const Checkpoint checkpoint(8, 8, random);
  const Progress stop = [](std::string_view, std::int64_t done, std::int64_t) { return done < 3; };
  EXPECT_TRUE(fails(load_shard(checkpoint.folder, {.progress = stop}), ErrorKind::cancelled));
  Shard shard = must(load_shard(checkpoint.folder));
  EXPECT_TRUE(
      fails(must(shard.update("next", stop)).load(checkpoint.folder), ErrorKind::cancelled));
  EXPECT_TRUE(fails(shard.tensors(), ErrorKind::corrupt, "failed midway"));
}

TEST(Weights, ATypoInAHeaderOrConfigIsAnErrorOrHarmless) {
  std::mt19937 random(3);
  const Checkpoint checkpoint(8, 32, random);
  const FilePath shard = checkpoint.folder / "shard";
  must(must(load_shard(checkpoint.folder, {.quantization = "fp8_block", .layout = "marlin"}))
           .save(shard));
  for (const FilePath& file :
       {checkpoint.folder / "config.json", checkpoint.folder / "model.safetensors", shard}) {
    std::ifstream stream(file, std::ios::binary);
    const std::string whole{std::istreambuf_iterator<char>(stream), {}};
    const std::size_t header = std::min(whole.find("]}}"), whole.size());
    int refusals = 0;
    for (int trial = 0; trial < 300; ++trial) {
      std::string changed = whole;
      changed[random() % header] = std::string_view("0189-,\"{}[ e.\\\xFF")[random() % 15];
      std::ofstream(file, std::ios::binary) << changed;
      const auto loaded = load_shard(file == shard ? shard : checkpoint.folder);
      refusals += loaded ? 0 : 1;
      ASSERT_TRUE(loaded ? loaded->usable() : !loaded.error().message.empty());
    }
    EXPECT_GT(refusals, 100) << file;
    std::ofstream(file, std::ios::binary) << whole;
  }
}

}  // namespace
}  // namespace kvlane::test
