// A rank's real, tiny cache, with an allocator that reuses blocks at once, and its oracle.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "cache/local_cache.h"
#include "protocol/abilities.h"
#include "tests/simulation/schedule.h"

namespace kvlane::simulation {

inline constexpr std::int64_t kLayers = 2;
inline constexpr std::int64_t kPlanes = 2;

struct RankShape {
  std::int64_t kv_heads = 2;
  std::int64_t block_size = 2;
  DType dtype = DType::float32;  // Or bfloat16.
  std::int64_t tp_size = 1;
  std::int64_t stages = 1;
  std::int64_t tp_rank = 0;
  std::int64_t stage = 0;
  Share cp{};
  protocol::DirectWish direct{};
  protocol::Capacity capacity{};
  const char* locality = "here";
};

// A request's place in a cache, and what belongs there.
struct Region {
  std::uint64_t prompt = 0;
  TokenRange tokens{};
  std::vector<std::int64_t> blocks{};
  SharedScales scales{};
};

// Values and scales are such that every conversion is exact.
class SimulatedMemory {
 public:
  explicit SimulatedMemory(const RankShape& shape);

  [[nodiscard]] const std::shared_ptr<const LocalCache>& cache() const { return cache_; }
  [[nodiscard]] std::int64_t layers() const { return kLayers / shape_.stages; }
  [[nodiscard]] bool has_any(TokenRange tokens) const {
    return shape_.cp.local(tokens).size() != 0;
  }
  // Those of the region's blocks that hold its tokens before `end`.
  [[nodiscard]] std::vector<std::int64_t> blocks_before(const Region& region,
                                                        std::int64_t end) const;
  void change_scales(Schedule& schedule);

  // Its blocks hold no prompt's values.
  Region allocate(std::uint64_t prompt, TokenRange tokens);
  void free(const Region& region);
  void spoil(const Region& region);

  // Of one layer, and of the tokens before `end`.
  void compute(const Region& region, std::int64_t layer, std::int64_t end);
  [[nodiscard]] bool holds(const Region& region, std::int64_t layer) const;
  // Whether the writes since the last call, other than this class's own, stayed within the region.
  bool changed_only(const Region& region);

 private:
  // Calls `visit` with each element's offset and right value.
  void for_each(const Region& region, std::int64_t layer, const auto& visit) const;
  void store(std::size_t offset, float value);

  RankShape shape_;
  std::int64_t heads_;
  std::int64_t width_;
  std::vector<std::byte> bytes_;
  std::vector<std::byte> seen_;
  std::vector<std::int64_t> free_;
  std::shared_ptr<const LocalCache> cache_;
};

}  // namespace kvlane::simulation
