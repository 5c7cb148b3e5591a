// Copying blocks between two caches of one process.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "kvlane/cache.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

// Arrays that share block indices, such as K, V and their scales. An entry may be absent if it is
// absent on the other side too.
using TensorTuple = std::vector<std::optional<TensorView>>;

// One array or a tuple. An array that meets a tuple is read as its members stacked on axis 0.
using BlockArrays = std::variant<TensorView, TensorTuple>;

// The axis that counts blocks on each side; a negative one counts from the end. It is always the
// members' axis, so a stacked array's own block axis is one higher.
struct BlockAxis {
  BlockAxis(int both = 0) : src(both), dst(both) {}
  BlockAxis(int src_axis, int dst_axis) : src(src_axis), dst(dst_axis) {}

  int src;
  int dst;
};

struct BlockCopyOptions {
  BlockAxis block_axis{};
  int threads = 0;  // At most this many, the caller's included. 0: one a core, up to 8.
  After after{};    // With a GPU, the copy runs in that stream, also if there is an event.
};

// Copies block src_block_indices[i] onto block dst_block_indices[i], as bytes and with no
// temporary. An error is found before anything is written. Safe to call from several threads.
// Within a GPU it returns once the copy is queued, and otherwise once it is done.
Result<> insert_blocks_to_device(const BlockArrays& src_cache, const BlockArrays& dst_cache,
                                 std::span<const std::int64_t> src_block_indices,
                                 std::span<const std::int64_t> dst_block_indices,
                                 const BlockCopyOptions& options = {});

// The same copy, under the name that engines use for the other direction.
Result<> swap_out_blocks_to_host(const BlockArrays& src_cache, const BlockArrays& dst_cache,
                                 std::span<const std::int64_t> src_block_indices,
                                 std::span<const std::int64_t> dst_block_indices,
                                 const BlockCopyOptions& options = {});

// The same for every plane of two caches, whose planes, scales and groups of layers must be alike.
// There is a list of blocks for each group. `options.block_axis` must be left alone.
Result<> insert_blocks_to_device(const Cache& src_cache, const Cache& dst_cache,
                                 const BlockTables& src_block_indices,
                                 const BlockTables& dst_block_indices,
                                 const BlockCopyOptions& options = {});
Result<> swap_out_blocks_to_host(const Cache& src_cache, const Cache& dst_cache,
                                 const BlockTables& src_block_indices,
                                 const BlockTables& dst_block_indices,
                                 const BlockCopyOptions& options = {});

}  // namespace kvlane
