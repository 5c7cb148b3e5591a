#include <algorithm>

#include "core/error.h"
#include "core/float_format.h"
#include "weights/load/band_writer.h"

namespace kvlane::weights {
namespace {

class HostBandWriter final : public BandWriter {
 public:
  explicit HostBandWriter(int threads) : bands_(threads) {}

  Result<> copy(const Source& slice, const StoredMember& to,
                std::optional<Scaling> scaling) override;
  Result<float> amax(const Source& matrix) override { return bands_.amax(matrix); }
  Result<> copy_stored(const Source& source, std::byte* to) override;

 private:
  Result<> quantize_cover(const Source& covered, Cover& cover, const StoredMember& to) override;

  Bands bands_;
};

Result<> HostBandWriter::copy(const Source& slice, const StoredMember& to,
                              std::optional<Scaling> scaling) {
  const std::int64_t columns = slice.length(1);
  const DType from = slice.dtype();
  return bands_.for_each(slice, 1, [&](const Bands::Band& band) -> Result<> {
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
  // From the cover's corner.
  const Range held_rows{to.member().held.first - cover.rows.first, to.member().held.count};
  const Range held_columns{to.module().held_columns.first - cover.columns.first,
                           to.module().held_columns.count};
  const Block block = cover.scales.block;
  const std::int64_t across = cover.scales.grid_columns;
  // Under one scale, conversion can begin and end anywhere.
  const Range converted = across == 1 ? held_columns : Range{0, cover.columns.count};

  return bands_.for_each(covered, block.rows, [&](const Bands::Band& band) -> Result<> {
    KVLANE_ASSIGN(const BandScales scales, BandScales::find(covered, band, scheme, block));
    std::ranges::copy(scales.values(), &cover.scales.values[band.rows.first / block.rows * across]);
    const std::int64_t first = std::max(band.rows.first, held_rows.first);
    const Range rows{first, std::min(band.rows.end(), held_rows.end()) - first};
    const Range written{first - held_rows.first, rows.count};
    std::byte* place = converted.count == held_columns.count ? to.place_of(written.first) : nullptr;
    std::byte* result = place == nullptr ? band.spare : place;
    scales.quantize(rows, converted, result);
    if (result != place)
      to.put_rows(written, result + (held_columns.first - converted.first), converted.count);
    return {};
  });
}

Result<> HostBandWriter::copy_stored(const Source& source, std::byte* to) {
  return source.flattened().read_in_parallel(
      to, bands_.threads(), [&](const std::byte* read, std::int64_t count) {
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
