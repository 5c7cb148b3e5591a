#pragma once

#include <nanobind/nanobind.h>

namespace kvlane::python {

// Offers of weights, and the reader by which engines pull them.
void bind_feed(nanobind::module_& module);

}  // namespace kvlane::python
