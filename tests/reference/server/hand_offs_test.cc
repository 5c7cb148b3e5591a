// The server's use of its agents, where no request over HTTP can reach.
#include "reference/server/hand_offs.h"

#include <unistd.h>

#include <fstream>
#include <map>

#include <fmt/core.h>

#include "tests/support/results.h"
#include "weights/read/safetensors.h"

namespace kvlane::test {
namespace {

// A Llama of one layer whose weights are all 0, on two ranks.
model::Decoder make_decoder() {
  const auto folder =
      std::filesystem::path(testing::TempDir()) / fmt::format("kvlane-server-{}", getpid());
  create_directories(folder);
  std::ofstream(folder / "config.json")
      << R"({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 32,
             "intermediate_size": 32, "num_attention_heads": 2, "dtype": "float32"})";
  std::vector<float> zeros(1024);
  std::map<std::string, TensorView> tensors;
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& shape) {
    tensors[name + ".weight"] = {.data = zeros.data(), .dtype = DType::float32, .shape = shape};
  };
  const std::string layer = "model.layers.0.";
  add("model.embed_tokens", {32, 32});
  add("lm_head", {32, 32});
  add("model.norm", {32});
  for (const char* norm : {"input_layernorm", "post_attention_layernorm"}) add(layer + norm, {32});
  for (const char* matrix : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate",
                             "mlp.up", "mlp.down"})
    add(layer + matrix + "_proj", {32, 32});
  must(weights::write_safetensors(folder / "model.safetensors", tensors, {}));
  auto decoder = model::Decoder::load(folder, {.tp_size = 2, .blocks = 2});
  remove_all(folder);
  return must(std::move(decoder));
}

TEST(HandOffs, APullThatCannotStartReleasesWhatWasHeld) {
  const model::Decoder decoder = make_decoder();
  server::HandOffs prefill = must(server::HandOffs::start(decoder, {.tp = 2}));
  server::HandOffs decode = must(server::HandOffs::start(decoder, {.tp = 2}));
  server::Task task{.request_id = "r", .prompt = {1, 2, 3}};
  const std::vector<std::int64_t> good{0};
  const std::vector<std::int64_t> bad{2};
  const server::Transfer offer = must(prefill.offer(task, good, "v"));
  task.tickets = offer.tickets();

  decode.hold(task);
  EXPECT_TRUE(fails(decode.pull(task, bad, "v"), ErrorKind::invalid_argument, "block"));
  for (int waits = 0; !offer.outcome() && waits < 20'000; ++waits) usleep(1000);
  ASSERT_TRUE(offer.outcome());
  EXPECT_TRUE(*offer.outcome());
}

}  // namespace
}  // namespace kvlane::test
