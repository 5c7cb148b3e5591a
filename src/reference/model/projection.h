// One of a shard's matrices, applied to activations in either of the decoder's two ways.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/product.h"
#include "kvlane/weights.h"

namespace kvlane::model {

using Tensors = std::map<std::string, TensorView>;

enum class Path : std::uint8_t {
  prefill,  // OpenBLAS, on weights that are widened a band at a time.
  decode,   // fp8_linear, on the stored bytes. A token's result doesn't depend on the others.
};

// All of a small tensor, as float32.
std::vector<float> floats_of(const TensorView& tensor);

class Projection {
 public:
  // It reads the live storage, so it stays right after an update.
  Projection(Shard shard, const Tensors& tensors, std::string name, const ModuleInfo& info,
             bool adds_bias);

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }
  // `x` is [tokens, columns], and the result [tokens, rows].
  Result<std::vector<float>> apply(Path path, const std::vector<float>& x, int threads) const;

 private:
  void multiply_with_blas(std::vector<float> x, std::vector<float>& out, int threads) const;

  Shard shard_;
  std::string name_;
  ModuleInfo info_;
  Matrix matrix_;
  const float* input_scale_ = nullptr;
  std::optional<TensorView> bias_;
};

}  // namespace kvlane::model
