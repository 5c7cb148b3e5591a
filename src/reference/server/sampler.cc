#include "reference/server/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/activation.h"

namespace kvlane::server {
namespace {

// Keeps the `count` with the largest values, in order. Of equal ones the lower id comes first.
void keep_best(std::vector<std::int64_t>& tokens, std::span<const float> values,
               std::int64_t count) {
  count = std::min(count, std::ssize(tokens));
  std::ranges::partial_sort(tokens, tokens.begin() + count, {},
                            [&](std::int64_t token) { return std::pair(-values[token], token); });
  tokens.resize(count);
}

}  // namespace

Scored score(std::span<const float> logits, std::int64_t token, std::int64_t top_count) {
  std::vector<float> scratch(logits.begin(), logits.end());
  const float log_sum = softmax(scratch);
  Scored scored{token, logits[token] - log_sum};
  if (top_count == 0) return scored;
  std::vector<std::int64_t> best(logits.size());
  std::iota(best.begin(), best.end(), 0);
  keep_best(best, logits, top_count);
  for (const std::int64_t id : best) scored.top.emplace_back(id, logits[id] - log_sum);
  return scored;
}

std::int64_t Sampler::sample(std::span<const float> logits, std::span<const std::int64_t> banned) {
  std::vector<float> weights(logits.begin(), logits.end());
  for (const std::int64_t token : banned) weights[token] = std::numeric_limits<float>::lowest();
  const std::int64_t likeliest = std::ranges::max_element(weights) - weights.begin();
  if (sampling_.temperature < 1e-5) return likeliest;
  const float largest = weights[likeliest];
  for (float& weight : weights)
    weight = std::max(-1e4F, (weight - largest) / static_cast<float>(sampling_.temperature));
  softmax(weights);

  // Those below the floor can't be in the nucleus, so they needn't be sorted.
  const double floor =
      sampling_.top_k > 0 ? 0 : 0.5 * (1 - sampling_.top_p) / static_cast<double>(weights.size());
  std::vector<std::int64_t> candidates;
  for (std::int64_t token = 0; token < std::ssize(weights); ++token) {
    if (weights[token] > floor) candidates.push_back(token);
  }
  if (sampling_.top_k > 0 || sampling_.top_p < 1)
    keep_best(candidates, weights, sampling_.top_k > 0 ? sampling_.top_k : std::ssize(candidates));
  std::vector<double> sums;
  sums.reserve(candidates.size());
  for (const std::int64_t token : candidates)
    sums.push_back((sums.empty() ? 0 : sums.back()) + weights[token]);
  const double whole = sampling_.top_k > 0 || sampling_.top_p == 1 ? sums.back() : 1;
  const auto last = std::lower_bound(sums.begin(), sums.end() - 1, sampling_.top_p * whole);
  const double drawn = static_cast<double>(random_() >> 11) * 0x1p-53 * *last;
  return candidates[std::upper_bound(sums.begin(), last, drawn) - sums.begin()];
}

}  // namespace kvlane::server
