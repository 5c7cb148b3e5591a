// The thread that moves KV: it owns the transport, gathers chunks and inserts them, or reads.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <variant>
#include <vector>

#include "agent/chunk.h"
#include "agent/device_chunks.h"
#include "agent/metrics.h"
#include "agent/store_chooser.h"
#include "protocol/node.h"
#include "transport/transport.h"

namespace kvlane {

class DataPath {
 public:
  using Command =
      std::variant<protocol::OpenLink, protocol::ConnectLink, protocol::WakeLink, protocol::HangUp>;
  // Runs an event on the node under its lock, and carries out the actions.
  using Step = std::function<void(const std::function<void(protocol::Node&, protocol::Time)>&)>;

  DataPath(const LocalCache& cache, std::unique_ptr<transport::Transport> transport,
           Metrics& metrics, Step step)
      : cache_(cache),
        transport_(std::move(transport)),
        metrics_(metrics),
        step_(std::move(step)) {}

  // These are for any thread.
  Result<> start();
  void post(Command command);
  [[nodiscard]] std::size_t staging_bytes() const { return transport_->staging_bytes(); }
  // Returns once the thread has ended and its links and their reads are gone.
  void stop();

 private:
  struct Link {
    std::unique_ptr<transport::Link> end;
    transport::Sender* sender = nullptr;  // `end` is one of these two.
    transport::Receiver* receiver = nullptr;
    bool has_work = false;
    std::int64_t chunks = 0;  // Sent since all links were last idle.
    StoreChooser stores{};
    Metrics::LinkMeter meter{};  // From its first chunk on, which shows the route.
    std::deque<std::shared_ptr<const DeviceChunks::Staged>> ahead{};  // Of a GPU's cache.
    protocol::Source source{};  // Of the direct path, which has a route of its own.
    std::string read_route{};
    Metrics::LinkMeter read_meter{};
  };

  void run();
  bool send_round();
  bool send(protocol::PeerId peer, Link& link);
  bool read(protocol::PeerId peer, Link& link);
  std::optional<protocol::Chunk> next_chunk(protocol::PeerId peer, Link& link);
  void gather_ahead(protocol::PeerId peer, Link& link);
  void apply(const protocol::OpenLink& command);
  void apply(const protocol::ConnectLink& command);
  void apply(const protocol::WakeLink& command);
  void apply(const protocol::HangUp& command);
  Result<Link> open(const protocol::OpenLink& command);
  void report_failure(protocol::PeerId peer, const Error& error);
  void count(Link& link, std::int64_t bytes);
  std::size_t gather(protocol::PeerId peer, Link& link, const transport::Slot& slot);
  void insert(protocol::PeerId peer, std::span<const std::byte> bytes);

  const LocalCache& cache_;
  std::unique_ptr<DeviceChunks> device_;  // Null for a cache in host memory.
  std::unique_ptr<transport::Transport> transport_;
  Metrics& metrics_;
  Step step_;
  std::map<protocol::PeerId, Link> links_;
  std::vector<std::pair<const protocol::PeerId, Link>*> waiting_;  // Scratch for send_round.
  std::int64_t reads_ = 0;                                         // They may outlast their links.
  std::mutex mutex_;                                               // For commands_.
  std::vector<Command> commands_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvlane
