// A plan applied to one request's tokens and one side's blocks: its payload.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cache/block_table.h"
#include "cache/conversion.h"
#include "cache/local_cache.h"
#include "cache/payload.h"
#include "cache/plan.h"
#include "cache/redeal.h"
#include "kernels/copy.h"
#include "kernels/recode.h"

namespace kvlane {

namespace cuda {
class Moves;
}  // namespace cuda

// It never changes, so any thread may use it.
class Selection final : public Payload {
 public:
  // Its methods must be given that cache, or the same one at another address.
  Selection(std::shared_ptr<const Plan> plan, const LocalCache& cache, SharedTables blocks,
            TokenRange tokens, Conversion conversion = {});

  // The same payload in other blocks.
  [[nodiscard]] std::shared_ptr<const Selection> in(const LocalCache& cache,
                                                    SharedTables blocks) const {
    return std::make_shared<const Selection>(plan_, cache, std::move(blocks), tokens_, conversion_);
  }
  // From the first that any portion needs.
  [[nodiscard]] TokenRange tokens() const;

  [[nodiscard]] const Plan& plan() const { return *plan_; }
  [[nodiscard]] std::int64_t bytes() const override { return starts_.back(); }
  [[nodiscard]] bool converts() const { return !conversion_.empty(); }
  // Where a portion begins in the payload. That after the last begins at bytes().
  [[nodiscard]] std::int64_t start(std::size_t portion) const { return starts_[portion]; }
  [[nodiscard]] std::size_t portion_at(std::int64_t offset) const;
  // Where a portion's tiles end that hold no token from `token` on.
  [[nodiscard]] std::int64_t end_before(std::size_t portion, std::int64_t token) const;
  // Its units are elements.
  [[nodiscard]] std::int64_t align(std::int64_t offset) const override;

  // Both move the payload's bytes from `offset` on, and return the chunk's checksum.
  Checksum gather(const LocalCache& cache, std::int64_t offset, std::span<std::byte> chunk,
                  std::uint64_t seed, Stores stores) const;
  Checksum scatter(const LocalCache& cache, std::int64_t offset, std::span<const std::byte> chunk,
                   std::uint64_t seed, Stores stores = Stores::cached) const;
  // Either of them, without the checksum.
  void transfer(Direction direction, const LocalCache& cache, std::int64_t offset,
                std::span<std::byte> chunk) const;

  // What a GPU must do for either, where the chunk is in its memory.
  void add_moves(Direction direction, const LocalCache& cache, std::int64_t offset,
                 std::span<std::byte> chunk, cuda::Moves& moves) const;
  // What it must do to take a range straight from `source`, which is this payload in `there`.
  void add_moves(const LocalCache& there, const Selection& source, const LocalCache& cache,
                 PayloadRange range, cuda::Moves& moves) const;

  // Up to three: the end of a first tile, whole tiles, and the start of a last.
  void add_walks(const LocalCache& cache, std::size_t portion, std::vector<Walk>& walks) const;
  // Those of the portions that a range touches.
  [[nodiscard]] std::vector<Walk> walks_over(const LocalCache& cache, std::int64_t offset,
                                             std::int64_t bytes) const;

 private:
  // Some of one walk's elements, and the bytes that they take on the wire.
  struct Piece {
    Walk walk;
    std::int64_t first;
    std::int64_t count;
    std::int64_t bytes;
    DType from;
    DType to;
    ScalingPattern pattern;  // Without scalings if the bytes are only copied.
  };

  [[nodiscard]] const Redeal* redeal_of(std::size_t portion) const {
    return redeals_.empty() ? nullptr : redeals_[portion].get();
  }
  [[nodiscard]] TokenRange units_of(std::size_t portion) const;
  [[nodiscard]] std::vector<Piece> pieces(const LocalCache& cache, PayloadRange range) const;

  std::shared_ptr<const Plan> plan_;
  SharedTables blocks_;
  TokenRange tokens_;
  Conversion conversion_;
  std::vector<std::shared_ptr<const Redeal>> redeals_;
  std::vector<std::int64_t> starts_;
};

using SharedSelection = std::shared_ptr<const Selection>;

}  // namespace kvlane
