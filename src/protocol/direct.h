// When a pull takes the direct path. Both ends decide from the two hellos, and so alike.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "cache/local_cache.h"
#include "cache/plan.h"
#include "kvlane/result.h"

namespace kvlane::protocol {

enum class Path : std::uint8_t { automatic, packed, direct };

// As users and the wire spell each Path.
inline constexpr auto kPathNames = std::to_array<std::string_view>({"auto", "packed", "direct"});

Result<Path> parse_path(std::string_view text);

// What one side says of itself in its hello.
struct DirectWish {
  Path path = Path::automatic;
  bool reads = false;     // It allows reads through the link.
  bool mappable = false;  // Its cache can be mapped.
  bool maps = false;      // It can copy from a mapping.
};

struct DirectTerms {
  static DirectTerms of(const DirectWish& prefill, const DirectWish& decode, bool same_host);

  [[nodiscard]] bool possible() const { return map || read; }

  bool map = false;
  bool read = false;
  bool forced = false;
};

// Prefill's cache, as decode has come to see it.
struct Source {
  std::shared_ptr<const LocalCache> cache{};
  bool mapped = false;
  bool hardware = false;
};

// Below this, one thread can't post reads as fast as a card of 200 Gb/s carries them.
inline constexpr std::int64_t kLongRunBytes = 16 << 10;

// Whether pulls that convert nothing should read through the link.
bool is_worth_reading(const Source& source, const Plan& plan, const LocalCache& decode);

}  // namespace kvlane::protocol
