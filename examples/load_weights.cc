// Loads one rank's FP8 shard, and updates it in place from a second folder.
#include <iostream>

#include <kvlane/kvlane.h>

namespace {

kvlane::Result<> run(const char* model, const char* newer) {
  auto shard = kvlane::load_shard(model, {.tp_rank = 0, .tp_size = 2, .quantization = "fp8"});
  if (!shard) return shard.error();
  const auto tensors = shard->tensors();
  if (!tensors) return tensors.error();
  const kvlane::TensorView& weight = tensors->at("model.layers.0.self_attn.o_proj.weight");

  auto update = shard->update("step-120");
  if (!update) return update.error();
  if (auto loaded = update->load(newer); !loaded) return loaded;  // Dropped, it is aborted.
  if (auto committed = update->commit(); !committed) return committed;

  std::cout << shard->version() << ": " << name(weight.dtype) << " [" << weight.shape[0] << ", "
            << weight.shape[1] << "], still at " << weight.data << '\n';
  return {};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: load_weights MODEL_FOLDER NEWER_FOLDER\n";
    return 2;
  }
  const kvlane::Result<> result = run(argv[1], argv[2]);
  if (!result) std::cerr << result.error().message << '\n';
  return result ? 0 : 1;
}
