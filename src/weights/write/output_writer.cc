#include "weights/write/output_writer.h"

#include <algorithm>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"

namespace kvlane::weights {
namespace {

ExpertId expert_of(const Output& output) {
  return {output.route.module, output.route.experts.first};
}

std::span<const std::byte> first_bytes(const std::byte* data, std::int64_t count) {
  return {data, static_cast<std::size_t>(count)};
}

}  // namespace

OutputWriter::OutputWriter(const Blueprint& blueprint, std::span<const Output> outputs, int threads)
    : blueprint_(blueprint), bands_(threads) {
  for (const Output& output : outputs) {
    if (output.scheme && output.scheme->granularity == Granularity::tensor)
      shared_[expert_of(output)].matrices.push_back(output.source);
  }
}

Result<> OutputWriter::write(const Output& output, const NewFile& file, const Header& header) {
  const std::int64_t offset = header.offsets.at(output.source.name());
  if (!output.scheme) return copy(output, file, offset);
  const std::int64_t scales_offset = header.offsets.at(output.scale_form().name);
  if (output.scheme->granularity == Granularity::tensor)
    return write_by_tensor(output, file, offset, scales_offset);
  for (const Range member : output.members)
    KVLANE_TRY(write_by_band(output, member, file, offset, scales_offset));
  return {};
}

// What a load would refuse is refused here, and what it would skip is not looked at.
Result<> OutputWriter::copy(const Output& output, const NewFile& file, std::int64_t offset) {
  const bool checked = output.route.is_for_module() && is_wide(output.source.dtype());
  const Source flat = checked ? output.source.flattened() : output.source.as_bytes();
  const std::int64_t element = element_bytes(flat.dtype());
  return bands_.for_each(flat.reshaped({flat.length(0), 1}), 1, [&](const auto& band) -> Result<> {
    if (checked) KVLANE_TRY(check_finite(flat, amax(band.data, flat.dtype(), band.rows.count)));
    return file.write(offset + band.rows.first * element,
                      first_bytes(band.data, band.rows.count * element));
  });
}

Result<> OutputWriter::write_by_tensor(const Output& output, const NewFile& file,
                                       std::int64_t codes_offset, std::int64_t scale_offset) {
  Shared& shared = shared_.at(expert_of(output));
  if (shared.scale == 0) {
    float largest = 0;
    for (const Source& matrix : shared.matrices) {
      KVLANE_ASSIGN(const float own, bands_.amax(matrix));
      largest = std::max(largest, own);
    }
    shared.scale = scale_under(*output.scheme, largest);
  }
  KVLANE_TRY(file.write(scale_offset, std::as_bytes(std::span(&shared.scale, 1))));
  const Source& matrix = output.source;
  return bands_.for_each(matrix, 1, [&](const Bands::Band& band) {
    const std::int64_t count = band.rows.count * matrix.length(1);
    convert(band.data, matrix.dtype(), band.spare, DType::float8_e4m3fn, count,
            scaling_for(Granularity::tensor, shared.scale));
    return file.write(codes_offset + band.rows.first * matrix.length(1),
                      first_bytes(band.spare, count));
  });
}

Result<> OutputWriter::write_by_band(const Output& output, Range member, const NewFile& file,
                                     std::int64_t codes_offset, std::int64_t scales_offset) {
  const Source matrix = output.source.narrow(0, member);
  const std::int64_t columns = matrix.length(1);
  const Scheme& scheme = *blueprint_.modules[output.route.module].format.scheme;
  const Block block = scheme.block_of(member.count, columns);
  const std::int64_t stored_rows = output.scheme->block_of(member.count, columns).rows;
  const Form form = output.scale_form();
  const std::int64_t across = form.shape[1];

  return bands_.for_each(matrix, block.rows, [&](const Bands::Band& band) -> Result<> {
    const std::int64_t first = member.first + band.rows.first;
    KVLANE_ASSIGN(const BandScales scales, BandScales::find(matrix, band, scheme, block));
    scales.quantize(band.rows, {0, columns}, band.spare);
    KVLANE_TRY(file.write(codes_offset + first * columns,
                          first_bytes(band.spare, band.rows.count * columns)));
    std::vector<float> grid;
    for (std::int64_t row = 0; row < band.rows.count; row += stored_rows) {
      const auto values = scales.values().begin() + row / block.rows * across;
      grid.insert(grid.end(), values, values + across);
    }
    const std::int64_t at =
        scales_offset + first / stored_rows * across * element_bytes(form.dtype);
    if (form.dtype == DType::float32) return file.write(at, std::as_bytes(std::span(grid)));
    std::vector<std::uint8_t> codes(grid.size());
    std::ranges::transform(grid, codes.begin(), e8m0_code);
    return file.write(at, std::as_bytes(std::span(codes)));
  });
}

}  // namespace kvlane::weights
