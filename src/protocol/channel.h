// The choice of how KV travels between two agents. All of it is made here.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "cache/local_cache.h"
#include "cache/plan.h"
#include "kvlane/result.h"
#include "protocol/message.h"

namespace kvlane::protocol {

Result<Path> parse_path(std::string_view text);

// What follows from the two hellos, and so is the same at both ends.
struct ChannelTerms {
  [[nodiscard]] bool direct() const { return map || read; }

  Result<std::string> transport{};
  bool same_host = false;
  // Chunks are always possible. With these, decode also tries to reach prefill's cache by itself.
  bool map = false;
  bool read = false;
  bool forced = false;  // One side asked for the direct path by name.
  bool heals = false;   // A connection or a link that is lost gets replaced.

  std::int64_t links = 1;
  std::int64_t cards = 1;  // Link number i takes each side's card i % cards.
  std::int64_t slot_bytes = kPlainSlotBytes;
  std::int64_t window = kPlainWindow;
  bool labelled = false;     // A chunk's header travels apart, so that its data may be in a GPU.
  bool device_ring = false;  // Decode tries to map a ring in prefill's GPU.
};

ChannelTerms choose_channel(const Hello& prefill, const Hello& decode);

// Prefill's cache, as decode has come to see it.
struct Source {
  std::shared_ptr<const LocalCache> cache{};
  bool mapped = false;
  bool hardware = false;
};

// Below this, one lane can't post reads as fast as a card of 200 Gb/s carries them.
inline constexpr std::int64_t kLongRunBytes = 16 << 10;

// Whether pulls that convert nothing should read through the link.
bool is_worth_reading(const Source& source, const Plan& plan, const LocalCache& decode);

struct PullPath {
  bool direct = false;
  std::string why_not{};  // If the user expects it to be direct.
};

// For one pull, once the links have tried what the terms allow.
PullPath choose_path(const ChannelTerms& terms, const Result<Source>& source, bool worth_reading,
                     bool converts);

}  // namespace kvlane::protocol
