#include "python/arrays.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "python/errors.h"
#include "python/host_memory.h"

namespace kvlane::python {
namespace {

// By DLDataTypeCode in dlpack.h. The first few take their width as a suffix.
constexpr std::size_t kCodesWithWidth = 6;
constexpr auto kCodeNames = std::to_array<std::string_view>(
    {"int", "uint", "float", "handle", "bfloat", "complex", "bool", "float8_e3m4",
     "float8_e4m3_ieee", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
     "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"});

// Of the type `int` itself, which a bool is not, and under 64 bits.
bool are_plain_ints(const nb::list& items) {
  for (const nb::handle item : items) {
    int overflow = 0;
    if (!PyLong_CheckExact(item.ptr()) ||
        PyLong_AsLongLongAndOverflow(item.ptr(), &overflow) == INT64_MIN || overflow != 0)
      return false;
  }
  return true;
}

std::string name_of(nb::dlpack::dtype dtype) {
  if (dtype.code >= kCodeNames.size()) return "DLPack code " + std::to_string(dtype.code);
  std::string text(kCodeNames[dtype.code]);
  if (dtype.code < kCodesWithWidth) text += std::to_string(dtype.bits);
  if (dtype.lanes != 1) text += "x" + std::to_string(dtype.lanes);
  return text;
}

// From its lowest byte to its highest. The library refuses an array so large that this wraps round.
HostMemory memory_of(const TensorView& view) {
  if (std::ranges::count(view.shape, 0) != 0) return {};
  const auto element = static_cast<std::uintptr_t>(element_bytes(view.dtype));
  const auto first = std::bit_cast<std::uintptr_t>(view.data);
  HostMemory memory{first, first + element};
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis)
    (view.strides[axis] < 0 ? memory.begin : memory.end) +=
        element * view.strides[axis] * (view.shape[axis] - 1);
  return memory;
}

// An address and a size. Unset for what has no contiguous buffer, or has one no longer. It asks for
// no format, which ml_dtypes' types lack.
std::optional<std::pair<std::uintptr_t, std::size_t>> memory_of_buffer(nb::handle owner) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(owner.ptr(), &buffer, PyBUF_ANY_CONTIGUOUS) != 0) {
    PyErr_Clear();
    return {};
  }
  const std::pair memory(std::bit_cast<std::uintptr_t>(buffer.buf), buffer.len);
  PyBuffer_Release(&buffer);
  return memory;
}

}  // namespace

Array::Array(nb::handle source, const std::optional<std::string>& dtype, bool written) {
  // Never with conversion, which would be a copy.
  if (nb::ndarray<> writable; nb::try_cast(source, writable, /*convert=*/false)) {
    owner_ = nb::ndarray<nb::ro>(writable);
  } else if (nb::try_cast(source, owner_, /*convert=*/false)) {
    view_.read_only = true;
  } else {
    raise({ErrorKind::invalid_argument,
           std::string("can't share the memory of this ") + nb::inst_name(source).c_str() +
               "; pass an array of numbers that supports DLPack or the buffer protocol"});
  }
  const int device = owner_.device_type();
  if (device == nb::device::cuda::value) {
    view_.device = {DeviceKind::cuda, owner_.device_id()};
  } else if (device != nb::device::cpu::value && device != nb::device::cuda_host::value &&
             device != nb::device::rocm_host::value) {
    raise({ErrorKind::unsupported, "the array is on DLPack device type " + std::to_string(device) +
                                       ", and kvlane supports only host and CUDA memory"});
  }
  view_.data = const_cast<void*>(owner_.data());
  view_.dtype = unwrap(parse_dtype(dtype.value_or(name_of(owner_.dtype()))));
  if (element_bytes(view_.dtype) != static_cast<std::int64_t>(owner_.itemsize())) {
    raise({ErrorKind::invalid_argument, "the array's elements aren't the size of its dtype"});
  }
  for (std::size_t axis = 0; axis < owner_.ndim(); ++axis) {
    view_.shape.push_back(static_cast<std::int64_t>(owner_.shape(axis)));
    view_.strides.push_back(owner_.stride(axis));
  }
  if (view_.device != Device{}) return;
  const HostMemory memory = memory_of(view_);
  if (!memory.readable()) {
    raise(
        {ErrorKind::invalid_argument,
         "not all of the array's memory is there; it has been freed, or its mapping closed or cut "
         "short, or the array's strides reach beyond it"});
  }
  if (written && !view_.read_only) view_.read_only = !memory.writable();
}

void bind_array(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def(nb::init<nb::handle, const std::optional<std::string>&, bool>(),
           nb::arg("source").none(), nb::arg("dtype").none(), nb::arg("written"))
      .def("device", [](const Array& self) { return name(self.view().device); })
      .def("memory", [](const Array& self) {
        const auto [begin, end] = memory_of(self.view());
        return std::pair(begin, end - begin);
      });
  module.def("memory_of", memory_of_buffer);
  module.def("is_readable", [](std::uintptr_t address, std::size_t bytes) {
    return HostMemory{address, address + bytes}.readable();
  });
  module.def("are_plain_ints", are_plain_ints);
}

After to_after(const AfterArguments& arguments) {
  const auto [stream, event] = arguments;
  return {std::bit_cast<void*>(stream), std::bit_cast<void*>(event)};
}

nb::object export_array(const TensorView& tensor, nb::handle owner, bool raw) {
  const auto bits = static_cast<std::uint8_t>(element_bytes(tensor.dtype) * 8);
  const std::string wanted = raw ? "uint" + std::to_string(bits) : std::string(name(tensor.dtype));
  nb::dlpack::dtype dtype{.code = 0, .bits = bits, .lanes = 1};
  while (name_of(dtype) != wanted) ++dtype.code;
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  return nb::ndarray<nb::array_api>(tensor.data, shape.size(), shape.data(), owner, nullptr, dtype,
                                    tensor.device.kind == DeviceKind::cuda
                                        ? +nb::device::cuda::value
                                        : +nb::device::cpu::value,
                                    tensor.device.index)
      .cast(nb::rv_policy::reference);
}

}  // namespace kvlane::python
