#include "reference/model/blas.h"

#include <cblas.h>

namespace kvlane::model {
namespace {

void gemm(const Floats& a, const Floats& b, CBLAS_TRANSPOSE form, const Floats& out, float factor) {
  [[maybe_unused]] static const bool single = (openblas_set_num_threads(1), true);
  const auto n = [](std::int64_t count) { return static_cast<blasint>(count); };
  cblas_sgemm(CblasRowMajor, CblasNoTrans, form, n(out.rows), n(out.columns), n(a.columns), factor,
              a.data, n(a.stride), b.data, n(b.stride), 0, out.data, n(out.stride));
}

}  // namespace

void multiply(const Floats& a, const Floats& b, const Floats& out) {
  gemm(a, b, CblasNoTrans, out, 1);
}

void multiply_transposed(const Floats& a, const Floats& b, const Floats& out, float factor) {
  gemm(a, b, CblasTrans, out, factor);
}

}  // namespace kvlane::model
