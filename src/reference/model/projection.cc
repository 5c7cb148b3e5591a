#include "reference/model/projection.h"

#include <algorithm>

#include "core/error.h"
#include "core/numbers.h"
#include "core/thread_pool.h"
#include "kernels/quantize.h"
#include "reference/model/blas.h"

namespace kvlane::model {

std::vector<float> floats_of(const TensorView& tensor) {
  std::vector<float> values(tensor.shape.at(0));
  convert(tensor.data, tensor.dtype, values.data(), DType::float32, std::ssize(values));
  return values;
}

Projection::Projection(Shard shard, const Tensors& tensors, std::string name,
                       const ModuleInfo& info, bool adds_bias)
    : shard_(std::move(shard)), name_(std::move(name)), info_(info) {
  const auto floats = [&](const char* suffix) {
    const auto found = tensors.find(name_ + suffix);
    return found == tensors.end() ? nullptr : static_cast<const float*>(found->second.data);
  };
  const TensorView& weight = tensors.at(name_ + ".weight");
  matrix_ = {weight.data, weight.dtype, info.rows, info.columns};
  if (info.block_rows != 0) {
    matrix_.scales = floats(".weight_scale");
    matrix_.block_rows = info.block_rows;
    matrix_.block_columns = info.block_columns;
  }
  if (info.activations == "static") input_scale_ = floats(".input_scale");
  if (adds_bias && tensors.contains(name_ + ".bias")) bias_ = tensors.at(name_ + ".bias");
}

Result<std::vector<float>> Projection::apply(Path path, const std::vector<float>& x,
                                             int threads) const {
  const std::int64_t tokens = std::ssize(x) / matrix_.columns;
  std::vector<float> out(tokens * matrix_.rows);
  if (path == Path::prefill) {
    multiply_with_blas(x, out, threads);
    return out;
  }
  KVLANE_TRY(fp8_linear(
      shard_, name_, {const_cast<float*>(x.data()), DType::float32, {}, {tokens, matrix_.columns}},
      {out.data(), DType::float32, {}, {tokens, matrix_.rows}}, {.threads = threads}));
  return out;
}

void Projection::multiply_with_blas(std::vector<float> x, std::vector<float>& out,
                                    int threads) const {
  constexpr std::int64_t kBandRows = 192;
  const std::int64_t columns = matrix_.columns;
  const std::int64_t tokens = std::ssize(x) / columns;
  std::vector<float> scales(tokens, 1);
  if (info_.activations != "wide") {
    const InputScaling how{input_scale_ ? std::optional(*input_scale_) : std::nullopt,
                           info_.activation_scale_ub, info_.activation_group,
                           info_.power_of_two_scales};
    parallel_for(tokens, threads, [&](std::int64_t token) {
      scales[token] = quantize_token(std::span(x).subspan(token * columns, columns), how);
    });
  }
  const std::vector<float> bias = bias_ ? floats_of(*bias_) : std::vector<float>(matrix_.rows);
  parallel_for(divide_up(matrix_.rows, kBandRows), threads, [&](std::int64_t band) {
    const std::int64_t first = band * kBandRows;
    const std::int64_t rows = std::min(kBandRows, matrix_.rows - first);
    thread_local std::vector<float> wide;
    wide.resize(std::max<std::size_t>(wide.size(), rows * columns));
    widen_rows(matrix_, first, rows, wide.data());
    multiply_transposed({x.data(), tokens, columns}, {wide.data(), rows, columns},
                        {&out[first], tokens, rows, matrix_.rows});
    for (std::int64_t token = 0; token < tokens; ++token) {
      float* results = &out[token * matrix_.rows + first];
      for (std::int64_t i = 0; i < rows; ++i)
        results[i] = results[i] * scales[token] + bias[first + i];
    }
  });
}

}  // namespace kvlane::model
