// Claims by request id that came before their offer. Each waits for it until a deadline, and so
// does its release, which the offer must still count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "protocol/deadlines.h"
#include "protocol/readers.h"

namespace kvlane::protocol {

inline constexpr std::size_t kMaxEarlyClaims = 65536;

class EarlyClaims {
 public:
  struct Entry {
    std::string request_id;
    PeerId peer = 0;
    ClaimId claim = 0;
    std::optional<Reader> released{};
    Result<> outcome{};  // Of the release.
  };

  // When full, it forgets the oldest release, whose offer will then lapse.
  Result<> add(Entry entry, Time deadline);
  // These do nothing unless the claim is waiting here.
  void release(PeerId peer, ClaimId claim, Reader reader, Result<> outcome);
  void drop(PeerId peer, ClaimId claim);
  // Its releases stay.
  void drop_peer(PeerId peer);

  // Oldest first.
  std::vector<Entry> take(const std::string& request_id);
  std::optional<Entry> take_expired(Time now);
  [[nodiscard]] Time next_deadline() const { return deadlines_.next(); }

 private:
  using Id = std::uint64_t;
  Entry remove(Id id);

  Id last_id_ = 0;
  std::map<Id, Entry> entries_;
  std::set<std::pair<std::string, Id>> by_request_;
  std::map<std::pair<PeerId, ClaimId>, Id> waiting_;
  std::set<Id> released_;
  Deadlines deadlines_;
};

}  // namespace kvlane::protocol
