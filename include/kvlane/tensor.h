#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"

namespace kvlane {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e5m2,
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  uint8,
  float8_e8m0fnu,  // Scales that are powers of two.
  int32,           // Marlin's packed weights.
};

// The enumerator's own spelling, which is also PyTorch's and NumPy's.
std::string_view name(DType dtype);
std::int64_t element_bytes(DType dtype);
// Takes those names, "fp8_" for "float8_", and "fp8" or "fp8_e4m3" for e4m3fn.
Result<DType> parse_dtype(std::string_view text);

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

// "cpu", or such as "cuda:1".
std::string name(Device device);
// Takes those names, and "cuda" for "cuda:0".
Result<Device> parse_device(std::string_view text);

// The caller's work on a GPU that a call comes after: all that the stream has so far, or else all
// before the event. Neither is used after the call. For host memory both must be null.
struct After {
  void* stream = nullptr;  // A cudaStream_t. Null is the legacy default stream.
  void* event = nullptr;   // A cudaEvent_t that has been recorded.
};

// An array that the caller owns.
struct TensorView {
  void* data = nullptr;  // The element at index zero.
  DType dtype = DType::uint8;
  Device device{};
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};  // In elements, and of any sign. Empty means row-major.
  bool read_only = false;
};

}  // namespace kvlane
