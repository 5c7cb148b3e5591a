// Sending only what has changed. The holder makes a cut's values from its weights and from their
// previous version, and lists the bytes that differ. The reader applies those to what it has, and
// compares checksums. So a reader that only believes itself to hold that version is never misled.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/work.h"
#include "feed/holdings.h"

namespace kvlane::feed {

// The end of such an answer.
struct alignas(16) ChangeSummary {
  Checksum sum{};           // Of the new values.
  std::uint32_t count = 0;  // If it is above the cut's room, the list is of no use.
};

// The room for so many changes, or 0 if sending the cut's values would take no more.
std::int64_t room_for(const Cut& cut, std::int64_t changes);

// For a cut that compares. They are called as cut_on_host and cut_on_gpu are.
Result<> compare_on_host(const Held& held, const Cut& cut, std::byte* answer);
Result<> compare_on_gpu(const Held& held, const Cut& cut, Work& work, Scratch answer,
                        Scratch spare);

ChangeSummary summary_of(const Cut& cut, const std::byte* answer);
// Both find the checksum of what `to` then holds. The GPU leaves it at `answer.host`.
Result<Checksum> apply_on_host(const Cut& cut, const std::byte* answer, const Array& to);
Result<> apply_on_gpu(const Cut& cut, Work& work, Scratch answer, Scratch spare, const Array& to);

}  // namespace kvlane::feed
