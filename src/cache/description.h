// What a rank tells its peers about its cache: no address, and nothing that grows with the pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/float_format.h"
#include "core/limits.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

inline constexpr std::int64_t kMaxPlanes = 8;                          // In a layer.
inline constexpr std::int64_t kMaxTokenBytes = std::int64_t{1} << 30;  // Over all layers.
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;      // In a request, or a block.

struct TokenRange {
  // Those among the last `window`.
  [[nodiscard]] TokenRange last(std::int64_t window) const {
    return {std::max(begin, end - window), end};
  }
  [[nodiscard]] std::int64_t size() const { return end - begin; }
  friend bool operator==(const TokenRange&, const TokenRange&) = default;

  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// How a plane lies beside the one before it, as V does beside K.
enum class Pairing : std::uint8_t {
  none,
  twin,         // Same shape, dtype and strides, so the two can be walked as one array.
  interleaved,  // Twins whose bytes alternate within a block.
};

struct PlaneDescription {
  DType dtype = DType::uint8;
  std::string packing{};
  std::int64_t total_heads = 1;  // In the whole model.
  std::int64_t heads = 1;        // On this rank.
  std::int64_t head_size = 1;    // In elements.
  Pairing pairing = Pairing::none;
  std::int64_t block_size = 1;       // In tokens. A state's is kMaxTokens.
  bool whole_blocks = false;         // It has no token axis.
  std::int64_t window = kMaxTokens;  // How many of a request's last tokens it keeps.

  // The tokens that are copied as one.
  [[nodiscard]] std::int64_t unit_tokens() const { return whole_blocks ? block_size : 1; }
  [[nodiscard]] bool is_convertible() const { return packing.empty() && float_format(dtype); }
  [[nodiscard]] bool has_shape_of(const PlaneDescription& other) const;
  [[nodiscard]] std::int64_t head_bytes() const { return head_size * element_bytes(dtype); }
  friend bool operator==(const PlaneDescription&, const PlaneDescription&) = default;
};

struct CacheDescription {
  std::string model{};
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  std::int64_t first_layer = 0;
  std::int64_t total_layers = 1;
  std::vector<std::vector<PlaneDescription>> layers{};

  // Fails unless the numbers fit each other and the limits. All else relies on it.
  Result<> check() const;

  [[nodiscard]] std::int64_t end_layer() const { return first_layer + std::ssize(layers); }
  // By its number in the whole model.
  [[nodiscard]] const std::vector<PlaneDescription>& layer(std::int64_t number) const {
    return layers[number - first_layer];
  }
  // How many ranks, which are neighbours, hold each of the plane's heads.
  [[nodiscard]] std::int64_t replicas(const PlaneDescription& plane) const {
    return tp_size * plane.heads / plane.total_heads;
  }
  [[nodiscard]] std::int64_t first_head(const PlaneDescription& plane) const {
    return tp_rank / replicas(plane) * plane.heads;
  }

  friend bool operator==(const CacheDescription&, const CacheDescription&) = default;
};

}  // namespace kvlane
