#include "python/arrays.h"

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

#include "python/errors.h"

namespace kvlane::python {
namespace {

// By DLDataTypeCode in dlpack.h. The first few take their width as a suffix.
constexpr std::size_t kCodesWithWidth = 6;
constexpr auto kCodeNames = std::to_array<std::string_view>(
    {"int", "uint", "float", "handle", "bfloat", "complex", "bool", "float8_e3m4",
     "float8_e4m3_ieee", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
     "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"});

std::string name_of(nb::dlpack::dtype dtype) {
  if (dtype.code >= kCodeNames.size()) return "DLPack code " + std::to_string(dtype.code);
  std::string text(kCodeNames[dtype.code]);
  if (dtype.code < kCodesWithWidth) text += std::to_string(dtype.bits);
  if (dtype.lanes != 1) text += "x" + std::to_string(dtype.lanes);
  return text;
}

}  // namespace

Array::Array(nb::handle source, const std::optional<std::string>& dtype) {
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
