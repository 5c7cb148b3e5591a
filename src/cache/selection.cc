#include "cache/selection.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/thread_pool.h"
#include "kernels/cuda/moves.h"

namespace kvlane {
namespace {

constexpr std::int64_t kConvertedSliceBytes = 64 << 10;
constexpr std::int64_t kWidestBytes = 8;  // Of an element.

// Conversion is bound by arithmetic and not by memory, so other cores help. `convert` gets a
// slice's place, its bytes and its seed, and returns its checksum.
Checksum sum_slices(std::span<std::byte> chunk, std::uint64_t seed, const auto& convert) {
  static const int threads = std::min(default_threads(), 4);
  std::vector<Checksum> sums(divide_up(std::ssize(chunk), kConvertedSliceBytes));
  parallel_for(std::ssize(sums), threads, [&](std::int64_t index) {
    const std::int64_t at = index * kConvertedSliceBytes;
    sums[index] =
        convert(at, chunk.subspan(at, std::min(kConvertedSliceBytes, std::ssize(chunk) - at)),
                seed_at(seed, at));
  });
  return std::accumulate(sums.begin(), sums.end(), Checksum());
}

// `tiles` tiles that each hold `tile_length` units, starting with unit `begin`.
Walk walk_tiles(const LocalCache& cache, const Tables& tables, const Portion& portion,
                std::int64_t begin, std::int64_t tile_length, std::int64_t tiles) {
  const CacheDescription& description = cache.description;
  const View& view = cache.view(portion.layer, portion.first_plane);
  const std::int64_t unit_stride = view.axes[kTokenAxis].stride_bytes;
  const std::int64_t head =
      portion.first_head - description.first_head(portion.plane_in(description));

  return {.base = view.data + (head * view.axes[kHeadAxis].stride_bytes +
                               begin % portion.tile_units * unit_stride),
          .blocks = tables[cache.group_of[portion.layer - description.first_layer]].data(),
          .block_stride_bytes = view.axes[kBlockAxis].stride_bytes,
          .tiles_per_block = view.axes[kTokenAxis].count / portion.tile_units,
          .tile_stride_bytes = portion.tile_units * unit_stride,
          .first_tile = begin / portion.tile_units,
          .tiles = tiles,
          .tile = tile_of(cache, portion, tile_length)};
}

// For a walk whose tiles have that many elements.
ScalingPattern pattern_of(const Portion& portion, std::int64_t head_size,
                          std::int64_t tile_elements, std::span<const Scaling> scalings) {
  const std::array counts{portion.planes,
                          tile_elements / (portion.planes * portion.heads * head_size),
                          portion.heads, head_size};
  ScalingPattern pattern{
      scalings, {.count = portion.planes}, {.count = std::ssize(scalings) / portion.planes}};
  std::int64_t step = 1;
  for (const TileAxis axis : std::views::reverse(portion.order)) {
    if (axis == TileAxis::plane) pattern.outer.step = step;
    if (axis == TileAxis::head) pattern.inner.step = step;
    step *= counts[static_cast<std::size_t>(axis)];
  }
  return pattern;
}

}  // namespace

Selection::Selection(std::shared_ptr<const Plan> plan, const LocalCache& cache, SharedTables blocks,
                     TokenRange tokens, Conversion conversion)
    : plan_(std::move(plan)),
      blocks_(std::move(blocks)),
      tokens_(tokens),
      conversion_(std::move(conversion)),
      redeals_(redeal(*plan_, cache, *blocks_, tokens)) {
  starts_.reserve(plan_->portions.size() + 1);
  starts_.push_back(0);
  for (std::size_t i = 0; i < plan_->portions.size(); ++i)
    starts_.push_back(starts_.back() + units_of(i).size() * plan_->portions[i].unit_bytes);
}

TokenRange Selection::tokens() const {
  return tokens_.unless_skipping(std::ranges::none_of(plan_->portions, &Portion::unskipped));
}

TokenRange Selection::units_of(std::size_t portion) const {
  if (const Redeal* dealt = redeal_of(portion)) return dealt->units;
  const Portion& of = plan_->portions[portion];
  return of.to.local(of.kept(tokens_)).in_pieces(of.unit_tokens);
}

std::size_t Selection::portion_at(std::int64_t offset) const {
  return std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
}

std::int64_t Selection::end_before(std::size_t portion, std::int64_t token) const {
  const Portion& of = plan_->portions[portion];
  const TokenRange units = units_of(portion);
  const Redeal* dealt = redeal_of(portion);
  const std::int64_t whole = dealt != nullptr ? dealt->units_before(of, token)
                                              : of.to.count_before(token) / of.unit_tokens;
  if (whole >= units.end || token > kMaxTokens) return starts_[portion + 1];
  return starts_[portion] +
         std::max<std::int64_t>(0, whole - whole % of.tile_units - units.begin) * of.unit_bytes;
}

std::int64_t Selection::align(std::int64_t offset) const {
  if (offset == bytes()) return offset;
  const std::size_t portion = portion_at(offset);
  return offset - (offset - starts_[portion]) % element_bytes(plan_->portions[portion].dtype);
}

void Selection::add_walks(const LocalCache& cache, std::size_t portion,
                          std::vector<Walk>& walks) const {
  const Portion& of = plan_->portions[portion];
  const TokenRange units = units_of(portion);
  for (std::int64_t unit = units.begin; unit < units.end;) {
    const std::int64_t left = units.end - unit;
    const std::int64_t length = std::min(left, of.tile_units - unit % of.tile_units);
    const std::int64_t tiles = length == of.tile_units ? left / length : 1;
    Walk& walk = walks.emplace_back(walk_tiles(cache, *blocks_, of, unit, length, tiles));
    if (const Redeal* dealt = redeal_of(portion)) {
      walk.blocks = dealt->places.data();
      walk.block_stride_bytes = dealt->step_bytes;
      walk.tiles_per_block = 1;
    }
    unit += tiles * length;
  }
}

std::vector<Walk> Selection::walks_over(const LocalCache& cache, std::int64_t offset,
                                        std::int64_t bytes) const {
  std::vector<Walk> walks;
  for (std::size_t portion = portion_at(offset); starts_[portion] < offset + bytes; ++portion)
    add_walks(cache, portion, walks);
  return walks;
}

Checksum Selection::gather(const LocalCache& cache, std::int64_t offset, std::span<std::byte> chunk,
                           std::uint64_t seed, Stores stores) const {
  if (conversion_.empty()) {
    return kvlane::gather(walks_over(cache, offset, std::ssize(chunk)),
                          offset - starts_[portion_at(offset)], chunk, seed, stores);
  }
  // A slice is converted within its core's own cache, and then copied out as any chunk is.
  return sum_slices(chunk, seed, [&](std::int64_t at, std::span<std::byte> slice, auto own_seed) {
    alignas(64) std::array<std::byte, kConvertedSliceBytes + 2 * kWidestBytes> converted;
    const std::int64_t from = align(offset + at);
    const std::int64_t to =
        align(offset + std::min(std::ssize(chunk), at + std::ssize(slice) + kWidestBytes - 1));
    const Walk flat = Walk::flat(std::span(converted).first(to - from));
    transfer(Direction::gather, cache, from, std::span(converted).first(to - from));
    return kvlane::gather({&flat, 1}, offset + at - from, slice, own_seed, stores);
  });
}

Checksum Selection::scatter(const LocalCache& cache, std::int64_t offset,
                            std::span<const std::byte> chunk, std::uint64_t seed,
                            Stores stores) const {
  if (conversion_.empty()) {
    return kvlane::scatter(chunk, walks_over(cache, offset, std::ssize(chunk)),
                           offset - starts_[portion_at(offset)], seed, stores);
  }
  const std::span dense(const_cast<std::byte*>(chunk.data()), chunk.size());
  return sum_slices(dense, seed, [&](std::int64_t at, std::span<std::byte> slice, auto own_seed) {
    const std::int64_t from = align(offset + at);
    const std::int64_t to = align(offset + at + std::ssize(slice));
    transfer(Direction::scatter, cache, from, dense.subspan(from - offset, to - from));
    return checksum(slice, own_seed);
  });
}

void Selection::transfer(Direction direction, const LocalCache& cache, std::int64_t offset,
                         std::span<std::byte> chunk) const {
  if (conversion_.empty()) {
    return copy_dense(direction, walks_over(cache, offset, std::ssize(chunk)),
                      offset - starts_[portion_at(offset)], chunk);
  }
  std::byte* next = chunk.data();
  for (const Piece& piece : pieces(cache, {offset, std::ssize(chunk)})) {
    const std::span dense(std::exchange(next, next + piece.bytes), piece.bytes);
    if (piece.pattern.scalings.empty()) {
      copy_dense(direction, {&piece.walk, 1}, piece.first * element_bytes(piece.from), dense);
    } else {
      recode(direction, piece.walk, piece.first, piece.count, dense.data(), piece.from, piece.to,
             piece.pattern);
    }
  }
}

void Selection::add_moves(Direction direction, const LocalCache& cache, std::int64_t offset,
                          std::span<std::byte> chunk, cuda::Moves& moves) const {
  std::byte* next = chunk.data();
  for (const auto& [walk, first, count, bytes, from, to, pattern] :
       pieces(cache, {offset, std::ssize(chunk)})) {
    const std::span dense(std::exchange(next, next + bytes), bytes);
    const Walk flat = Walk::flat(dense);
    if (pattern.scalings.empty()) {
      moves.copy_dense(direction, {&walk, 1}, first * element_bytes(from), dense);
    } else if (direction == Direction::gather) {
      moves.recode({walk, first, from}, {flat, 0, to}, count, pattern);
    } else {
      moves.recode({flat, 0, from}, {walk, first, to}, count, pattern);
    }
  }
}

// The two sides' pieces match, since the plan sets the tiles, and at most one of a pair converts.
void Selection::add_moves(const LocalCache& there, const Selection& source, const LocalCache& cache,
                          PayloadRange range, cuda::Moves& moves) const {
  const std::vector<Piece> sources = source.pieces(there, range);
  for (std::size_t i = 0; const Piece& dst : pieces(cache, range)) {
    const Piece& src = sources[i++];
    const ScalingPattern& pattern = src.pattern.scalings.empty() ? dst.pattern : src.pattern;
    if (pattern.scalings.empty()) {
      const std::int64_t offset = dst.first * element_bytes(dst.to);
      moves.copy({&src.walk, 1}, offset, {&dst.walk, 1}, offset, dst.bytes);
    } else {
      moves.recode({src.walk, src.first, src.from}, {dst.walk, dst.first, dst.to}, dst.count,
                   pattern);
    }
  }
}

std::vector<Selection::Piece> Selection::pieces(const LocalCache& cache, PayloadRange range) const {
  std::vector<Piece> found;
  std::vector<Walk> walks;
  for (std::size_t portion = portion_at(range.offset); range.bytes != 0; ++portion) {
    const Portion& of = plan_->portions[portion];
    const PlaneDescription& plane = of.plane_in(cache.description);
    const bool copies = conversion_.empty() || conversion_[portion].scalings.empty();
    const std::int64_t wire = element_bytes(of.dtype);
    const std::int64_t stored = element_bytes(plane.dtype);
    std::int64_t first = std::max<std::int64_t>(0, range.offset - starts_[portion]) / wire;
    walks.clear();
    add_walks(cache, portion, walks);
    for (const Walk& walk : walks) {
      const std::int64_t elements = walk.bytes() / stored;
      const std::int64_t count = std::clamp<std::int64_t>(elements - first, 0, range.bytes / wire);
      Piece piece{walk, first, count, count * wire, of.dtype, of.dtype, {}};
      if (!copies) {
        piece.from = conversion_[portion].from;
        piece.to = conversion_[portion].to;
        piece.pattern = pattern_of(of, plane.head_size, walk.tile.bytes / stored,
                                   conversion_[portion].scalings);
      }
      if (count != 0) found.push_back(piece);
      range.bytes -= piece.bytes;
      first = std::max<std::int64_t>(0, first - elements);
    }
  }
  return found;
}

}  // namespace kvlane
