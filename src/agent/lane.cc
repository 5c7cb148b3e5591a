#include "agent/lane.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/thread.h"
#include "device/gpu.h"

namespace kvlane {

Result<std::unique_ptr<Lane>> Lane::start(const LocalCache& cache, transport::Loop& setup_loop,
                                          std::int64_t number, std::vector<int> cpus) {
  KVLANE_ASSIGN(auto loop, transport::Loop::create());
  std::unique_ptr<Lane> lane(new Lane(cache, setup_loop, std::move(loop)));
  if (cache.gpu != nullptr) {
    KVLANE_ASSIGN(lane->gpu_copier_, make_gpu_copier(cache, *lane->loop_));
  }
  KVLANE_ASSIGN(lane->thread_, start_thread(fmt::format("kvlane-lane-{}", number),
                                            [&self = *lane, cpus = std::move(cpus)] {
                                              const KeptToCpus near(cpus);
                                              self.run();
                                            }));
  return lane;
}

std::shared_ptr<Copier> Lane::make_copier(Packers& packers) const {
  return add_parcels(gpu_copier_ ? gpu_copier_ : make_host_copier(cache_), cache_.gpu, packers,
                     *loop_);
}

void Lane::adopt(protocol::LinkId link, std::unique_ptr<Channel> channel) {
  loop_->post([this, link, adopted = std::shared_ptr(std::move(channel))]() mutable {
    adopted->link().start(*loop_);
    channels_.emplace(link, Entry{std::move(adopted)});
  });
}

void Lane::wake(protocol::LinkId link) {
  loop_->post([this, link] {
    if (const auto found = channels_.find(link); found != channels_.end())
      found->second.channel->wake();
  });
}

void Lane::drop(protocol::LinkId link) {
  loop_->post([this, link] {
    if (auto dropped = channels_.extract(link)) close(dropped.mapped());
  });
}

void Lane::stop() {
  loop_->post([this] {
    stopping_ = true;
    for (auto& [link, entry] : std::exchange(channels_, {})) close(entry);
  });
  thread_.join();
}

void Lane::close(Entry& entry) {
  entry.channel->close();
  closing_.push_back(std::move(entry.channel));
}

void Lane::retire_idle() {
  for (std::shared_ptr<Channel>& channel : closing_) {
    if (channel->busy()) continue;
    channel->link().stop();
    setup_loop_.post([last = std::move(channel)]() mutable { last.reset(); });
  }
  std::erase(closing_, nullptr);
}

void Lane::run() {
  const auto visit = Gpu::visit(cache_.gpu);
  if (!visit) log(LogLevel::warning, "{}", visit.error().message);
  while (!stopping_ || !closing_.empty()) {
    loop_->progress(/*may_sleep=*/!give_turns());
    retire_idle();
  }
}

// One turn for each channel, except that those who have fallen behind catch up first. Ranks that
// take different heads of the same tokens then stay in step, and read what the caches hold.
bool Lane::give_turns() {
  // In turns. It bounds how long the others can be made to wait.
  constexpr std::int64_t kMostLag = 64;
  waiting_.clear();
  for (auto& [link, entry] : channels_) {
    if (entry.channel->has_work()) waiting_.push_back(&entry);
  }
  if (waiting_.empty()) {
    for (auto& [link, entry] : channels_) entry.turns = 0;
    return false;
  }
  std::ranges::stable_sort(waiting_, {}, &Entry::turns);
  const std::int64_t least = waiting_.back()->turns - kMostLag;
  std::optional<std::int64_t> round;
  for (Entry* entry : waiting_) {
    entry->turns = std::max(entry->turns, least);
    if (entry->turns > round.value_or(entry->turns)) break;
    if (entry->channel->take_turn()) round = entry->turns++;
  }
  return round.has_value();
}

}  // namespace kvlane
