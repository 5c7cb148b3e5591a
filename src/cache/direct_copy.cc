#include "cache/direct_copy.h"

#include <algorithm>
#include <array>

#include "core/thread_pool.h"

namespace kvlane {
namespace {

// A thread's share at a time. Waking a thread costs about as much as copying that.
constexpr std::int64_t kSliceBytes = 256 << 10;
// Converted values pass through a buffer that stays in the core's own cache.
constexpr std::int64_t kBufferBytes = 32 << 10;

void copy_slice(CachePayload from, CachePayload to, std::int64_t begin, std::int64_t end) {
  const Selection& payload = to.selection;
  if (!from.selection.converts() && !payload.converts()) {
    return copy(from.selection.walks_over(from.cache, begin, end - begin),
                payload.walks_over(to.cache, begin, end - begin),
                begin - payload.start(payload.portion_at(begin)), end - begin,
                stores_for(payload.bytes()));
  }
  alignas(64) std::array<std::byte, kBufferBytes> buffer;
  while (begin < end) {
    const auto bytes =
        std::span(buffer).first(payload.align(std::min(end, begin + kBufferBytes)) - begin);
    from.selection.transfer(Direction::gather, from.cache, begin, bytes);
    payload.transfer(Direction::scatter, to.cache, begin, bytes);
    begin += std::ssize(bytes);
  }
}

}  // namespace

void copy_range(CachePayload from, CachePayload to, std::int64_t offset, std::int64_t bytes) {
  static const int threads = default_threads();
  const auto edge = [&](std::int64_t slice) {
    return to.selection.align(offset + std::min(bytes, slice * kSliceBytes));
  };
  parallel_for(divide_up(bytes, kSliceBytes), threads,
               [&](std::int64_t slice) { copy_slice(from, to, edge(slice), edge(slice + 1)); });
}

void for_each_run(
    CachePayload from, CachePayload to, std::int64_t offset, std::int64_t bytes,
    const std::function<void(const std::byte* from, std::byte* to, std::int64_t bytes)>& visit) {
  const std::vector<Walk> src_walks = from.selection.walks_over(from.cache, offset, bytes);
  const std::vector<Walk> dst_walks = to.selection.walks_over(to.cache, offset, bytes);
  const std::int64_t skipped = offset - to.selection.start(to.selection.portion_at(offset));
  Cursor src(src_walks, skipped);
  Cursor dst(dst_walks, skipped);
  while (bytes > 0) {
    const std::byte* source = src.data();
    std::byte* target = dst.data();
    std::int64_t length = 0;
    while (length < bytes && src.data() == source + length && dst.data() == target + length) {
      const std::int64_t step = std::min({src.contiguous(), dst.contiguous(), bytes - length});
      src.advance(step);
      dst.advance(step);
      length += step;
    }
    visit(source, target, length);
    bytes -= length;
  }
}

std::int64_t mean_run_bytes(const Plan& plan, const LocalCache& from, const LocalCache& to) {
  std::int64_t bytes = 0;
  std::int64_t runs = 0;
  for (const Portion& portion : plan.portions) {
    const Tile source = tile_of(from, portion, portion.tile_units);
    const Tile target = tile_of(to, portion, portion.tile_units);
    bytes += target.bytes;
    runs += std::max(source.bytes / source.run_bytes, target.bytes / target.run_bytes);
  }
  return bytes / std::max<std::int64_t>(1, runs);
}

}  // namespace kvlane
