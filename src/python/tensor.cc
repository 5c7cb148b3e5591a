#include "python/tensor.h"

#include <numeric>

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kvlane/allocation.h"
#include "kvlane/blocks.h"
#include "python/arrays.h"
#include "python/errors.h"

namespace kvlane::python {
namespace {

Tensor to_host(const Tensor& self, const AfterArguments& after) {
  if (self.view.device == Device{}) return self;
  Tensor copy = make_host_tensor(self.view.dtype, self.view.shape);
  TensorView from = self.view;
  TensorView to = copy.view;
  if (from.shape.empty()) from.shape = to.shape = {1};  // A block copy needs an axis.
  std::vector<std::int64_t> rows(from.shape[0]);
  std::iota(rows.begin(), rows.end(), 0);
  unwrap(unlocked(
      [&] { return swap_out_blocks_to_host(from, to, rows, rows, {.after = to_after(after)}); }));
  return copy;
}

}  // namespace

// In a bytearray, which is never empty, so that it has an address.
Tensor make_host_tensor(DType dtype, const std::vector<std::int64_t>& shape) {
  nb::object size = nb::int_(element_bytes(dtype));
  for (const std::int64_t length : shape) size = size * nb::int_(length);
  const nb::object bytes =
      nb::handle(reinterpret_cast<PyObject*>(&PyByteArray_Type))(size + nb::int_(1));
  return {{.data = PyByteArray_AsString(bytes.ptr()), .dtype = dtype, .shape = shape}, bytes};
}

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("dtype", [](const Tensor& self) { return name(self.view.dtype); })
      .def("shape", [](const Tensor& self) { return self.view.shape; })
      .def("address",
           [](const Tensor& self) { return reinterpret_cast<std::uintptr_t>(self.view.data); })
      .def("device", [](const Tensor& self) { return name(self.view.device); })
      .def("to_host", to_host)
      .def("export",
           [](const Tensor& self, bool raw) { return export_array(self.view, self.owner, raw); });
  const nb::class_<Allocation> owner(module, "Allocation");
  module.def("allocate", [](const std::vector<std::int64_t>& shape, std::string_view dtype_name,
                            std::string_view device_name) {
    const DType dtype = unwrap(parse_dtype(dtype_name));
    const Device device = unwrap(parse_device(device_name));
    const Allocation allocation = unwrap(unlocked([&] { return allocate(shape, dtype, device); }));
    return Tensor{allocation.array, nb::cast(allocation, nb::rv_policy::copy)};
  });
}

}  // namespace kvlane::python
