// What an agent says of its data path in its hello.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kvlane::protocol {

enum class Path : std::uint8_t { automatic, packed, direct };

// As users and the wire spell each Path.
inline constexpr auto kPathNames = std::to_array<std::string_view>({"auto", "packed", "direct"});

struct DirectWish {
  Path path = Path::automatic;
  bool reads = false;     // It allows peers to reach its cache, and itself to reach theirs.
  bool mappable = false;  // Its cache is in host memory that can be mapped.
  bool maps = false;      // It can copy from such a mapping.
  bool exports = false;   // Its cache is in a GPU's memory that was allocated to be mapped.
};

// A link with an agent that states no capacity has these.
inline constexpr std::int64_t kPlainSlotBytes = 512 << 10;
inline constexpr std::int64_t kPlainWindow = 8;

inline constexpr std::int64_t kMaxLinks = 64;  // With one peer.

struct Capacity {
  std::int64_t slot_bytes = 0;  // The longest chunk that it can take. 0: it states no capacity.
  std::int64_t window = kPlainWindow;
  std::int64_t cards = 1;
  std::int64_t lanes_per_card = 1;
  bool gpu = false;  // Its cache is on one.
  std::int64_t most_links = kMaxLinks;
};

}  // namespace kvlane::protocol
