#pragma once

#include <nanobind/nanobind.h>

namespace kvlane::python {

void bind_weights(nanobind::module_& module);

}  // namespace kvlane::python
