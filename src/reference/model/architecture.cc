#include "reference/model/architecture.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "io/json.h"
#include "weights/plan/model.h"

namespace kvlane::model {
namespace {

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
  KVLANE_ASSIGN(const auto kinds, get_texts(config, "layer_types"));
  for (const std::string& kind : kinds) {
    if (kind == "full_attention" || kind == "attention" || kind == "sliding_attention") continue;
    return fail(ErrorKind::unsupported,
                "layer_types has {}; only full_attention and sliding_attention are supported",
                quote(kind));
  }
  std::vector<std::int64_t> windows(layers, kMaxContext);
  KVLANE_ASSIGN(const bool asked, get_flag(config, "use_sliding_window", false));
  if (!family.can_slide || (!family.always_slides && !asked)) return windows;
  // Null turns it off, which an absent key doesn't.
  KVLANE_ASSIGN(const std::int64_t window,
                get_integer(config, "sliding_window", 1, kMaxContext,
                            config.contains("sliding_window") ? kMaxContext : 4096));
  KVLANE_ASSIGN(const std::int64_t first,
                get_integer(config, "max_window_layers", 0, kMaxContext, 28));
  if (!kinds.empty() && std::ssize(kinds) < layers)
    return invalid("layer_types lists {} layers of {}", kinds.size(), layers);
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    if (kinds.empty() ? family.always_slides || layer >= first
                      : kinds[layer] == "sliding_attention")
      windows[layer] = window;
  }
  return windows;
}

// transformers takes these from the config of any family.
Result<> check_general_keys(const Json& config, const Family& family) {
  for (const auto& [key, usual] : {std::pair("is_causal", true), {"is_encoder_decoder", false}}) {
    KVLANE_ASSIGN(const bool value, get_flag(config, key, usual));
    if (value != usual) return fail(ErrorKind::unsupported, "{} {} is not supported", key, value);
  }
  for (const std::string_view key : {"attention_chunk_size", "num_kv_shared_layers"}) {
    if (!field(config, key).is_null() && field(config, key) != 0)
      return fail(ErrorKind::unsupported, "{} is not supported", key);
  }
  if (!family.can_slide && !field(config, "sliding_window").is_null()) {
    log(LogLevel::warning, "sliding_window is ignored, as by transformers' attention for {}",
        family.name);
  }
  return {};
}

// Which layers have a window, unless they are the last ones: a hexadecimal digit for every four.
std::string pattern_of(const std::vector<std::int64_t>& windows) {
  if (std::ranges::is_sorted(windows, std::greater())) return "";
  std::string pattern = " in ";
  for (std::size_t first = 0; first < windows.size(); first += 4) {
    int digit = 0;
    for (std::size_t i = first; i < first + 4; ++i)
      digit = 2 * digit + (i < windows.size() && windows[i] != kMaxContext ? 1 : 0);
    pattern += fmt::format("{:x}", digit);
  }
  return pattern;
}

}  // namespace

Result<Architecture> Architecture::parse(const Json& config) {
  KVLANE_ASSIGN(const weights::Model parsed, weights::Model::parse(config));
  const auto* family = std::ranges::find(kFamilies, parsed.type, &Family::name);
  if (family == kFamilies.end()) {
    return fail(ErrorKind::unsupported,
                "the reference decoder runs llama, mistral, qwen2 and qwen3, not {}",
                quote(parsed.type));
  }
  KVLANE_ASSIGN(const std::string activation, get_text(config, "hidden_act", "silu"));
  if (activation != "silu" && activation != "swish")
    return fail(ErrorKind::unsupported, "hidden_act {} is not supported; only silu is",
                quote(activation));
  KVLANE_TRY(check_general_keys(config, *family));

  Architecture model;
  model.family = parsed.type;
  if (!field(config, "dtype").is_null() || !field(config, "torch_dtype").is_null())
    model.dtype = parsed.dtype;
  model.layers = parsed.dims.layers;
  model.hidden = parsed.dims.hidden;
  model.kv_heads = parsed.dims.kv_heads;
  model.head_size = parsed.dims.head_size;
  KVLANE_ASSIGN(model.vocabulary, get_integer(config, "vocab_size", 1, weights::kMaxSide));
  KVLANE_ASSIGN(model.context,
                get_integer(config, "max_position_embeddings", 1, kMaxContext, family->context));
  KVLANE_ASSIGN(const double epsilon, get_positive(config, "rms_norm_eps", 1e-6));
  model.norm_epsilon = static_cast<float>(epsilon);
  KVLANE_ASSIGN(model.rope, Rope::parse(config, model.head_size, model.context));
  KVLANE_ASSIGN(model.windows, read_windows(config, *family, model.layers));
  return model;
}

std::string Architecture::label() const {
  const std::int64_t window = std::ranges::min(windows);
  return fmt::format("{} with {} layers of width {}, {} tokens, RoPE {}, epsilon {}{}", family,
                     layers, hidden, vocabulary, rope.label(), norm_epsilon,
                     window == kMaxContext
                         ? ""
                         : fmt::format(", {} windows of {}{}", std::ranges::count(windows, window),
                                       window, pattern_of(windows)));
}

}  // namespace kvlane::model
