// Its bands stay in a core's cache.
#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "core/thread_pool.h"
#include "memory/host_buffer.h"
#include "weights/load/band_writer.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kBandBytes = 256 << 10;
// Fewer threads work where all of their bands would take more.
constexpr std::int64_t kScratchBytes = 64 << 20;
constexpr std::int64_t kPageBytes = 4096;

class HostBandWriter final : public BandWriter {
 public:
  explicit HostBandWriter(int threads) : threads_(threads) {}

  Result<> copy(const Source& slice, const StoredMember& to,
                std::optional<Scaling> scaling) override;
  Result<float> amax(const Source& matrix) override;
  Result<> copy_stored(const Source& source, std::byte* to) override;

 private:
  struct Band {
    Range rows;
    std::byte* data;   // Dense.
    std::byte* spare;  // Room for as many float32.
    std::int64_t worker;
  };

  Result<> quantize_cover(const Source& covered, Cover& cover, const StoredMember& to) override;
  // A band's first row is a multiple of `multiple`.
  Result<> for_each_band(const Source& matrix, std::int64_t multiple,
                         const std::function<Result<>(const Band&)>& visit);

  int threads_;
  std::optional<HostBuffer> scratch_;
};

Result<> HostBandWriter::for_each_band(const Source& matrix, std::int64_t multiple,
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

Result<> HostBandWriter::copy(const Source& slice, const StoredMember& to,
                              std::optional<Scaling> scaling) {
  const std::int64_t columns = slice.length(1);
  const DType from = slice.dtype();
  return for_each_band(slice, 1, [&](const Band& band) -> Result<> {
    const std::int64_t count = band.rows.count * columns;
    if (!scaling) KVLANE_TRY(check_fits(slice, kvlane::amax(band.data, from, count), to.dtype()));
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

Result<> HostBandWriter::quantize_cover(const Source& covered, Cover& cover,
                                        const StoredMember& to) {
  const Scheme& scheme = *to.module().format.scheme;
  const Range held_rows = to.member().held;
  const Range held_columns = to.module().held_columns;
  const Range rows = cover.rows;
  const Range columns = cover.columns;
  Scales& scales = cover.scales;
  const Block block = scales.block;
  const std::int64_t across = scales.grid_columns;
  std::vector<Scaling> scalings(scales.values.size());
  // Under one scale, conversion can begin and end anywhere.
  const Range converted = across == 1 ? held_columns : columns;
  const DType dtype = covered.dtype();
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
      KVLANE_TRY(check_finite(covered, scales.values[i]));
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
  return for_each_band(covered, block.rows, quantize_band);
}

Result<float> HostBandWriter::amax(const Source& matrix) {
  std::array<float, kMaxThreads> found{};
  KVLANE_TRY(for_each_band(matrix, 1, [&](const Band& band) {
    const float own = kvlane::amax(band.data, matrix.dtype(), band.rows.count * matrix.length(1));
    found[band.worker] = std::max(found[band.worker], own);
    return check_finite(matrix, own);
  }));
  return std::ranges::max(found);
}

Result<> HostBandWriter::copy_stored(const Source& source, std::byte* to) {
  return source.flattened().read_in_parallel(
      to, threads_, [&](const std::byte* read, std::int64_t count) {
        return float_format(source.dtype())
                   ? check_finite(source, kvlane::amax(read, source.dtype(), count))
                   : Result<>();
      });
}

}  // namespace

std::unique_ptr<BandWriter> make_host_band_writer(int threads) {
  return std::make_unique<HostBandWriter>(threads);
}

}  // namespace kvlane::weights
