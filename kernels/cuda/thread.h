// What the kernels' bodies share. They compile for the host too, where tests run their whole grids.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define KVLANE_BODY __host__ __device__ __forceinline__
#else
#define KVLANE_BODY inline
#endif

// An array stays in registers only if every index into it is a constant.
#ifdef __CUDA_ARCH__
#define KVLANE_UNROLL _Pragma("unroll")
#else
#define KVLANE_UNROLL
#endif

namespace kvlane::cuda {

inline constexpr std::uint32_t kThreads = 256;  // In a block.

struct Thread {
  [[nodiscard]] constexpr std::uint32_t in_grid() const { return block * kThreads + index; }

  std::uint32_t index;
  std::uint32_t block;
  std::uint32_t blocks;
};

// Divides numbers below 2^31 with a multiplication. A GPU has no instruction for dividing.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(std::int64_t value)
      : value_(static_cast<std::uint32_t>(value)),
        shift_(std::bit_width(value_ - 1)),
        magic_(static_cast<std::uint32_t>((((std::uint64_t{1} << shift_) - value_) << 32) / value_ +
                                          1)) {}

  [[nodiscard]] constexpr std::uint32_t value() const { return value_; }
  [[nodiscard]] constexpr std::uint32_t divide(std::uint32_t number) const {
    return (static_cast<std::uint32_t>(std::uint64_t{number} * magic_ >> 32) + number) >> shift_;
  }
  [[nodiscard]] constexpr std::uint32_t remainder(std::uint32_t number) const {
    return number - divide(number) * value_;
  }

 private:
  std::uint32_t value_ = 1;
  std::uint32_t shift_ = 0;
  std::uint32_t magic_ = 1;
};

// The widest access.
struct alignas(16) Vector {
  std::array<std::uint32_t, 4> words;
};

// A GPU faults on an access that isn't aligned to its size, and so does the host here.
template <class T>
KVLANE_BODY T load(const std::byte* from) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(from));
  return *reinterpret_cast<const T*>(from);
#else
  if (reinterpret_cast<std::uintptr_t>(from) % sizeof(T) != 0) __builtin_trap();
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class T>
KVLANE_BODY void store(T value, std::byte* to) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(to));
  *reinterpret_cast<T*>(to) = value;
#else
  if (reinterpret_cast<std::uintptr_t>(to) % sizeof(T) != 0) __builtin_trap();
  std::memcpy(to, &value, sizeof value);
#endif
}

// Every thread of the warp must call it, with the same `total`.
KVLANE_BODY void add_to(std::uint64_t* total, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  for (int distance = 16; distance != 0; distance /= 2)
    value += __shfl_down_sync(~0U, value, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
#else
  *total += value;
#endif
}

// Every thread calls it once, after its add_to. True for one, which then sees what all have added.
KVLANE_BODY bool is_last(std::uint32_t* arrivals, Thread thread) {
#ifdef __CUDA_ARCH__
  if (threadIdx.x % 32 != 0) return false;
  __threadfence();
  const bool last = atomicAdd(arrivals, 1) + 1 == thread.blocks * (kThreads / 32);
  __threadfence();
  return last;
#else
  return ++*arrivals == thread.blocks * kThreads;
#endif
}

// Each call gets another number.
KVLANE_BODY std::uint32_t take_number(std::uint32_t* count) {
#ifdef __CUDA_ARCH__
  return atomicAdd(count, 1);
#else
  return (*count)++;
#endif
}

KVLANE_BODY void raise_to(std::uint32_t* largest, std::uint32_t value) {
#ifdef __CUDA_ARCH__
  const unsigned alike =
      __match_any_sync(__activemask(), reinterpret_cast<unsigned long long>(largest));
  value = __reduce_max_sync(alike, value);
  if (threadIdx.x % 32 == __ffs(alike) - 1) atomicMax(largest, value);
#else
  if (value > *largest) *largest = value;
#endif
}

}  // namespace kvlane::cuda
