#include "transport/card_watch.h"

#include <linux/rtnetlink.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/thread.h"

namespace kvlane::transport {
namespace {

// The kernel announces changes of interfaces, but those of an RDMA port only to who has opened it.
constexpr int kIntervalMs = 50;

}  // namespace

Result<std::unique_ptr<CardWatch>> CardWatch::start(const std::vector<Card>& cards,
                                                    OnChange on_change) {
  std::unique_ptr<CardWatch> self(new CardWatch);
  for (std::size_t card = 0; card < cards.size(); ++card) {
    const std::string& device = cards[card].device;
    if (!device.empty() && device != "lo") self->watched_.push_back({card, device});
  }
  if (self->watched_.empty()) return nullptr;
  self->news_ = Descriptor(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  self->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  sockaddr_nl groups{};
  groups.nl_family = AF_NETLINK;
  groups.nl_groups = RTMGRP_LINK;
  if (!self->stop_) return errno_error("can't watch the network devices");
  // Some sandboxes give no news.
  if (bind(self->news_.get(), reinterpret_cast<sockaddr*>(&groups), sizeof groups) != 0)
    self->news_ = Descriptor();
  KVLANE_ASSIGN(self->thread_,
                start_thread("kvlane-cards", [&watch = *self, on_change = std::move(on_change)] {
                  watch.run(on_change);
                }));
  return self;
}

CardWatch::~CardWatch() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void CardWatch::run(const OnChange& on_change) {
  const bool polls = !news_ || std::ranges::any_of(watched_, [](const Watched& one) {
    return is_rdma_card(one.device);
  });
  std::array<pollfd, 2> ready{{{news_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
  while (ready[1].revents == 0) {
    // What the news says doesn't matter, so none can be missed.
    while (recv(news_.get(), nullptr, 0, MSG_DONTWAIT | MSG_TRUNC) > 0) continue;
    for (auto& [card, device, up] : watched_) {
      const CardState state = state_of_card(device);
      // Without a descriptor to spare, no card looks up.
      if (state != CardState::up && !Descriptor(eventfd(0, EFD_CLOEXEC))) continue;
      if (std::exchange(up, state == CardState::up) != (state == CardState::up))
        on_change(card, up ? Result<>() : card_is_down(device));
    }
    poll(ready.data(), ready.size(), polls ? kIntervalMs : -1);
  }
}

}  // namespace kvlane::transport
