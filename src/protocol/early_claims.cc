#include "protocol/early_claims.h"

#include "core/error.h"

namespace kvlane::protocol {

Result<> EarlyClaims::add(Entry entry, Time deadline) {
  if (entries_.size() >= kMaxEarlyClaims && !released_.empty()) remove(*released_.begin());
  if (entries_.size() >= kMaxEarlyClaims) {
    return fail(ErrorKind::exhausted, "{} pulls may wait for their offers at once",
                kMaxEarlyClaims);
  }
  const Id id = ++last_id_;
  by_request_.emplace(entry.request_id, id);
  waiting_[{entry.peer, entry.claim}] = id;
  deadlines_.set(id, deadline);
  entries_.emplace(id, std::move(entry));
  return {};
}

void EarlyClaims::release(PeerId peer, ClaimId claim, Reader reader, Result<> outcome) {
  const auto waiting = waiting_.extract({peer, claim});
  if (!waiting) return;
  Entry& entry = entries_.at(waiting.mapped());
  entry.released = reader;
  entry.outcome = std::move(outcome);
  released_.insert(waiting.mapped());
}

void EarlyClaims::drop(PeerId peer, ClaimId claim) {
  if (const auto found = waiting_.find({peer, claim}); found != waiting_.end())
    remove(found->second);
}

void EarlyClaims::drop_peer(PeerId peer) {
  auto next = waiting_.lower_bound({peer, 0});
  while (next != waiting_.end() && next->first.first == peer) remove((next++)->second);
}

std::vector<EarlyClaims::Entry> EarlyClaims::take(const std::string& request_id) {
  std::vector<Entry> taken;
  auto next = by_request_.lower_bound({request_id, 0});
  while (next != by_request_.end() && next->first == request_id)
    taken.push_back(remove((next++)->second));
  return taken;
}

std::optional<EarlyClaims::Entry> EarlyClaims::take_expired(Time now) {
  const auto id = deadlines_.pop_due(now);
  return id ? std::optional(remove(*id)) : std::nullopt;
}

EarlyClaims::Entry EarlyClaims::remove(Id id) {
  Entry entry = std::move(entries_.extract(id).mapped());
  by_request_.erase({entry.request_id, id});
  waiting_.erase({entry.peer, entry.claim});
  released_.erase(id);
  deadlines_.clear(id);
  return entry;
}

}  // namespace kvlane::protocol
