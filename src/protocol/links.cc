#include "protocol/links.h"

namespace kvlane::protocol {

bool LinkState::is_overdue(Time now, std::int64_t sent, bool more, Duration patience) {
  if (sent <= chunks && reads == 0 && !more) {
    owes_since.reset();
    return false;
  }
  owes_since = owes_since.value_or(now);
  return now - *owes_since >= patience;
}

LinkState* Links::find(LinkId id) {
  if (id.index >= std::ssize(all)) return nullptr;
  LinkState& link = all[id.index];
  return link.id == id && link.stage != LinkState::Stage::closed ? &link : nullptr;
}

void Links::delivered(LinkState& link) {
  link.owes_since.reset();
  link.failures = 0;
  outage.reset();
}

void Links::begin_read(Time now, LinkId id) {
  LinkState& link = *find(id);
  if (link.reads++ == 0) link.read_at = now;
}

void Links::end_read(Time now, LinkId id) {
  LinkState* link = find(id);
  if (link == nullptr) return;
  --link->reads;
  link->read_at = now;
  delivered(*link);
}

}  // namespace kvlane::protocol
