// The kernels that list the bytes in which two arrays differ, and that apply such a list.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/thread.h"

namespace kvlane::cuda {

constexpr std::uint32_t change_of(std::int64_t place, std::uint8_t value) {
  return static_cast<std::uint32_t>(place) << 8 | value;
}

// In any order. It counts those too for which there is no room.
struct ListChanges {
  [[nodiscard]] constexpr std::int64_t threads() const { return bytes / 8; }

  KVLANE_BODY void operator()(Thread thread) const {
    const std::uint32_t first = thread.in_grid() * 8;
    if (first >= bytes) return;
    const auto word = load<std::uint64_t>(now + first);
    const std::uint64_t difference = word ^ load<std::uint64_t>(before + first);
    for (std::uint32_t i = 0; i < 8 && difference != 0; ++i) {
      if ((difference >> 8 * i & 0xFF) == 0) continue;
      if (const std::uint32_t place = take_number(count); place < room)
        store(change_of(first + i, static_cast<std::uint8_t>(word >> 8 * i)), list + 4UL * place);
    }
  }

  const std::byte* now;
  const std::byte* before;
  std::byte* list;
  std::uint32_t* count;
  std::uint32_t bytes;  // A multiple of 8.
  std::uint32_t room;
};

// It does nothing if the list has overflowed.
struct ApplyChanges {
  [[nodiscard]] constexpr std::int64_t threads() const { return room; }

  KVLANE_BODY void operator()(Thread thread) const {
    const auto listed = load<std::uint32_t>(count);
    if (listed > room || thread.in_grid() >= listed) return;
    const auto change = load<std::uint32_t>(list + 4UL * thread.in_grid());
    if (change >> 8 < bytes) store(static_cast<std::uint8_t>(change), values + (change >> 8));
  }

  const std::byte* list;
  const std::byte* count;
  std::byte* values;
  std::uint32_t bytes;
  std::uint32_t room;
};

}  // namespace kvlane::cuda
