#include "reference/server/options.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include "core/error.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "io/file.h"

namespace kvlane::server {
namespace {

constexpr std::int64_t kMaxFileBytes = 1 << 20;
constexpr double kMaxSeconds = 7 * 24 * 3600;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a.substr(0, 64)) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(
          row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

Result<> assign(const Option& option, const toml::node& node, std::string& value) {
  if (!node.is_string()) return invalid("must be text, in quotes");
  const std::string& text = node.as_string()->get();
  if (!option.choices.empty() && std::ranges::count(option.choices, text) == 0)
    return invalid("is {}, but must be one of {}", quote(text), fmt::join(option.choices, ", "));
  value = text;
  return {};
}

Result<> assign(const Option& option, const toml::node& node, std::int64_t& value) {
  const auto number = node.value_exact<std::int64_t>();
  if (!number || *number < option.least || *number > option.most)
    return invalid("must be a whole number from {} to {}", option.least, option.most);
  value = *number;
  return {};
}

Result<> assign(const Option& option, const toml::node& node, std::optional<std::int64_t>& value) {
  return assign(option, node, value.emplace());
}

Result<> assign(const Option& /*option*/, const toml::node& node, double& value) {
  value = node.value_or(0.0);
  if (value > 0 && value <= kMaxSeconds) return {};
  return invalid("must be a number above 0 and at most {}", kMaxSeconds);
}

Result<> assign(const Option& /*option*/, const toml::node& node, bool& value) {
  if (!node.is_boolean()) return invalid("must be true or false");
  value = node.as_boolean()->get();
  return {};
}

Result<> assign(const Option& option, const toml::node& node, std::vector<std::string>& values) {
  values.clear();
  if (!node.is_array()) return assign(option, node, values.emplace_back());
  for (const toml::node& item : *node.as_array())
    KVLANE_TRY(assign(option, item, values.emplace_back()));
  return {};
}

Result<> set_key(Options& options, std::string_view key, const toml::node& node) {
  const auto rows = options_of(options);
  const auto nearest = std::ranges::min_element(
      rows, {}, [&](const Option& s) { return edit_distance(key, s.key); });
  if (nearest->key != key) {
    return invalid("unknown key {}; the nearest valid one is {}{}", quote(key), nearest->key,
                   node.is_table() ? ", and there are no sections" : "");
  }
  const auto assigned =
      std::visit([&](auto* value) { return assign(*nearest, node, *value); }, nearest->value);
  return assigned ? assigned : invalid("{} {}", key, assigned.error().message);
}

}  // namespace

std::vector<Option> options_of(Options& o) {
  std::vector<Option> all{
      {"role", &o.role, "What it does in hand-offs", {"prefill", "decode", "both"}},
      {"model", &o.model, "A Hugging Face model's folder, a shard file, or a folder of those"},
      {"served_model_name", &o.served_model_name, "The name that requests must give [any]"},
      {"host", &o.host, "For HTTP"},
      {"port", &o.port, "For HTTP; 0 takes a free one", {}, 0, 65535},
      {"api_key", &o.api_key, "That requests must bear [KVLANE_API_KEY, or none]"},
      {"update_key", &o.update_key, "Turns on updates, and guards them [KVLANE_UPDATE_KEY]"},
      {"max_body_bytes", &o.max_body_bytes, "Of a request", {}, 1, 1 << 30},
      {"idle_seconds", &o.idle_seconds, "For a client to send a request, or to read on"},
      {"drain_seconds", &o.drain_seconds, "For requests and offers to end after SIGTERM"},
      {"max_queued", &o.max_queued, "Sequences that may wait for cache blocks", {}, 0, 32768},
      {"tp", &o.tp, "Tensor-parallel ranks, all in this process", {}, 1, kMaxRanks},
      {"threads", &o.threads, "0: one a core, up to 8", {}, 0, kMaxThreads},
      {"quantization",
       &o.quantization,
       "Of the weights [as the checkpoint is]",
       {"fp8", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"}},
      {"execution", &o.execution, "Of FP8 weights", {"auto", "w8a8", "weight_only"}},
      {"kv_cache_dtype", &o.kv_cache_dtype,
       "auto (the model's), float32, bfloat16, float16, fp8, fp8_e5m2, ..."},
      {"block_size", &o.block_size, "Tokens in a block", {}, 1, 1 << 16},
      {"cache_tokens", &o.cache_tokens, "That the pool holds", {}, 2, 1 << 24},
      {"weights_version", &o.weights_version,
       "Must be equal on prefill and decode [a fingerprint]"},
      {"update_root", &o.update_root, "Turns on updates, also from folders under this one"},
      {"await_weights", &o.await_weights, "Starts without weights, for an update to bring"},
      {"on_hand_off_failure", &o.on_hand_off_failure, "What decode does", {"recompute", "fail"}},
      {"hand_off_timeout_seconds", &o.hand_off_timeout_seconds, "Of a pull"},
  };
  std::ranges::move(options_of(o.agent), std::back_inserter(all));
  return all;
}

Result<> Options::read(const std::string& file) {
  KVLANE_ASSIGN(const auto opened, File::open(file));
  KVLANE_TRY(check_range(opened.label() + ": its size", opened.size(), 0, kMaxFileBytes));
  KVLANE_ASSIGN(std::string text, opened.read_text(0, opened.size()));
  const auto place = [&](const toml::source_region& at) {
    return fmt::format("{}, line {}", opened.label(), at.begin.line);
  };
  try {
    const toml::table table = toml::parse(to_utf8(std::move(text)));
    for (const auto& [key, node] : table)
      KVLANE_TRY(within(place(key.source()), set_key(*this, key.str(), node)));
  } catch (const toml::parse_error& error) {
    return invalid("{}: {}", place(error.source()), printable(error.description()));
  }
  return {};
}

// A flag's text becomes the value that the file would have, or else stays text and is refused.
Result<> Options::set(std::string_view key, const std::vector<std::string>& values) {
  const auto rows = options_of(*this);
  const auto& target = std::ranges::find(rows, key, &Option::key)->value;
  const std::string& text = values.back();
  toml::array all;
  for (const std::string& value : values) all.push_back(value);
  if (std::holds_alternative<std::vector<std::string>*>(target)) return set_key(*this, key, all);
  if (!std::holds_alternative<std::string*>(target)) {
    double real = 0;
    if (const auto whole = parse_integer<std::int64_t>(text))
      return set_key(*this, key, toml::value(*whole));
    if (text == "true" || text == "false") return set_key(*this, key, toml::value(text == "true"));
    if (std::from_chars(text.data(), text.data() + text.size(), real).ptr ==
        text.data() + text.size())
      return set_key(*this, key, toml::value(real));
  }
  return set_key(*this, key, all.back());
}

}  // namespace kvlane::server
