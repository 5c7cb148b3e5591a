#include "weights/load/bands.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "core/thread_pool.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kBandBytes = 256 << 10;
// Each column of such a band is a read of its own, which must be long enough to be worth it.
constexpr std::int64_t kTransposedRows = 512;
// Fewer threads work where all of their bands would take more.
constexpr std::int64_t kScratchBytes = 64 << 20;
constexpr std::int64_t kPageBytes = 4096;

}  // namespace

Result<> check_finite(const Source& source, float amax) {
  if (std::isfinite(amax)) return {};
  return fail(ErrorKind::corrupt, "{} holds a value that is not finite ({})", source.label(), amax);
}

Result<> check_fits(const Source& source, float amax, DType dtype) {
  KVLANE_TRY(check_finite(source, amax));
  const float most = float_format(dtype)->max();
  if (amax <= most) return {};
  return fail(ErrorKind::mismatch, "{} holds {}, and the shard's dtype ends at {}", source.label(),
              amax, most);
}

Result<> Bands::for_each(const Source& matrix, std::int64_t multiple,
                         const std::function<Result<>(const Band&)>& visit) {
  const std::int64_t rows = matrix.length(0);
  if (rows == 0) return {};
  const std::int64_t row_bytes = matrix.length(1) * element_bytes(matrix.dtype());
  const std::int64_t least_rows = matrix.is_transposed() ? kTransposedRows : 1;
  const std::int64_t band_rows =
      std::min(rows, round_up(std::max(least_rows, divide_up(kBandBytes, row_bytes)), multiple));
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

Result<float> Bands::amax(const Source& matrix) {
  std::array<float, kMaxThreads> found{};
  KVLANE_TRY(for_each(matrix, 1, [&](const Band& band) {
    const float own = kvlane::amax(band.data, matrix.dtype(), band.rows.count * matrix.length(1));
    found[band.worker] = std::max(found[band.worker], own);
    return check_finite(matrix, own);
  }));
  return std::ranges::max(found);
}

Result<BandScales> BandScales::find(const Source& matrix, const Bands::Band& band,
                                    const Scheme& scheme, Block block) {
  BandScales scales;
  scales.band_ = band;
  scales.dtype_ = matrix.dtype();
  scales.columns_ = matrix.length(1);
  scales.block_ = block;
  std::vector<float>& values = scales.values_;
  values.resize(divide_up(band.rows.count, block.rows) * divide_up(scales.columns_, block.columns));
  for (std::int64_t row = band.rows.first; row < band.rows.end(); ++row) {
    raise_amax(scales.row_at(row), scales.dtype_, scales.columns_,
               std::span(values).subspan(scales.cell_at(row)), block.columns);
  }
  KVLANE_TRY(check_finite(matrix, amax(values.data(), DType::float32, std::ssize(values))));
  scales.scalings_.resize(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = scale_under(scheme, values[i]);
    scales.scalings_[i] = scaling_for(scheme.granularity, values[i]);
  }
  return scales;
}

const std::byte* BandScales::row_at(std::int64_t row) const {
  return band_.data + (row - band_.rows.first) * columns_ * element_bytes(dtype_);
}

std::int64_t BandScales::cell_at(std::int64_t row) const {
  return (row - band_.rows.first) / block_.rows * divide_up(columns_, block_.columns);
}

void BandScales::quantize(Range rows, Range columns, std::byte* to) const {
  for (std::int64_t row = rows.first; row < rows.end(); ++row, to += columns.count) {
    convert(row_at(row) + columns.first * element_bytes(dtype_), dtype_, to, DType::float8_e4m3fn,
            columns.count, std::span(scalings_).subspan(cell_at(row)), block_.columns);
  }
}

}  // namespace kvlane::weights
