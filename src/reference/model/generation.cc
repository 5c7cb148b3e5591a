#include "reference/model/generation.h"

#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::model {
namespace {

constexpr std::int64_t kMaxToken = std::int64_t{1} << 30;

void warn_of_settings(const Json& settings, const std::string& label) {
  // Each with the value that leaves an answer as the server gives it.
  static const Json neutral = Json::parse(R"({
      "do_sample": true, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "top_h": null,
      "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "num_return_sequences": 1,
      "repetition_penalty": 1, "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0,
      "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null,
      "max_length": null, "max_new_tokens": null, "min_length": 0, "min_new_tokens": 0,
      "max_time": null, "stop_strings": null, "num_beams": 1, "num_beam_groups": 1,
      "penalty_alpha": 0, "dola_layers": null, "guidance_scale": 1, "token_healing": false,
      "bad_words_ids": null, "force_words_ids": null, "constraints": null, "sequence_bias": null,
      "suppress_tokens": null, "begin_suppress_tokens": null, "forced_bos_token_id": null,
      "forced_eos_token_id": null, "watermarking_config": null})");
  std::vector<std::string> keys;
  for (const auto& [key, value] : neutral.items()) {
    if (!field(settings, key).empty() && field(settings, key) != value) keys.push_back(key);
  }
  if (keys.empty()) return;
  log(LogLevel::warning,
      "{} sets {}, which the server doesn't apply; only a request's fields count", label,
      fmt::join(keys, ", "));
}

Result<std::vector<std::int64_t>> to_tokens(const Json& ids, std::int64_t vocabulary) {
  std::vector<std::int64_t> tokens;
  for (const Json& id : ids.is_array() || ids.is_null() ? ids : Json::array({ids})) {
    KVLANE_ASSIGN(const std::int64_t token, to_integer(id, "eos_token_id", -1, kMaxToken));
    if (token >= 0 && token < vocabulary) tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

Result<std::vector<std::int64_t>> read_end_tokens(const std::filesystem::path& folder,
                                                  const Json& config, std::int64_t vocabulary) {
  const auto file = folder / "generation_config.json";
  if (is_present(file)) {
    KVLANE_ASSIGN(const Json generation, read_object(file));
    const std::string label = printable(file.native());
    warn_of_settings(generation, label);
    const Json& ids = field(generation, "eos_token_id");
    if (!ids.is_null()) return within(label, to_tokens(ids, vocabulary));
  } else {
    warn_of_settings(config, "config.json");
    // transformers' default for these families.
    const Json& family = field(config, "model_type");
    if (!config.contains("eos_token_id") && (family == "llama" || family == "mistral"))
      return to_tokens(2, vocabulary);
  }
  return within("config.json", to_tokens(field(config, "eos_token_id"), vocabulary));
}

}  // namespace kvlane::model
