#include "agent/data_path.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "agent/direct_path.h"
#include "core/error.h"
#include "core/log.h"
#include "core/thread.h"

namespace kvlane {

using protocol::Node;
using protocol::PeerId;
using protocol::Time;

Result<> DataPath::start() {
  if (cache_.gpu != nullptr) {
    KVLANE_ASSIGN(device_, DeviceChunks::create(cache_));
  }
  KVLANE_ASSIGN(thread_, start_thread("kvlane-data", [this] { run(); }));
  return {};
}

void DataPath::post(Command command) {
  const std::scoped_lock lock(mutex_);
  commands_.push_back(std::move(command));
  if (commands_.size() == 1) transport_->wake();
}

void DataPath::stop() {
  stopping_ = true;
  transport_->wake();
  if (thread_.joinable()) thread_.join();
}

void DataPath::run() {
  const auto visit = Gpu::visit(cache_.gpu);
  if (!visit) log(LogLevel::warning, "{}", visit.error().message);
  std::vector<Command> commands;
  while (!stopping_) {
    {
      const std::scoped_lock lock(mutex_);
      std::swap(commands, commands_);
    }
    for (const Command& command : commands) std::visit([this](auto& c) { apply(c); }, command);
    commands.clear();

    if (device_) device_->retire();
    const bool sent = send_round();
    const bool busy = device_ && device_->busy();
    transport_->progress(/*may_sleep=*/!sent && !busy);
    if (busy && !sent) device_->pause();
  }
  if (device_) device_->retire(/*wait=*/true);
  links_.clear();
  while (reads_ != 0) transport_->progress(/*may_sleep=*/true);
}

// One chunk for each peer in turn, except that those who have fallen behind catch up first. Ranks
// that take different heads of the same tokens then stay in step, and read what the caches hold.
bool DataPath::send_round() {
  // In chunks. It bounds how long the others can be made to wait.
  constexpr std::int64_t kMostLag = 64;
  waiting_.clear();
  for (auto& entry : links_) {
    if (entry.second.has_work || !entry.second.ahead.empty()) waiting_.push_back(&entry);
  }
  if (waiting_.empty()) {
    for (auto& [peer, link] : links_) link.chunks = 0;
    return false;
  }
  std::ranges::stable_sort(waiting_, {}, [](const auto* entry) { return entry->second.chunks; });
  const std::int64_t least = waiting_.back()->second.chunks - kMostLag;
  std::optional<std::int64_t> turn;
  for (auto* entry : waiting_) {
    Link& link = entry->second;
    link.chunks = std::max(link.chunks, least);
    if (link.chunks > turn.value_or(link.chunks)) break;
    if (send(entry->first, link)) turn = link.chunks++;
  }
  return turn.has_value();
}

// Returns whether the link has had its turn.
bool DataPath::send(PeerId peer, Link& link) {
  if (link.receiver != nullptr) return read(peer, link);
  if (!device_)
    return link.sender->try_send([&](const auto& slot) { return gather(peer, link, slot); });
  gather_ahead(peer, link);
  if (link.ahead.empty() || !link.ahead.front()->packed) return false;
  const auto& chunk = link.ahead.front();
  const auto fill = [&](const transport::Slot& slot) {
    std::ranges::copy(chunk->bytes, slot.bytes.begin());
    return chunk->bytes.size();
  };
  if (*chunk->packed) {
    if (!(chunk->on_device ? link.sender->try_send_from_device(chunk->bytes, chunk)
                           : link.sender->try_send(fill)))
      return false;
    count(link, static_cast<std::int64_t>(chunk->bytes.size() - sizeof(ChunkHeader)));
  }
  link.ahead.pop_front();
  return true;
}

bool DataPath::read(PeerId peer, Link& link) {
  return link.receiver->try_read([&](std::size_t max_bytes) -> std::optional<transport::Read> {
    std::optional<protocol::Chunk> chunk;
    step_([&](Node& node, Time now) {
      chunk = node.begin_read(now, peer, static_cast<std::int64_t>(max_bytes));
    });
    link.has_work = chunk.has_value();
    if (!chunk) return std::nullopt;
    if (!link.read_meter) link.read_meter = metrics_.meter_link(link.read_route, /*sender=*/false);
    link.read_meter(chunk->range.bytes);
    ++reads_;
    return transport::Read{
        begin_read(link.source, cache_, *chunk),
        [this, chunk = *chunk, route = link.read_route](const Result<>& outcome) {
          --reads_;
          step_([&](Node& node, Time now) { node.end_read(now, chunk, outcome, route); });
        }};
  });
}

std::optional<protocol::Chunk> DataPath::next_chunk(PeerId peer, Link& link) {
  std::optional<protocol::Chunk> chunk;
  step_([&](Node& node, Time now) {
    chunk = node.begin_gather(now, peer, transport::kSlotBytes - sizeof(ChunkHeader));
  });
  link.has_work = chunk.has_value();
  return chunk;
}

// Stalled peers sit on their chunks, so when many have some, each gets only one.
void DataPath::gather_ahead(PeerId peer, Link& link) {
  while (link.has_work && link.ahead.size() < std::clamp<std::size_t>(32 / waiting_.size(), 1,
                                                                      DeviceChunks::kMostAhead)) {
    const auto chunk = next_chunk(peer, link);
    if (!chunk) return;
    link.ahead.push_back(device_->pack(*chunk, link.sender->reads_device_memory(),
                                       [this, peer, chunk](const Result<bool>& packed) {
                                         step_([&](Node& node, Time) {
                                           if (!packed) node.abort(chunk->request, packed.error());
                                           node.end_gather(*chunk);
                                           if (!packed) node.drop_chunk(peer);
                                         });
                                       }));
  }
}

Result<DataPath::Link> DataPath::open(const protocol::OpenLink& command) {
  const PeerId peer = command.peer;
  const transport::LinkEvents events{
      .on_chunk = [this, peer](auto bytes) { insert(peer, bytes); },
      .on_failure = [this, peer](const Error& error) { report_failure(peer, error); }};
  const transport::LinkTerms terms{command.transport, command.same_host, command.direct.map,
                                   command.direct.read};
  Link link;
  if (command.sender) {
    KVLANE_ASSIGN(auto sender, transport_->open_sender(terms, events));
    link.sender = sender.get();
    link.end = std::move(sender);
  } else {
    KVLANE_ASSIGN(auto receiver, transport_->open_receiver(terms, events));
    link.receiver = receiver.get();
    link.end = std::move(receiver);
  }
  return link;
}

void DataPath::apply(const protocol::OpenLink& command) {
  auto link = open(command);
  if (!link) return report_failure(command.peer, link.error());
  step_([&](Node& node, Time) { node.link_opened(command.peer, link->end->address()); });
  links_.emplace(command.peer, std::move(*link));
}

void DataPath::apply(const protocol::ConnectLink& command) {
  const auto found = links_.find(command.peer);
  if (found == links_.end()) return;
  Link& link = found->second;
  const auto connected = link.end->connect(command.address);
  if (!connected) return report_failure(command.peer, connected.error());
  if (!command.source) return;
  const auto pool = link.receiver->open_pool();
  const auto source = pool ? view_source(*pool, command) : pool.error();
  if (source) std::tie(link.source, link.read_route) = std::tie(*source, pool->route);
  step_([&](Node& node, Time) { node.source_opened(command.peer, source); });
}

void DataPath::apply(const protocol::WakeLink& command) {
  if (const auto link = links_.find(command.peer); link != links_.end()) {
    link->second.has_work = true;
  }
}

void DataPath::apply(const protocol::HangUp& command) { links_.erase(command.peer); }

void DataPath::report_failure(PeerId peer, const Error& error) {
  step_([&](Node& node, Time) { node.link_failed(peer, error); });
}

void DataPath::count(Link& link, std::int64_t bytes) {
  if (!link.meter) link.meter = metrics_.meter_link(link.end->route(), link.sender != nullptr);
  link.meter(bytes);
}

std::size_t DataPath::gather(PeerId peer, Link& link, const transport::Slot& slot) {
  const auto chunk = next_chunk(peer, link);
  if (!chunk) return 0;
  count(link, chunk->range.bytes);
  std::size_t bytes = 0;
  const auto write = [&](Stores stores) {
    bytes = pack(cache_, *chunk, slot.bytes, stores);
    return bytes;
  };
  if (slot.shared) {
    link.stores.write_with(write);
  } else {
    write(Stores::cached);
  }
  step_([&](Node& node, Time) { node.end_gather(*chunk); });
  return bytes;
}

void DataPath::insert(PeerId peer, std::span<const std::byte> bytes) {
  // A damaged header doesn't say whose chunk was lost, so all of the peer's pulls must fail.
  const auto header = ChunkHeader::read(bytes);
  if (!header) return report_failure(peer, header.error());
  Link& link = links_.at(peer);
  count(link, header->range.bytes);
  std::optional<protocol::Chunk> chunk;
  step_([&](Node& node, Time) { chunk = node.begin_insert(peer, header->range); });
  if (!chunk) return;
  const auto end = [&step = step_](const protocol::Chunk& ended, const Result<bool>& intact,
                                   const std::string& route) {
    step([&](Node& node, Time) {
      if (!intact) node.abort(ended.request, intact.error());
      node.end_insert(ended, intact.value_or(false), route);
    });
  };
  if (device_) {
    return device_->unpack(*chunk, *header, bytes,
                           [end, chunk, route = link.end->route()](const Result<bool>& intact) {
                             end(*chunk, intact, route);
                           });
  }
  bool intact = false;
  const auto write = [&](Stores stores) {
    intact = unpack(cache_, *chunk, *header, bytes, stores);
    return bytes.size();
  };
  if (stores_for(chunk->selection->bytes()) == Stores::cached) {
    write(Stores::cached);
  } else {
    link.stores.write_with(write);
  }
  end(*chunk, intact, link.end->route());
}

}  // namespace kvlane
