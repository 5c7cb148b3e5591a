#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "kvlane/tensor.h"

namespace kvlane::python {

// A view of a DLPack or buffer object's memory. It keeps that object alive.
class Array {
 public:
  // `dtype` names what the elements are, where their exporter can't say. An array that may be
  // `written` counts as read-only if its pages are, whatever its exporter says.
  Array(nanobind::handle source, const std::optional<std::string>& dtype, bool written);

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  nanobind::ndarray<nanobind::ro> owner_;
  TensorView view_;
};

void bind_array(nanobind::module_& module);

// The addresses of a stream and of an event.
using AfterArguments = std::tuple<std::uintptr_t, std::uintptr_t>;
After to_after(const AfterArguments& arguments);

// A DLPack and buffer object for a dense tensor that `owner` keeps alive. With `raw`, its elements
// are unsigned integers, for libraries that lack its dtype.
nanobind::object export_array(const TensorView& tensor, nanobind::handle owner, bool raw);

}  // namespace kvlane::python
