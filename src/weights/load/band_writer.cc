#include "weights/load/band_writer.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"

namespace kvlane::weights {
namespace {

// The whole blocks that `range` touches, of an axis of that length.
Range whole_blocks(Range range, std::int64_t block, std::int64_t length) {
  const std::int64_t first = range.first / block * block;
  return {first, std::min(round_up(range.end(), block), length) - first};
}

}  // namespace

Cover::Cover(const Source& whole, const StoredMember& to) {
  const Block block = to.module().format.scheme->block_of(whole.length(0), whole.length(1));
  rows = whole_blocks(to.member().held, block.rows, whole.length(0));
  columns = whole_blocks(to.module().held_columns, block.columns, whole.length(1));
  const std::int64_t across = divide_up(columns.count, block.columns);
  scales = {block, across, std::vector<float>(divide_up(rows.count, block.rows) * across),
            rows.first, columns.first};
}

std::unique_ptr<BandWriter> BandWriter::create(const Storage& storage, int threads) {
  return storage.gpu() == nullptr ? make_host_band_writer(threads)
                                  : make_gpu_band_writer(*storage.gpu(), threads);
}

Result<> BandWriter::quantize(const Source& whole, const StoredMember& to) {
  if (to.member().held.count == 0) return {};
  Cover cover(whole, to);
  KVLANE_TRY(quantize_cover(whole.narrow(0, cover.rows).narrow(1, cover.columns), cover, to));
  KVLANE_TRY(check_storable(cover.scales, to.module(), whole));
  to.put_scales(cover.scales);
  return {};
}

Result<> BandWriter::copy_vector(const Source& whole, const StoredMember& to) {
  constexpr std::int64_t kBandElements = 1 << 18;
  const Range held = to.member().held;
  const DType dtype = to.module().layout.vector_dtype;
  const std::int64_t width = count_elements(to.module().tail);
  if (width == 0) return {};
  std::vector<std::byte> read;
  std::vector<std::byte> converted;
  for (std::int64_t row = 0, step = divide_up(kBandElements, width); row < held.count;
       row += step) {
    const Range rows{row, std::min(step, held.count - row)};
    const Source band = whole.narrow(0, {held.first + row, rows.count});
    const std::int64_t count = rows.count * width;
    if (dtype == DType::int32) {
      KVLANE_ASSIGN(const std::vector<std::int32_t> integers, band.read_integers());
      to.put_vector(rows, reinterpret_cast<const std::byte*>(integers.data()));
      continue;
    }
    read.resize(band.bytes());
    converted.resize(count * element_bytes(dtype));
    KVLANE_TRY(band.read(read.data()));
    KVLANE_TRY(check_fits(whole, kvlane::amax(read.data(), whole.dtype(), count), dtype));
    if (dtype != whole.dtype()) convert(read.data(), whole.dtype(), converted.data(), dtype, count);
    to.put_vector(rows, dtype == whole.dtype() ? read.data() : converted.data());
  }
  return {};
}

}  // namespace kvlane::weights
