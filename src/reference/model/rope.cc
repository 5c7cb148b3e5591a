#include "reference/model/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::model {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Every variant slows some frequencies by `factor`. They differ in which, and by how much of it.
struct Scaling {
  double factor = 1;
  double gain = 1;
  double context = 0;
  std::function<double(double index, double frequency)> slowed = [](double, double) { return 1; };
};

struct Base {
  double theta;
  double head_size;
  double context;
  const Json& config;
};

// The config's own key overrides the section's.
Result<double> get_trained(const Json& section, const Base& base) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return get_positive(field(base.config, kKey).is_null() ? section : base.config, kKey,
                      base.context);
}

// 0 counts as absent.
Result<double> get_nonzero(const Json& section, std::string_view key, double fallback) {
  return field(section, key) == 0 ? fallback : get_positive(section, key, fallback);
}

Result<Scaling> llama3(const Json& section, const Base& base) {
  KVLANE_ASSIGN(const double factor, get_positive(section, "factor"));
  KVLANE_ASSIGN(const double low, get_positive(section, "low_freq_factor"));
  KVLANE_ASSIGN(const double high, get_positive(section, "high_freq_factor"));
  KVLANE_ASSIGN(const double trained, get_trained(section, base));
  return Scaling{.factor = factor, .slowed = [=](double /*index*/, double frequency) {
                   const double turns = trained * frequency / kTurn;
                   return turns <= low ? 1 : turns >= high ? 0 : (high - turns) / (high - low);
                 }};
}

Result<Scaling> yarn(const Json& section, const Base& base) {
  KVLANE_ASSIGN(const double trained, get_trained(section, base));
  KVLANE_ASSIGN(const double factor, get_positive(section, "factor", base.context / trained));
  KVLANE_ASSIGN(const double fast, get_nonzero(section, "beta_fast", 32));
  KVLANE_ASSIGN(const double slow, get_nonzero(section, "beta_slow", 1));
  // Null turns it off, which an absent key doesn't.
  KVLANE_ASSIGN(const bool truncate, get_flag(section, "truncate", !section.contains("truncate")));

  const auto gain_for = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(1.0, factor));
  };
  KVLANE_ASSIGN(const double some, get_nonzero(section, "mscale", 0));
  KVLANE_ASSIGN(const double all, get_nonzero(section, "mscale_all_dim", 0));
  KVLANE_ASSIGN(const double gain,
                get_positive(section, "attention_factor",
                             some != 0 && all != 0 ? gain_for(some) / gain_for(all) : gain_for(1)));

  // The index of the frequency that makes that many turns in the trained context.
  const auto index_of = [&](double turns) {
    return base.head_size * std::log(trained / (turns * kTurn)) / (2 * std::log(base.theta));
  };
  const double first = std::max(0.0, truncate ? std::floor(index_of(fast)) : index_of(fast));
  const double last =
      std::min(base.head_size - 1, truncate ? std::ceil(index_of(slow)) : index_of(slow));
  return Scaling{factor, gain, trained * factor, [=](double index, double /*frequency*/) {
                   return std::clamp((index - first) / (last == first ? 0.001 : last - first), 0.0,
                                     1.0);
                 }};
}

Result<Scaling> read_scaling(const Json& section, const Base& base) {
  KVLANE_ASSIGN(const std::string older, get_text(section, "type", "default"));
  KVLANE_ASSIGN(const std::string type, get_text(section, "rope_type", older));
  // Dynamic scaling begins only past the context, where no request is let.
  if (type == "default" || type == "dynamic") return Scaling{};
  if (type == "llama3") return llama3(section, base);
  if (type == "yarn") return yarn(section, base);
  if (type != "linear") {
    return fail(ErrorKind::unsupported,
                "rope_type {} is not supported; default, linear, dynamic, llama3 and yarn are",
                quote(type));
  }
  KVLANE_ASSIGN(const double factor, get_positive(section, "factor"));
  return Scaling{.factor = factor};
}

}  // namespace

Result<Rope> Rope::parse(const Json& config, std::int64_t head_size, std::int64_t& context) {
  const char* key = field(config, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const Json& section = field(config, key);
  if (!section.empty() && !section.is_object())
    return invalid("{} must be an object, not {}", key, excerpt(section));
  for (const char* kind : {"full_attention", "sliding_attention"}) {
    if (section.contains(kind))
      return fail(ErrorKind::unsupported, "{} for each kind of layer is not supported", key);
  }
  for (const Json* place : {&config, &section}) {
    KVLANE_ASSIGN(const double share, get_positive(*place, "partial_rotary_factor", 1));
    if (share != 1 || head_size % 2 != 0)
      return fail(ErrorKind::unsupported,
                  "partial_rotary_factor and odd head sizes are not supported");
  }
  KVLANE_ASSIGN(const double outer_theta, get_positive(config, "rope_theta", 10000));
  KVLANE_ASSIGN(const double theta, within(key, get_positive(section, "rope_theta", outer_theta)));
  const Base base{theta, static_cast<double>(head_size), static_cast<double>(context), config};
  KVLANE_ASSIGN(const Scaling scaling, within(key, read_scaling(section, base)));

  Rope rope;
  rope.gain_ = static_cast<float>(scaling.gain);
  for (std::int64_t pair = 0; pair < head_size / 2; ++pair) {
    const auto index = static_cast<double>(pair);
    const double frequency = std::pow(theta, -2 * index / base.head_size);
    rope.frequencies_.push_back(static_cast<float>(
        std::lerp(frequency, frequency / scaling.factor, scaling.slowed(index, frequency))));
  }
  context = static_cast<std::int64_t>(std::clamp(scaling.context, base.context, 0x1p30));
  return rope;
}

void Rope::angles_at(std::int64_t position, std::span<float> angles) const {
  for (std::size_t i = 0; i < frequencies_.size(); ++i) {
    const float angle = static_cast<float>(position) * frequencies_[i];
    angles[i] = std::cos(angle) * gain_;
    angles[i + frequencies_.size()] = std::sin(angle) * gain_;
  }
}

void Rope::rotate(std::span<const float> angles, float* head) {
  const std::size_t half = angles.size() / 2;
  for (std::size_t i = 0; i < half; ++i) {
    const float first = head[i];
    const float second = head[i + half];
    head[i] = first * angles[i] - second * angles[i + half];
    head[i + half] = second * angles[i] + first * angles[i + half];
  }
}

std::string Rope::label() const {
  double logs = 0;
  for (const float frequency : frequencies_) logs -= std::log(frequency);
  return fmt::format("{:.5g}/{:.5g}", logs, gain_);
}

}  // namespace kvlane::model
