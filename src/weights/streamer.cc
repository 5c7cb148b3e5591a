#include "weights/streamer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "core/thread_pool.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kBandBytes = 256 << 10;
// Fewer threads work where all of their bands would take more.
constexpr std::int64_t kScratchBytes = 64 << 20;
constexpr std::int64_t kPageBytes = 4096;

Result<> check_values(const Source& source, float amax, float most) {
  if (!std::isfinite(amax)) {
    return fail(ErrorKind::corrupt, "{} holds a value that is not finite ({})", source.label(),
                amax);
  }
  if (amax <= most) return {};
  return fail(ErrorKind::mismatch, "{} holds {}, and the shard's dtype ends at {}", source.label(),
              amax, most);
}

// The whole blocks that `range` touches, of an axis of that length.
Range cover(Range range, std::int64_t block, std::int64_t length) {
  const std::int64_t first = range.first / block * block;
  return {first, std::min(round_up(range.end(), block), length) - first};
}

}  // namespace

Result<> check_finite(const Source& source, float amax) { return check_values(source, amax, amax); }

float scale_under(const Scheme& scheme, float amax) {
  const float scale = scale_for(scheme.granularity, amax);
  return scheme.power_of_two ? round_up_to_power_of_two(scale) : scale;
}

Result<> Streamer::for_each_band(const Source& matrix, std::int64_t multiple,
                                 const std::function<Result<>(const Band&)>& visit) {
  const std::int64_t rows = matrix.length(0);
  if (rows == 0) return {};
  const std::int64_t row_bytes = matrix.length(1) * element_bytes(matrix.dtype());
  const std::int64_t band_rows =
      std::min(rows, round_up(divide_up(kBandBytes, row_bytes), multiple));
  const std::int64_t bands = divide_up(rows, band_rows);
  const std::int64_t data_bytes = round_up(band_rows * row_bytes, kPageBytes);
  const std::int64_t worker_bytes =
      data_bytes + round_up(band_rows * matrix.length(1) * 4, kPageBytes);
  const std::int64_t workers = std::clamp<std::int64_t>(kScratchBytes / worker_bytes, 1,
                                                        std::min<std::int64_t>(threads_, bands));
  if (!scratch_ || std::ssize(scratch_->bytes()) < workers * worker_bytes) {
    scratch_.reset();
    KVLANE_ASSIGN(scratch_, HostBuffer::allocate(workers * worker_bytes));
  }

  // Each takes one stretch of bands: threads that meet in a fresh huge page would each clear one.
  std::vector<Result<>> results(workers);
  parallel_for(workers, threads_, [&](std::int64_t worker) {
    std::byte* data = scratch_->bytes().data() + worker * worker_bytes;
    Result<>& result = results[worker];
    for (auto i = bands * worker / workers; result && i < bands * (worker + 1) / workers; ++i) {
      const Range range{i * band_rows, std::min(band_rows, rows - i * band_rows)};
      result = matrix.narrow(0, range).read(data);
      if (result) result = visit({range, data, data + data_bytes, worker});
    }
  });
  for (const Result<>& result : results) KVLANE_TRY(result);
  return {};
}

Result<> Streamer::copy(const Source& slice, const StoredPart& to, std::optional<Scaling> scaling) {
  const std::int64_t columns = slice.length(1);
  const DType from = slice.dtype();
  return for_each_band(slice, 1, [&](const Band& band) -> Result<> {
    const std::int64_t count = band.rows.count * columns;
    if (!scaling) {
      KVLANE_TRY(check_values(slice, kvlane::amax(band.data, from, count),
                              float_format(to.dtype())->max()));
    }
    std::byte* place = to.place_of(band.rows.first);
    std::byte* result = band.data;
    if (from != to.dtype()) {
      result = place == nullptr ? band.spare : place;
      convert(band.data, from, result, to.dtype(), count, scaling.value_or(Scaling{}));
    }
    if (result != place) to.put_rows(band.rows, result, columns * element_bytes(to.dtype()));
    return {};
  });
}

