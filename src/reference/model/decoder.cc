#include "reference/model/decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "io/json.h"
#include "kernels/activation.h"
#include "reference/model/generation.h"
#include "reference/model/model_files.h"
#include "weights/store/shard_state.h"

namespace kvlane::model {
namespace {

std::string prefix_of(std::int64_t layer) { return fmt::format("model.layers.{}.", layer); }

void add_to(std::vector<float>& sum, const std::vector<float>& part) {
  std::ranges::transform(sum, part, sum.begin(), std::plus());
}

}  // namespace

Result<Decoder> Decoder::load(const std::filesystem::path& path, const DecoderOptions& options) {
  Decoder decoder;
  decoder.threads_ = options.threads;
  const Watch watch(path, options.tp_size);
  KVLANE_ASSIGN(const ModelFiles files, ModelFiles::open(path, options.tp_size));
  Architecture& model = decoder.model_;
  KVLANE_ASSIGN(model, within(files.config_label, Architecture::parse(*files.config)));
  KVLANE_ASSIGN(model.end_tokens,
                read_end_tokens(folder_of(path), *files.config, model.vocabulary));
  if (options.cache_dtype && !float_format(*options.cache_dtype))
    return invalid("a KV cache can't be of {}", name(*options.cache_dtype));
  for (const std::filesystem::path& rank : files.ranks) KVLANE_TRY(decoder.add_rank(rank, options));
  KVLANE_TRY(watch.check());
  for (std::size_t rank = 1; rank < files.ranks.size() && !options.empty; ++rank) {
    if (hash_norms(decoder.ranks_[rank]) == hash_norms(decoder.ranks_[0])) continue;
    return fail(ErrorKind::mismatch,
                "{} and {} hold different norms, so they are not the ranks of one model",
                printable(files.ranks[rank].native()), printable(files.ranks[0].native()));
  }
  return decoder;
}

Result<> Decoder::add_rank(const std::filesystem::path& path, const DecoderOptions& options) {
  const auto make = options.empty ? create_shard : load_shard;
  KVLANE_ASSIGN(const Shard shard, make(path, {.tp_rank = std::ssize(ranks_),
                                               .tp_size = options.tp_size,
                                               .quantization = options.quantization,
                                               .execution = options.execution,
                                               .layout = "plain",
                                               .fp8_dtype = DType::float8_e4m3fn,
                                               .threads = threads_}));
  // Where the config leaves their number out, the files have a say in it.
  const weights::Blueprint& blueprint = weights::ShardState::of(shard).blueprint;
  model_.kv_heads = blueprint.model.dims.kv_heads;
  KVLANE_ASSIGN(const Tensors tensors, shard.tensors());
  const auto modules = shard.modules();
  // The ranks' results are summed where columns are split, so only one adds the bias.
  const auto matrix = [&](const std::string& name, bool summed = false) {
    return Projection(shard, tensors, name, modules.at(name), !summed || ranks_.empty());
  };
  const auto norm = [&](const std::string& name) -> std::optional<TensorView> {
    const auto found = tensors.find(name + ".weight");
    return found == tensors.end() ? std::nullopt : std::optional(found->second);
  };
  std::vector<LayerWeights> layers;
  for (std::int64_t layer = 0; layer < model_.layers; ++layer) {
    const std::string in = prefix_of(layer);
    layers.push_back({*norm(in + "input_layernorm"), *norm(in + "post_attention_layernorm"),
                      norm(in + "self_attn.q_norm"), norm(in + "self_attn.k_norm"),
                      matrix(in + "self_attn.qkv_proj"), matrix(in + "self_attn.o_proj", true),
                      matrix(in + "mlp.gate_up_proj"), matrix(in + "mlp.down_proj", true)});
  }
  const Projection embedding = matrix("model.embed_tokens");
  const DType dtype = options.cache_dtype.value_or(
      blueprint.kv_scales_announced ? DType::float8_e4m3fn
                                    : model_.dtype.value_or(embedding.matrix().dtype));
  KVLANE_ASSIGN(PagedCache cache,
                PagedCache::allocate({model_.layers, options.blocks, options.block_size,
                                      std::max<std::int64_t>(1, model_.kv_heads / options.tp_size),
                                      model_.head_size, dtype}));
  ranks_.push_back({shard, tensors, embedding,
                    modules.contains("lm_head") ? matrix("lm_head") : embedding, std::move(layers),
                    std::move(cache)});
  if (!options.empty) load_kv_scales(ranks_.back());
  return {};
}

void Decoder::load_kv_scales(Rank& rank) {
  const CacheShape& shape = rank.cache.shape();
  if (!is_fp8(shape.dtype)) return;
  // They were chosen for e4m3fn, which reaches nearly twice as far as e4m3fnuz.
  const float factor = shape.dtype == DType::float8_e4m3fnuz ? 2 : 1;
  Scales scales(shape.layers);
  for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
    for (const char* name : {"self_attn.k_scale", "self_attn.v_scale"}) {
      Scale& scale =
          scales[layer].emplace_back(floats_of(rank.tensors.at(prefix_of(layer) + name)));
      for (float& value : scale.values) value *= factor;
    }
  }
  rank.cache.set_scales(std::move(scales));
}

