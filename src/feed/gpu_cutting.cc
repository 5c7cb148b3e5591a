// The same kernels as in a load, with a cut as their band.
#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/float_format.h"
#include "feed/cutting.h"
#include "feed/parcels.h"

namespace kvlane::feed {
namespace {

std::uint32_t as_u32(std::int64_t count) { return static_cast<std::uint32_t>(count); }

cuda::Band band_of(const std::byte* data, DType dtype, const Cut& cut) {
  const bool has_grid = cut.has_cells() && cut.kind != Cut::Kind::stored;
  const std::int64_t rows = has_grid ? rows_of(cut.box).count : 1;
  const std::int64_t columns = has_grid ? columns_of(cut.box).count : volume(cut.window());
  const weights::Block cell = has_grid ? cut.cell : weights::Block{1, columns};
  return {data,
          float_format(dtype).value_or(FloatFormat{}),
          as_u32(rows),
          as_u32(columns),
          cuda::Divisor(cell.rows),
          cuda::Divisor(std::min(cell.columns, columns)),
          as_u32(has_grid ? cut.cells_across() : 1)};
}

cuda::Destination dense_at(std::byte* place, DType dtype) {
  const bool halves = dtype == DType::float8_e4m3fnuz;
  return {place, 0, 0, float_format(halves ? DType::float8_e4m3fn : dtype).value_or(FloatFormat{}),
          halves};
}

Result<> queue_conversion(const cuda::Band& band, DType from, DType dtype, Work& work,
                          std::byte* to) {
  if (from == dtype) return work.copy(to, band.data, band.columns * element_bytes(dtype));
  return work.launch(cuda::Store{band, 0, 1, 0, band.columns, dense_at(to, dtype), is_wide(from)});
}

Result<> queue_quantizing(const cuda::Band& band, const Cut& cut, Work& work, std::byte* answer) {
  auto* maxima = reinterpret_cast<float*>(answer + cut.floats_at());
  if (cut.kind != Cut::Kind::by_given) KVLANE_TRY(work.launch(cuda::Amax(band, maxima)));
  if (!cut.has_values()) return {};
  const std::int64_t cells = cut.cells();
  KVLANE_ASSIGN(const Scratch scratch, work.scratch(cells * (sizeof(Scaling) + sizeof(float))));
  auto* scalings = reinterpret_cast<Scaling*>(scratch.device);
  if (cut.kind == Cut::Kind::by_given) {
    maxima = reinterpret_cast<float*>(scalings + cells);
    std::memcpy(scratch.host, cut.given.data(), cells * sizeof(float));
    KVLANE_TRY(
        work.copy(reinterpret_cast<std::byte*>(maxima), scratch.host, cells * sizeof(float)));
  }
  KVLANE_TRY(work.launch(
      cuda::FindScalings{maxima, scalings, as_u32(cells), cut.granularity, cut.power_of_two}));
  const Box window = relative(cut.window(), cut.box);
  return work.launch(cuda::Store{band,
                                 as_u32(rows_of(window).first),
                                 as_u32(cut.rows.count),
                                 as_u32(columns_of(window).first),
                                 as_u32(cut.columns.count),
                                 dense_at(answer, cut.dtype),
                                 true,
                                 {},
                                 scalings});
}

}  // namespace

Result<> cut_on_gpu(const Held& held, const Cut& cut, Work& work, Scratch answer, Scratch spare) {
  const Array array = array_of(held, cut);
  const DType from = array.dtype();
  const std::byte* data = array.rows(array.bytes()).base;
  if (data == nullptr) {
    KVLANE_TRY(array.queue(work, Direction::gather, spare.device));
    data = spare.device;
  }
  const cuda::Band band = band_of(data, from, cut);
  const std::int64_t floats_at = cut.floats_at();
  if (cut.kind == Cut::Kind::digest) {
    const std::span values(spare.device + spare.bytes / 2, band.columns * element_bytes(cut.dtype));
    KVLANE_TRY(queue_conversion(band, from, cut.dtype, work, values.data()));
    return queue_checksum(work, values, 0, reinterpret_cast<Checksum*>(answer.device));
  }
  if (cut.has_cells() && cut.kind != Cut::Kind::stored)
    return queue_quantizing(band, cut, work, answer.device);
  KVLANE_TRY(queue_conversion(band, from, cut.dtype, work, answer.device));
  if (cut.kind == Cut::Kind::stored) {
    write_stored_scales(held, cut, answer.host + floats_at);
    return work.copy(answer.device + floats_at, answer.host + floats_at, cut.float_bytes());
  }
  if (!float_format(from)) return {};
  return work.launch(cuda::Amax(band, reinterpret_cast<float*>(answer.device + floats_at)));
}

}  // namespace kvlane::feed