Result<> Streamer::quantize(const Source& whole, const StoredPart& to) {
  const Scheme& scheme = *to.module().format.scheme;
  const Range held_rows = to.part().held;
  const Range held_columns = to.module().held_columns;
  if (held_rows.count == 0) return {};
  const Block block = scheme.block_of(whole.length(0), whole.length(1));
  const Range rows = cover(held_rows, block.rows, whole.length(0));
  const Range columns = cover(held_columns, block.columns, whole.length(1));
  const std::int64_t across = divide_up(columns.count, block.columns);
  Scales scales{block, across, std::vector<float>(divide_up(rows.count, block.rows) * across),
                rows.first, columns.first};
  std::vector<Scaling> scalings(scales.values.size());
  // Under one scale, conversion can begin and end anywhere.
  const Range converted = across == 1 ? held_columns : columns;
  const DType dtype = whole.dtype();
  const std::int64_t element = element_bytes(dtype);

  const auto quantize_band = [&](const Band& band) -> Result<> {
    const auto row_at = [&](std::int64_t row) {
      return band.data + (row - band.rows.first) * columns.count * element;
    };
    const auto cell_at = [&](std::int64_t row) { return row / block.rows * across; };
    for (std::int64_t row = band.rows.first; row < band.rows.end(); ++row) {
      raise_amax(row_at(row), dtype, columns.count, std::span(scales.values).subspan(cell_at(row)),
                 block.columns);
    }
    for (auto i = cell_at(band.rows.first); i < cell_at(band.rows.end() - 1) + across; ++i) {
      KVLANE_TRY(check_finite(whole, scales.values[i]));
      scales.values[i] = scale_under(scheme, scales.values[i]);
      scalings[i] = scaling_for(scheme.granularity, scales.values[i]);
    }
    const std::int64_t first = std::max(band.rows.first, held_rows.first - rows.first);
    const std::int64_t end = std::min(band.rows.end(), held_rows.end() - rows.first);
    const Range written{first + rows.first - held_rows.first, end - first};
    std::byte* place = converted.count == held_columns.count ? to.place_of(written.first) : nullptr;
    std::byte* result = place == nullptr ? band.spare : place;
    for (std::int64_t row = first; row < end; ++row) {
      convert(row_at(row) + (converted.first - columns.first) * element, dtype,
              result + (row - first) * converted.count, to.dtype(), converted.count,
              std::span(scalings).subspan(cell_at(row)), block.columns);
    }
    if (result != place)
      to.put_rows(written, result + (held_columns.first - converted.first), converted.count);
    return {};
  };
  KVLANE_TRY(for_each_band(whole.narrow(0, rows).narrow(1, columns), block.rows, quantize_band));
  KVLANE_TRY(check_storable(scales, to.module(), whole));
  to.put_scales(scales);
  return {};
}

Result<float> Streamer::amax(const Source& matrix) {
  std::array<float, kMaxThreads> found{};
  KVLANE_TRY(for_each_band(matrix, 1, [&](const Band& band) {
    const float own = kvlane::amax(band.data, matrix.dtype(), band.rows.count * matrix.length(1));
    found[band.worker] = std::max(found[band.worker], own);
    return check_finite(matrix, own);
  }));
  return std::ranges::max(found);
}

Result<> Streamer::copy_vector(const Source& whole, const StoredPart& to) {
  const std::int64_t count = to.part().held.count;
  const DType dtype = to.module().layout.vector_dtype;
  std::vector<std::byte> read(count * element_bytes(whole.dtype()));
  std::vector<std::byte> converted(count * element_bytes(dtype));
  KVLANE_TRY(whole.narrow(0, to.part().held).read(read.data()));
  KVLANE_TRY(check_values(whole, kvlane::amax(read.data(), whole.dtype(), count),
                          float_format(dtype)->max()));
  if (dtype != whole.dtype()) convert(read.data(), whole.dtype(), converted.data(), dtype, count);
  to.put_vector(dtype == whole.dtype() ? read.data() : converted.data());
  return {};
}

}  // namespace kvlane::weights
