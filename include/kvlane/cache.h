#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

enum class Role : std::uint8_t {
  unstated,  // It is told from the plane's shape.
  values,
  scales,  // Those of an FP8 plane before it, for each token.
};

// One of a layer's arrays, such as K or V.
struct Plane {
  // [block, token, head, dim], with any strides. With a packing it may lack the token axis, or that
  // and the head axis, and is then copied by whole blocks.
  TensorView array{};
  // What the array holds, if it is stored as another type, as FP8 often is as uint8.
  std::optional<DType> dtype{};
  // Names a format inside each head that kvlane can't read. It must be equal on both sides.
  std::string packing{};
  std::optional<std::int64_t> kv_heads{};  // Its own heads in the whole model. Unset: by its group.
  Role role = Role::unstated;
};

using Layer = std::vector<Plane>;

// Layers that share a block table.
struct Group {
  std::vector<std::int64_t> layers{};  // Indices into this cache's layers.
  // Only a request's last `window` tokens are offered and pulled. Unset: all.
  std::optional<std::int64_t> window{};
  // In tokens, for a group in which no plane has a token axis. Unset, such a group holds a state:
  // one block for each request, whatever its length.
  std::optional<std::int64_t> block_size{};
  std::optional<std::int64_t> kv_heads{};  // Unset: the cache's.
  // The window doesn't slide: it holds the tokens from the last multiple of `window` on.
  bool chunked = false;
  // Context parallelism deals its tokens. Otherwise those ranks count as further TP ranks for it,
  // as they always do for a state.
  bool dealt = true;
  // A pull's skip_tokens apply to it. They must not, if the engine's prefix cache leaves it out.
  bool skips = true;
};

// A plane's scale, where real = stored * scale: one value, or one for each of this rank's heads.
struct Scale {
  Scale(float value = 1) : values{value} {}
  Scale(std::vector<float> per_head) : values(std::move(per_head)) {}

  std::vector<float> values;
};

// By layer, then by plane. All are 1 if it is empty, and so are those of a layer that is.
using Scales = std::vector<std::vector<Scale>>;

struct CacheOptions {
  std::string model{};  // Any label. It must be equal on both sides.
  // The whole model's KV heads, split evenly over the ranks, or repeated where ranks outnumber
  // them. Unset: every rank holds all heads.
  std::optional<std::int64_t> kv_heads{};
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  std::int64_t first_layer = 0;                // Of this pipeline stage.
  std::optional<std::int64_t> total_layers{};  // Unset: this stage is the last.
  Scales scales{};
  std::vector<Group> groups{};  // Each layer is in exactly one. Empty: all form one.
  // Context parallelism: token t is on the rank (t / cp_interleave) % cp_size. A rank's blocks hold
  // only its own tokens, without gaps. Numbers of tokens still count those of all ranks.
  std::int64_t cp_rank = 0;
  std::int64_t cp_size = 1;
  std::int64_t cp_interleave = 1;
};

// A request's blocks from token 0: one list, or one for each group. It owns neither.
struct BlockTables {
  template <std::convertible_to<std::span<const std::int64_t>> List = std::vector<std::int64_t>>
  BlockTables(const List& blocks = {}) : groups{std::span<const std::int64_t>(blocks)} {}
  BlockTables(const std::vector<std::vector<std::int64_t>>& lists)
      : groups(lists.begin(), lists.end()) {}

  std::vector<std::span<const std::int64_t>> groups;
};

struct LocalCache;

// One rank's paged KV cache, described once. It doesn't own the arrays, which must outlive every
// agent that uses it. Copies are cheap, and are the same cache.
class Cache {
 public:
  static Result<Cache> create(const std::vector<Layer>& layers, const CacheOptions& options = {});

  // Both are those of the first layer's group.
  [[nodiscard]] std::int64_t num_blocks() const;
  [[nodiscard]] std::int64_t block_size() const;  // In tokens; 0 for a state.

  // For offers and pulls from now on; those in flight keep theirs. Safe to call from any thread.
  Result<> set_scales(const Scales& scales);

 private:
  friend class Agent;
  friend struct LocalCache;
  explicit Cache(std::shared_ptr<const LocalCache> local) : local_(std::move(local)) {}

  std::shared_ptr<const LocalCache> local_;
};

}  // namespace kvlane