std::uint64_t Decoder::hash_norms(const Rank& rank) {
  std::uint64_t hash = 0;
  for (const LayerWeights& layer : rank.layers) {
    for (const TensorView& norm : {layer.attention_norm, layer.mlp_norm}) {
      for (const float value : floats_of(norm)) {
        hash = (hash + std::bit_cast<std::uint32_t>(value) + 1) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 29;
      }
    }
  }
  return hash;
}

std::string Decoder::fingerprint() const {
  const std::string version = ranks_.front().shard.version();
  return version.empty() ? fmt::format("{:016x}", hash_norms(ranks_.front())) : version;
}

void Decoder::normalize(std::span<float> rows, const std::vector<float>& weight) const {
  for (; !rows.empty(); rows = rows.subspan(weight.size())) {
    const std::span row = rows.first(weight.size());
    const float squares = std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0F);
    const float factor =
        1 / std::sqrt(squares / static_cast<float>(row.size()) + model_.norm_epsilon);
    for (std::size_t i = 0; i < row.size(); ++i) row[i] = row[i] * factor * weight[i];
  }
}

Result<std::vector<float>> Decoder::attention(Path path, Rank& rank, std::int64_t layer,
                                              std::span<const Piece> pieces,
                                              std::span<const float> angles,
                                              const std::vector<float>& x) const {
  const LayerWeights& weights = rank.layers[layer];
  const std::int64_t size = model_.head_size;
  const std::int64_t q_width = weights.o.matrix().columns;
  const std::int64_t k_width = rank.cache.shape().heads * size;
  const std::int64_t stride = q_width + 2 * k_width;
  KVLANE_ASSIGN(std::vector<float> qkv, weights.qkv.apply(path, x, threads_));

  const auto q_norm = weights.q_norm ? floats_of(*weights.q_norm) : std::vector<float>();
  const auto k_norm = weights.k_norm ? floats_of(*weights.k_norm) : std::vector<float>();
  std::int64_t rows = 0;
  for (const Piece& piece : pieces) {
    for (std::int64_t i = 0; i < std::ssize(piece.tokens); ++i, ++rows) {
      float* q = &qkv[rows * stride];
      float* k = q + q_width;
      if (weights.q_norm) normalize({q, k}, q_norm);
      if (weights.k_norm) normalize({k, k + k_width}, k_norm);
      for (float* head = q; head < k + k_width; head += size)
        Rope::rotate(angles.subspan(rows * size, size), head);
      rank.cache.store(layer, 0, piece.blocks, piece.position + i, k);
      rank.cache.store(layer, 1, piece.blocks, piece.position + i, k + k_width);
    }
  }
  std::vector<float> mixed(rows * q_width);
  attend(rank.cache, layer, model_.windows[layer], pieces, {qkv.data(), rows, q_width, stride},
         {mixed.data(), rows, q_width}, threads_);
  return weights.o.apply(path, mixed, threads_);
}

Result<std::vector<float>> Decoder::mlp(Path path, const LayerWeights& layer,
                                        const std::vector<float>& x) const {
  KVLANE_ASSIGN(const std::vector<float> both, layer.gate_up.apply(path, x, threads_));
  const auto width = static_cast<std::size_t>(layer.down.matrix().columns);
  std::vector<float> gated(both.size() / 2);
  for (std::size_t at = 0; at < gated.size(); at += width)
    gate_with_silu(&both[2 * at], &both[2 * at + width], {&gated[at], width});
  return layer.down.apply(path, gated, threads_);
}

