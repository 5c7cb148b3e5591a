#include "model/architecture.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "weights/json.h"
#include "weights/model.h"

namespace kvlane::model {
namespace {

using weights::field;
using weights::get_integer;
using weights::Json;

constexpr std::int64_t kMaxContext = std::int64_t{1} << 30;

// With transformers' defaults for a config that leaves the key out.
struct Family {
  std::string_view name;
  std::int64_t context;
  bool always_slides;  // Otherwise only with use_sliding_window.
  bool can_slide = true;
};
constexpr std::array kFamilies{Family{"llama", 2048, false, false}, Family{"mistral", 131072, true},
                               Family{"qwen2", 32768, false}, Family{"qwen3", 32768, false}};

Result<std::vector<std::int64_t>> read_windows(const Json& config, const Family& family,
                                               std::int64_t layers) {
  std::vector<std::int64_t> windows(layers, kMaxContext);
  KVLANE_ASSIGN(const bool asked, weights::get_flag(config, "use_sliding_window", false));
  if (!family.can_slide || (!family.always_slides && !asked)) return windows;
  // Null turns it off, which an absent key doesn't.
  KVLANE_ASSIGN(const std::int64_t window,
                get_integer(config, "sliding_window", 1, kMaxContext,
                            config.contains("sliding_window") ? kMaxContext : 4096));
  KVLANE_ASSIGN(const std::int64_t first,
                get_integer(config, "max_window_layers", 0, kMaxContext, 28));
  KVLANE_ASSIGN(const auto kinds, weights::get_texts(config, "layer_types"));
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    if (family.always_slides ||
        (layer < std::ssize(kinds) ? kinds[layer] == "sliding_attention" : layer >= first)) {
      windows[layer] = window;
    }
  }
  return windows;
}

Result<> add_end_tokens(const Json& config, Architecture& model) {
  const Json& ids = field(config, "eos_token_id");
  for (const Json& id : ids.is_array() || ids.is_null() ? ids : Json::array({ids})) {
    KVLANE_ASSIGN(const std::int64_t token,
                  weights::to_integer(id, "eos_token_id", -1, kMaxContext));
    if (token >= 0 && token < model.vocabulary) model.end_tokens.push_back(token);
  }
  return {};
}

Result<Architecture> parse(const Json& config) {
  KVLANE_ASSIGN(const weights::Model parsed, weights::Model::parse(config));
  const auto* family = std::ranges::find(kFamilies, parsed.type, &Family::name);
  if (family == kFamilies.end()) {
    return fail(ErrorKind::unsupported,
                "the reference decoder runs llama, mistral, qwen2 and qwen3, not {}",
                quote(parsed.type));
  }
  KVLANE_ASSIGN(const std::string activation, weights::get_text(config, "hidden_act", "silu"));
  if (activation != "silu" && activation != "swish")
    return fail(ErrorKind::unsupported, "hidden_act {} is not supported; only silu is",
                quote(activation));

  Architecture model;
  model.family = parsed.type;
  model.dtype = parsed.dtype;
  model.layers = parsed.dims.layers;
  model.hidden = parsed.dims.hidden;
  model.kv_heads = parsed.dims.kv_heads;
  model.head_size = parsed.dims.head_size;
  KVLANE_ASSIGN(model.vocabulary, get_integer(config, "vocab_size", 1, weights::kMaxSide));
  KVLANE_ASSIGN(model.context,
                get_integer(config, "max_position_embeddings", 1, kMaxContext, family->context));
  KVLANE_ASSIGN(const double epsilon, weights::get_positive(config, "rms_norm_eps", 1e-6));
  model.norm_epsilon = static_cast<float>(epsilon);
  KVLANE_ASSIGN(model.rope, Rope::parse(config, model.head_size, model.context));
  KVLANE_ASSIGN(model.windows, read_windows(config, *family, model.layers));
  KVLANE_TRY(add_end_tokens(config, model));
  return model;
}

}  // namespace

Result<Architecture> Architecture::read(const std::filesystem::path& folder) {
  const auto label = [&](const char* file) { return printable((folder / file).native()); };
  KVLANE_ASSIGN(const Json config, weights::read_object(folder / "config.json"));
  KVLANE_ASSIGN(Architecture model, within(label("config.json"), parse(config)));
  if (weights::is_present(folder / "generation_config.json")) {
    KVLANE_ASSIGN(const Json generation, weights::read_object(folder / "generation_config.json"));
    KVLANE_TRY(within(label("generation_config.json"), add_end_tokens(generation, model)));
  }
  return model;
}

std::string Architecture::label() const {
  const std::int64_t window = std::ranges::min(windows);
  return fmt::format(
      "{} with {} layers of width {}, {} tokens, RoPE {}, epsilon {}{}", family, layers, hidden,
      vocabulary, rope.label(), norm_epsilon,
      window == kMaxContext
          ? ""
          : fmt::format(", {} windows of {}", std::ranges::count(windows, window), window));
}

}  // namespace kvlane::model
