// What a rank tells its peers about its cache: no address, and nothing that grows with the pool.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cache/tokens.h"
#include "core/float_format.h"
#include "core/limits.h"
#include "kvlane/cache.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

inline constexpr std::int64_t kMaxPlanes = 8;                          // In a layer.
inline constexpr std::int64_t kMaxTokenBytes = std::int64_t{1} << 30;  // Over all layers.

// As users and the wire spell each Role.
inline constexpr auto kRoleNames = std::to_array<std::string_view>({"", "values", "scales"});

Result<> check_share(const Share& share);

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
  bool chunked = false;              // As a Group's.
  bool dealt = false;                // This rank has only its share of the tokens.
  Role role = Role::unstated;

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
  Share cp{};

  // Fails unless the numbers fit each other and the limits. All else relies on it.
  Result<> check() const;
  // The part of that which doesn't need the layers.
  Result<> check_ranks() const;

  [[nodiscard]] std::int64_t end_layer() const { return first_layer + std::ssize(layers); }
  // By its number in the whole model.
  [[nodiscard]] const std::vector<PlaneDescription>& layer(std::int64_t number) const {
    return layers[number - first_layer];
  }
  [[nodiscard]] Share share(const PlaneDescription& plane) const {
    return plane.dealt ? cp : Share();
  }
  // Of the ranks over which the plane's heads are split. Without a plane: of all in the stage.
  [[nodiscard]] std::int64_t ranks(const PlaneDescription& plane = {}) const {
    return plane.dealt ? tp_size : tp_size * cp.size;
  }
  [[nodiscard]] std::int64_t rank(const PlaneDescription& plane = {}) const {
    return plane.dealt ? tp_rank : tp_rank * cp.size + cp.rank;
  }
  // How many ranks, which are neighbours, hold each of the plane's heads.
  [[nodiscard]] std::int64_t replicas(const PlaneDescription& plane) const {
    return ranks(plane) * plane.heads / plane.total_heads;
  }
  [[nodiscard]] std::int64_t first_head(const PlaneDescription& plane) const {
    return rank(plane) / replicas(plane) * plane.heads;
  }

  friend bool operator==(const CacheDescription&, const CacheDescription&) = default;
};

}  // namespace kvlane