Result<std::vector<float>> Decoder::forward(Path path, std::span<const Piece> pieces) {
  std::vector<float> hidden;
  std::vector<float> angles;
  const std::int64_t held = ranks_.front().embedding.matrix().rows;
  for (const Piece& piece : pieces) {
    for (std::int64_t position = piece.position; const std::int64_t token : piece.tokens) {
      hidden.resize(hidden.size() + model_.hidden);
      widen_rows(ranks_[token / held].embedding.matrix(), token % held, 1,
                 &hidden[hidden.size() - model_.hidden]);
      angles.resize(angles.size() + model_.head_size);
      model_.rope.angles_at(position++, std::span(angles).last(model_.head_size));
    }
  }
  for (std::int64_t layer = 0; layer < model_.layers; ++layer) {
    const LayerWeights& norms = ranks_.front().layers[layer];
    std::vector<float> x = hidden;
    normalize(x, floats_of(norms.attention_norm));
    for (Rank& rank : ranks_) {
      KVLANE_ASSIGN(const auto part, attention(path, rank, layer, pieces, angles, x));
      add_to(hidden, part);
    }
    x = hidden;
    normalize(x, floats_of(norms.mlp_norm));
    for (const Rank& rank : ranks_) {
      KVLANE_ASSIGN(const auto part, mlp(path, rank.layers[layer], x));
      add_to(hidden, part);
    }
  }
  return hidden;
}

Result<std::vector<float>> Decoder::logits(Path path, std::vector<float> hidden) const {
  normalize(hidden, floats_of(ranks_.front().tensors.at("model.norm.weight")));
  const std::int64_t tokens = std::ssize(hidden) / model_.hidden;
  std::vector<float> all(tokens * model_.vocabulary);
  const std::int64_t held = ranks_.front().head.matrix().rows;
  // The last ranks' rows may be padding.
  for (std::int64_t first = 0; first < model_.vocabulary; first += held) {
    KVLANE_ASSIGN(const auto part, ranks_[first / held].head.apply(path, hidden, threads_));
    for (std::int64_t token = 0; token < tokens; ++token) {
      std::copy_n(&part[token * held], std::min(held, model_.vocabulary - first),
                  &all[token * model_.vocabulary + first]);
    }
  }
  return all;
}

// A folder of some tensors needs no config. One that this decoder can't run is another model's,
// though its tensors may have the same names and shapes.
Result<> Decoder::check_config(const std::filesystem::path& folder) const {
  const auto config = read_object(folder / "config.json");
  if (!config || !(config->contains("model_type") || config->contains("architectures"))) return {};
  KVLANE_ASSIGN(const Architecture theirs,
                within(printable((folder / "config.json").native()), Architecture::parse(*config)));
  if (theirs.label() == model_.label()) return {};
  return fail(ErrorKind::mismatch, "its config.json describes {}, but this model is {}",
              theirs.label(), model_.label());
}

// Every rank loads before any commits, so a failure can't leave whole shards of two versions.
Result<> Decoder::update(const std::string& version,
                         const std::function<Result<>(std::span<Update>)>& fill) {
  std::vector<Update> updates;
  for (Rank& rank : ranks_) {
    KVLANE_ASSIGN(Update update, rank.shard.update(version));
    updates.push_back(std::move(update));
  }
  KVLANE_TRY(fill(updates));
  for (Update& update : updates) KVLANE_TRY(update.commit());
  for (Rank& rank : ranks_) load_kv_scales(rank);
  return {};
}

Result<> Decoder::update(const std::string& version, const std::filesystem::path& folder) {
  KVLANE_TRY(check_config(folder));
  const Watch watch(folder, std::ssize(ranks_));
  return update(version, [&](std::span<Update> updates) -> Result<> {
    for (Update& update : updates) KVLANE_TRY(update.load(folder));
    return watch.check();
  });
}

bool Decoder::usable() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.shard.usable(); });
}

}  // namespace kvlane::model
