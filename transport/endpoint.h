// A library's endpoint with one peer: the part of a link that outlives it until the library has let
// go. This class keeps the operations and their buffers; a subclass posts them.
//
// Every link has its own. Neither library can abort one peer's operations on a shared one, and all
// senders to a UCX worker share a queue, where one that dies can block the rest.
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
#include <vector>

#include "transport/staging.h"
#include "transport/wire.h"

namespace kvlane::transport {

// A run that lies within one region on either side.
struct Transfer {
  Read::Run run;
  LinkMemory* memory;  // That holds `run.here`.
  std::size_t key;     // Of the peer's region, counted in the order of add_key.
};

class Endpoint {
 public:
  using Clock = std::chrono::steady_clock;

  struct Handlers {
    // `data` is valid during the call only.
    std::function<void(const Signal&, std::span<const std::byte> data)> on_signal;
    std::function<void(const Error&)> on_failure;
  };

  struct Traits {
    std::string route;           // As "tcp/lo".
    bool hardware = false;       // A device does its reads.
    bool device_memory = false;  // And may read a GPU's memory.
    bool cma = false;            // Its reads need the right to trace the peer.
    bool lends = false;          // A chunk keeps the sender's slot until its credit comes.
  };

  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  // By now the subclass has closed the library's endpoint, and so ended what was in flight.
  virtual ~Endpoint();

  // For the link.

  void listen(Handlers handlers) { handlers_ = std::move(handlers); }
  [[nodiscard]] virtual std::string address() const = 0;
  Result<> connect(std::string_view address);
  [[nodiscard]] bool usable() const { return connected_ && !silenced_; }
  // These need the connection.
  [[nodiscard]] virtual Traits traits() const = 0;
  virtual Result<> check_peer_can_send_chunks() const { return {}; }

  void send(const Signal& signal);
  // Sends as many bytes as `fill` writes into a staging slot. False if no slot is free, or if it
  // writes none. With `push`, the receiver isn't asked to fetch them, if the library can help it.
  bool send_chunk(std::uint32_t slot, bool push,
                  const std::function<std::size_t(const Slot&)>& fill);
  // `keep` is held until the receiver has fetched it.
  void send_from_device(std::uint32_t slot, std::span<const std::byte> chunk, Device device,
                        std::shared_ptr<const void> keep);

  // What the peer passes to add_key, to read that memory.
  virtual Result<std::string> key_of(LinkMemory& memory) = 0;
  virtual Result<> add_key(std::string_view key) = 0;
  // kSlotBytes at most, in all. Read::done says when `done` is called.
  void read(std::vector<Transfer> transfers, std::function<void(const Result<>&)> done);
  [[nodiscard]] std::size_t reads() const { return readings_.size(); }

  // Reports `error`, after which no handler is called.
  void fail(const Error& error);
  // Silences the handlers and aborts what is in flight.
  void close();

  // For the transport.

  // Readable when a parked endpoint has work. Negative if there is none.
  [[nodiscard]] virtual int descriptor() const = 0;
  // Does what there is to do, and parks once it has been quiet for a moment. A parked endpoint
  // isn't polled until the transport unparks it, or its poll_interval has passed.
  void progress(Clock::time_point now);
  [[nodiscard]] bool parked() const { return parked_; }
  void unpark();
  // Unset unless it waits for something that its descriptor may not announce.
  [[nodiscard]] std::optional<std::chrono::milliseconds> poll_interval(Clock::time_point now) const;
  // Closed, and to be destroyed now.
  [[nodiscard]] bool finished(Clock::time_point now) const;

 protected:
  // A chunk that the sender has announced, and where the library finds it.
  struct Announced {
    Signal signal{};
    void* descriptor = nullptr;
    std::string place{};
  };

  struct Reading {
    std::vector<Transfer> transfers;
    std::function<void(const Result<>&)> done;
    std::size_t posted = 0;
    std::size_t completed = 0;
    Result<> outcome{};
  };

  // It keeps its header and its buffer until the library has completed it.
  struct Operation {
    enum class Kind : std::uint8_t { signal, chunk, fetch, read, close };

    Kind kind;
    Signal signal{};
    LinkMemory* memory = nullptr;
    std::span<std::byte> bytes{};
    bool push = false;
    Announced source{};                     // Of a fetch.
    std::span<const Transfer> transfers{};  // Of a read.

    Endpoint* owner = nullptr;
    std::list<Operation>::iterator self{};
    SlotPool* slots = nullptr;
    Reading* reading = nullptr;
    std::shared_ptr<const void> keep{};
    std::unique_ptr<LinkMemory> own_memory{};
  };

  Endpoint(Staging& staging, std::size_t runs_per_read, Clock::duration close_time)
      : staging_(staging), runs_per_read_(runs_per_read), close_time_(close_time) {}

  virtual Result<> reach(std::string_view address) = 0;
  // False if the library has no room now. Otherwise `complete` follows, perhaps within the call.
  virtual bool post(Operation& operation) = 0;
  // Returns whether anything happened.
  virtual bool poll() = 0;
  // Returns whether the descriptor will announce the next event.
  virtual bool arm() = 0;
  // Gives up the connection, and the chunks that will not be fetched.
  virtual void abort(const std::deque<Announced>& unfetched) = 0;
  // After abort: whether the library must still be polled before its endpoint may be closed.
  [[nodiscard]] virtual bool lingers() const { return false; }

  Operation& add(Operation operation);
  void complete(Operation& operation, const Result<>& outcome);
  void deliver(const Signal& signal, std::span<const std::byte> data) const;
  // Returns whether the chunk is kept, to be fetched once a slot is free.
  bool announce(Announced chunk);

 private:
  // An operation on a staging slot, or null.
  Operation* lend_slot(SlotUse use);
  Result<std::pair<SlotPool*, std::byte*>> find_slot(SlotUse use);
  void submit(Operation& operation);
  void post_waiting();
  void fetch_announced();
  void begin_reads();
  void end_readings();

  Staging& staging_;
  std::size_t runs_per_read_;
  // How long its operations get to complete after close, before it is destroyed under them.
  Clock::duration close_time_;
  Handlers handlers_;
  bool connected_ = false;
  bool silenced_ = false;
  std::unique_ptr<SlotPool> own_slot_;  // For when stalled peers sit on the whole slot pool.
  std::optional<Clock::time_point> starving_since_;
  std::size_t held_slots_ = 0;  // Of the shared slot pool.
  std::list<Operation> operations_;
  std::deque<Operation*> waiting_;  // For room in the library.
  std::deque<Announced> announced_;
  std::list<Reading> readings_;
  bool parked_ = false;
  bool armed_ = false;
  Clock::time_point active_at_ = Clock::now();
  Clock::time_point polled_at_ = active_at_;
  std::optional<Clock::time_point> closed_at_;
};

}  // namespace kvlane::transport
