// From logits to a token, and to its log-probability.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <utility>
#include <vector>

namespace kvlane::server {

struct Sampling {
  double temperature = 1;  // 0: the likeliest.
  double top_p = 1;
  std::int64_t top_k = 0;  // 0: all.
  std::uint64_t seed = 0;
};

// By the model's own distribution, before temperature or any cut.
struct Scored {
  std::int64_t token = 0;
  float logprob = 0;
  std::vector<std::pair<std::int64_t, float>> top{};  // Likeliest first.
};

// The logits must be finite.
Scored score(std::span<const float> logits, std::int64_t token, std::int64_t top_count);

class Sampler {
 public:
  explicit Sampler(const Sampling& sampling) : sampling_(sampling), random_(sampling.seed) {}

  std::int64_t sample(std::span<const float> logits, std::span<const std::int64_t> banned);

 private:
  Sampling sampling_;
  std::mt19937_64 random_;
};

}  // namespace kvlane::server
