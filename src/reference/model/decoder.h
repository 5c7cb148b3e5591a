// The reference decoder. Its tensor-parallel ranks are all in this process, and each has its own
// weight shard and cache. Activations are float32. One thread at a time may use it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reference/model/architecture.h"
#include "reference/model/attention.h"
#include "reference/model/paged_cache.h"
#include "reference/model/projection.h"

namespace kvlane::model {

struct DecoderOptions {
  std::int64_t tp_size = 1;
  std::string quantization{};
  std::string execution = "auto";
  std::optional<DType> cache_dtype{};  // Unset: the model's, or FP8 if its config says so.
  std::int64_t blocks = 0;
  std::int64_t block_size = 16;
  int threads = 1;
  bool empty = false;  // From the config alone, and unusable until an update has filled it.
};

class Decoder {
 public:
  // `path` is what ModelFiles takes.
  static Result<Decoder> load(const std::filesystem::path& path, const DecoderOptions& options);

  [[nodiscard]] const Architecture& architecture() const { return model_; }
  [[nodiscard]] const PagedCache& cache(std::int64_t rank) const { return ranks_[rank].cache; }
  [[nodiscard]] const Shard& shard(std::int64_t rank) const { return ranks_[rank].shard; }
  // The version that shard files brought, or else a hash of the norms' weights.
  [[nodiscard]] std::string fingerprint() const;

  // Stores the pieces' KV, and returns their last hidden states: [tokens, hidden].
  Result<std::vector<float>> forward(Path path, std::span<const Piece> pieces);
  // [tokens, vocabulary].
  Result<std::vector<float>> logits(Path path, std::vector<float> hidden) const;

  // In place, KV scales included. An error may leave the decoder unusable, until the next succeeds.
  // `fill` gets an open update for each rank.
  Result<> update(const std::string& version,
                  const std::function<Result<>(std::span<Update>)>& fill);
  Result<> update(const std::string& version, const std::filesystem::path& folder);
  [[nodiscard]] bool usable() const;

 private:
  struct LayerWeights {
    TensorView attention_norm;
    TensorView mlp_norm;
    std::optional<TensorView> q_norm;
    std::optional<TensorView> k_norm;
    Projection qkv;
    Projection o;
    Projection gate_up;
    Projection down;
  };
  struct Rank {
    Shard shard;
    Tensors tensors;
    Projection embedding;
    Projection head;
    std::vector<LayerWeights> layers;
    PagedCache cache;
  };

  Result<> add_rank(const std::filesystem::path& path, const DecoderOptions& options);
  // No quantization or split changes it.
  static std::uint64_t hash_norms(const Rank& rank);
  Result<> check_config(const std::filesystem::path& folder) const;
  static void load_kv_scales(Rank& rank);
  void normalize(std::span<float> rows, const std::vector<float>& weight) const;
  Result<std::vector<float>> attention(Path path, Rank& rank, std::int64_t layer,
                                       std::span<const Piece> pieces, std::span<const float> angles,
                                       const std::vector<float>& x) const;
  Result<std::vector<float>> mlp(Path path, const LayerWeights& layer,
                                 const std::vector<float>& x) const;

  Architecture model_;
  int threads_ = 1;
  std::vector<Rank> ranks_;
};

}  // namespace kvlane::model
