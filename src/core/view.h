// A caller's array, checked and measured in bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

inline constexpr std::size_t kMaxRank = 8;

struct Axis {
  std::int64_t count = 1;
  std::int64_t stride_bytes = 0;

  friend bool operator==(const Axis&, const Axis&) = default;
};

// The addresses [begin, end).
struct Extent {
  static Extent of(const std::byte* data, std::int64_t bytes) {
    return {reinterpret_cast<std::intptr_t>(data), reinterpret_cast<std::intptr_t>(data) + bytes};
  }

  std::intptr_t begin = 0;
  std::intptr_t end = 0;
};

struct View {
  // Refuses what no kernel can work on. Afterwards no offset or size within the view overflows.
  static Result<View> of(const TensorView& tensor);

  // The view at `index` of `axis`, which loses that axis.
  [[nodiscard]] View select(std::size_t axis, std::int64_t index) const;
  // Fails if the view is read-only, or if its strides may give two elements one address.
  Result<> check_writable() const;
  [[nodiscard]] bool empty() const;
  // From its lowest byte to its highest, gaps included.
  [[nodiscard]] Extent extent() const;
  // As "[2, 16, 128]".
  [[nodiscard]] std::string shape() const;

  std::byte* data = nullptr;
  DType dtype = DType::uint8;
  std::vector<Axis> axes;
  bool read_only = false;
  Device device{};
};

}  // namespace kvlane
