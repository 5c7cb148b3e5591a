#include "protocol/links.h"

#include <algorithm>
#include <utility>

namespace kvlane::protocol {

Result<bool> Links::connect(std::int64_t index) {
  if (failed_) return false;
  if (index >= std::ssize(links_) || std::exchange(links_[index].connected, true))
    return Error{ErrorKind::corrupt, "a link address came out of turn"};
  return true;
}

bool Links::fail() { return !std::exchange(failed_, true); }

void Links::count_chunks(std::int64_t index, std::int64_t chunks) {
  for (Account* account : {&links_.at(index).account, &total_}) {
    account->chunks += chunks;
    account->owes_since.reset();
  }
}

void Links::begin_read(Time now, std::int64_t index) {
  if (links_.at(index).account.reads++ == 0) links_[index].read_at = now;
}

void Links::end_read(Time now, std::int64_t index) {
  Link& link = links_.at(index);
  --link.account.reads;
  link.account.owes_since.reset();
  link.read_at = now;
}

std::optional<Time> Links::reading_since() const {
  std::optional<Time> since;
  for (const Link& link : links_) {
    if (link.account.reads != 0) since = std::min(link.read_at, since.value_or(Time::max()));
  }
  return since;
}

Heartbeat Links::report(bool backlog) const {
  Heartbeat heartbeat{total_.chunks + (backlog ? 1 : 0)};
  for (const Link& link : links_) heartbeat.by_link.push_back(link.account.chunks);
  return heartbeat;
}

bool Links::Account::is_overdue(Time now, std::int64_t sent, Duration patience) {
  if (sent <= chunks && reads == 0) {
    owes_since.reset();
    return false;
  }
  owes_since = owes_since.value_or(now);
  return now - *owes_since >= patience;
}

// A busy link must not hide a dead one, so each has its own account.
bool Links::are_mute(Time now, const Heartbeat& report, Duration patience) {
  bool mute = total_.is_overdue(now, report.chunks, patience);
  for (std::size_t i = 0; i < links_.size(); ++i) {
    const std::int64_t sent = i < report.by_link.size() ? report.by_link[i] : 0;
    mute |= links_[i].account.is_overdue(now, sent, patience);
  }
  return mute;
}

}  // namespace kvlane::protocol
