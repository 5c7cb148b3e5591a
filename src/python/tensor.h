// Arrays in memory that kvlane owns.
#pragma once

#include <cstdint>
#include <vector>

#include <nanobind/nanobind.h>

#include "kvlane/tensor.h"

namespace kvlane::python {

struct Tensor {
  TensorView view;
  nanobind::object owner;
};

Tensor make_host_tensor(DType dtype, const std::vector<std::int64_t>& shape);

void bind_tensor(nanobind::module_& module);

}  // namespace kvlane::python
