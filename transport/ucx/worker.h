// A UCX worker with one endpoint: the part of a link that outlives it until UCX has let go.
//
// Every link has a worker of its own. All senders to a worker share its shared-memory queue, where
// one that dies can block the rest, and only destroying a worker is sure to end its operations.
#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "transport/ucx/context.h"
#include "transport/ucx/wire.h"

namespace kvlane::transport::ucx {

class Worker {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kBusyPoll{10};

  struct Handlers {
    // `data` is valid during the call only.
    std::function<void(const Signal&, std::span<const std::byte> data)> on_signal;
    std::function<void(const Error&)> on_failure;
  };

  static Result<std::unique_ptr<Worker>> create(Context& context);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  // For the link.

  void listen(Handlers handlers) { handlers_ = std::move(handlers); }
  [[nodiscard]] LinkAddress address() const { return {context_.settings(), address_}; }
  Result<> connect(const LinkAddress& peer);
  [[nodiscard]] bool usable() const { return endpoint_ != nullptr && !silenced_; }
  // The lanes that carry chunks, as "ucx tcp/lo".
  [[nodiscard]] std::string route() const;

  void send(const Signal& signal);
  // Sends as many bytes as `fill` writes into a staging slot. False if no slot is free, or if it
  // writes none. With `eager` they go at once; otherwise the receiver fetches them.
  bool send(const Signal& signal, bool eager, const std::function<std::size_t(const Slot&)>& fill);
  // The receiver fetches it. `keep` is held until then.
  void send_from_device(const Signal& signal, std::span<const std::byte> chunk,
                        std::shared_ptr<const void> keep);
  [[nodiscard]] bool has_gpu_direct() const { return context_.has_gpu_direct(); }

  // Reports `error`, after which no handler is called.
  void fail(const Error& error);
  // Silences the handlers and aborts what is in flight.
  void close();

  // For the transport.

  [[nodiscard]] int descriptor() const { return descriptor_; }
  // Does what there is to do, and parks once it has been quiet for a moment. A parked worker isn't
  // polled until its descriptor is readable and the transport unparks it.
  void progress(Clock::time_point now);
  [[nodiscard]] bool parked() const { return parked_; }
  void unpark();
  // It waits for something that its descriptor may not announce, and so unparks by itself every
  // kBusyPoll.
  [[nodiscard]] bool busy() const { return !operations_.empty() || closed_at_ || !armed_; }
  // Closed, and safe to destroy.
  [[nodiscard]] bool finished(Clock::time_point now) const;

 private:
  // A request that UCX has not completed. It keeps its header and its slot until then.
  struct Operation {
    Worker* worker;
    Signal signal{};
    Staging* staging = nullptr;
    std::span<std::byte> slot{};
    bool fetches = false;
    std::shared_ptr<const void> device_memory{};  // Owns the slot, if that is a GPU's.
  };
  // A chunk that the sender has announced, and that waits for a slot.
  struct Announced {
    Signal signal;
    void* descriptor;
    std::size_t bytes;
  };

  explicit Worker(Context& context) : context_(context) {}

  // An operation, which has no staging if no slot is free.
  Result<Operation> find_slot(Direction direction);
  // An operation with a staging slot, or null.
  Operation* lend_slot(Direction direction, const Signal& signal);
  static ucp_request_param_t params_for(Operation& operation);
  void post_send(Operation& operation, bool eager);
  void fetch_announced();
  // Takes what a UCX call returned for `operation`.
  void posted(Operation& operation, ucs_status_ptr_t request);
  void complete(Operation& operation, ucs_status_t status);
  ucs_status_t on_message(std::span<const std::byte> header, void* data, std::size_t bytes,
                          bool announced);

  Context& context_;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  std::string address_;
  int descriptor_ = -1;
  Handlers handlers_;
  bool silenced_ = false;
  // For when stalled peers sit on the whole pool.
  std::optional<Staging> own_slot_;
  std::optional<Clock::time_point> starving_since_;
  std::list<Operation> operations_;
  std::deque<Announced> announced_;
  bool parked_ = false;
  bool armed_ = false;
  Clock::time_point active_at_ = Clock::now();
  std::optional<Clock::time_point> closed_at_;
};

}  // namespace kvlane::transport::ucx
