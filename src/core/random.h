#pragma once

#include <cstdint>

namespace kvlane {

// From the kernel's generator, so it can't be guessed and differs between forked processes.
std::uint64_t secure_random();

}  // namespace kvlane
