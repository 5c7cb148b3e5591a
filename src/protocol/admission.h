// Whether an offer can serve a pull, and what it then sends.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/selection.h"
#include "protocol/peers.h"

namespace kvlane::protocol {

// As `readers`: the offer has no lease, and stands until it is ended.
inline constexpr std::int64_t kAnyReaders = std::numeric_limits<std::int64_t>::max();

struct OfferSpec {
  Nonce nonce{};
  SharedTables blocks{};
  Terms terms{};
  std::int64_t readers = 1;
  std::string weights_version{};
  std::vector<std::int64_t> token_ids{};
  SharedScales scales{};
  bool ready = true;
  bool by_id = false;  // It may be claimed by its request id, without its ticket.
  std::string request_id{};
  bool gated = false;  // Nothing is read until Node::open_gate.
  bool growing = false;
  std::int64_t placed_tokens = 0;          // While it grows: those that `blocks` has entries for.
  Duration lease{};                        // 0: the agent's.
  std::shared_ptr<const Holder> holder{};  // Of weights, in place of blocks.
  std::int64_t catalog_bytes = 0;
  std::optional<Duration> timeout{};
};

Result<SharedSelection> admit_pull(const LocalCache& local, const OfferSpec& offer,
                                   const DecodePeer& peer, const Pull& pull);
Result<SharedParcel> admit_fetch(const OfferSpec& offer, const Fetch& fetch);

}  // namespace kvlane::protocol
