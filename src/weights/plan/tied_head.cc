#include "weights/plan/tied_head.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "kernels/convert.h"
#include "weights/plan/names.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kBandElements = 1 << 18;

Result<std::vector<float>> read_rounded(const Source& band, DType dtype) {
  const std::int64_t count = count_elements(band.shape());
  std::vector<std::byte> bytes(count * sizeof(float));
  std::vector<float> values(count);
  KVLANE_TRY(band.read(bytes.data()));
  convert(bytes.data(), band.dtype(), values.data(), DType::float32, count);
  convert(values.data(), DType::float32, bytes.data(), dtype, count);
  convert(bytes.data(), dtype, values.data(), DType::float32, count);
  return values;
}

}  // namespace

Result<bool> same_values(const Source& first, const Source& second, DType dtype) {
  if (first.bytes() == 0) return true;
  const std::int64_t rows = first.length(0);
  const std::int64_t step = divide_up(kBandElements, first.length(1));
  for (std::int64_t row = 0; row < rows; row += step) {
    const Range band{row, std::min(step, rows - row)};
    KVLANE_ASSIGN(const auto ours, read_rounded(first.narrow(0, band), dtype));
    KVLANE_ASSIGN(const auto theirs, read_rounded(second.narrow(0, band), dtype));
    if (ours != theirs) return false;
  }
  return true;
}

Result<bool> has_own_head(const Model& model, std::span<const Source> tensors) {
  const auto embedding = std::ranges::find(tensors, kEmbeddingName, [&](const Source& tensor) {
    return plain_name(model, tensor.name());
  });
  for (const Source& head : tensors) {
    if (plain_name(model, head.name()) != kHeadName) continue;
    if (!is_wide(head.dtype())) return true;
    if (embedding == tensors.end()) continue;
    // The loader names what is wrong with these.
    if (!is_wide(embedding->dtype()) || head.shape() != embedding->shape() ||
        head.shape().size() != 2 || head.length(1) > kMaxSide) {
      return true;
    }
    KVLANE_ASSIGN(const bool same, same_values(*embedding, head, DType::float32));
    if (!same) return true;
  }
  return false;
}

}  // namespace kvlane::weights
