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

// Memory that an endpoint may use, and all that it needs to know for that.
struct Enrolled {
  LinkMemory* memory = nullptr;
  void* handle = nullptr;  // The library's.
  std::string key{};       // What the peer passes to add_key, to read it.
};

// A lease, and its pool as the endpoint knows it: null for a ring, which no library touches.
struct Buffer {
  SlotPool::Lease lease;
  const Enrolled* enrolled;
};

// All of it outlives the endpoint.
struct EndpointSetting {
  Staging& staging;
  Loop& setup_loop;
  Gpu* gpu;
  LinkTerms terms;
  SlotUse use;
};

// A run that lies within one region on either side.
struct Transfer {
  Read::Run run;
  const Enrolled* memory;  // That holds `run.here`.
  std::size_t key;         // Of the peer's region, counted in the order of add_key.
};

class Endpoint : public Loop::Watcher {
 public:
  using Clock = std::chrono::steady_clock;

  struct Handlers {
    // Without a buffer, `data` is valid during the call only.
    std::function<void(const Signal&, std::span<std::byte> data, std::optional<Buffer>)> on_signal;
    std::function<void(const Error&)> on_failure;
  };

  struct Traits {
    std::string route;            // As "tcp/lo".
    bool hardware = false;        // A card does its reads.
    bool cma = false;             // Its reads need the right to trace the peer.
    bool pushes = false;          // Chunks of kSlotBytes arrive in the library's own memory.
    bool lends = false;           // A chunk keeps the sender's slot until its credit comes.
    bool emulates_reads = false;  // With messages, so that the peer's thread does the work.
  };

  // Where its slots come from.
  struct Supply {
    SlotPool* pool = nullptr;
    const Enrolled* enrolled = nullptr;
  };

  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  // By now the subclass has closed the library's endpoint, and so ended what was in flight.
  virtual ~Endpoint();

  // For the link, on the set-up loop.

  [[nodiscard]] virtual std::string address() const = 0;
  Result<> connect(std::string_view address);
  // These need the connection. The first may also be called on the link's loop.
  [[nodiscard]] virtual Traits traits() const = 0;
  virtual Result<> check_peer_can_send_chunks() const { return {}; }

  // Registers it, unless that has been done. So the link's loop never does.
  Result<const Enrolled*> enroll(LinkMemory& memory);
  // Before the link starts: lets the peer read it, and lets this end read the peer's.
  virtual std::string expose(const Enrolled& memory) = 0;
  virtual Result<> add_key(std::string_view key) = 0;
  // The GPU's pool if that may and can serve, and otherwise the host's.
  Result<Supply> find_supply(const Traits& traits);

  // For the link, on its loop.

  void start(Loop& loop, Handlers handlers);
  void stop();
  [[nodiscard]] bool usable() const { return loop_ != nullptr && !silenced_; }
  // Runs `work` on the set-up loop, and then what it returns here, unless the link has stopped.
  void off_loop(std::function<std::function<void()>()> work);

  void supply_from(Supply supply) { shared_ = supply; }
  // As SlotPool::take. A link that starves for long gets a slot of its own.
  std::optional<Buffer> take_buffer(std::size_t least, std::size_t most);

  void send(const Signal& signal);
  // With `push`, the receiver isn't asked to fetch the chunk, if the library can help it.
  void send_chunk(const Signal& signal, Buffer buffer, bool push);
  // No transfer is longer than kSlotBytes. Read::done says when `done` is called.
  void read(std::vector<Transfer> transfers, std::function<void(const Result<>&)> done);
  [[nodiscard]] std::size_t reads() const { return readings_.size(); }

  // Reports `error`, after which no handler is called.
  void fail(const Error& error);

  // For the loops.

  // Aborts what is in flight.
  void close();
  // Readable when a parked endpoint has work. Negative if there is none.
  [[nodiscard]] virtual int descriptor() const = 0;
  // Does what there is to do, and parks once it has been quiet for a moment. A parked endpoint
  // isn't polled until its loop unparks it, or its poll_interval has passed. Returns whether
  // anything happened.
  bool progress(Clock::time_point now);
  [[nodiscard]] bool parked() const { return parked_; }
  void unpark();
  void on_ready() override;
  // Unset unless it waits for something that its descriptor may not announce.
  [[nodiscard]] std::optional<std::chrono::milliseconds> poll_interval(Clock::time_point now) const;
  // Closed, and to be destroyed now.
  [[nodiscard]] bool finished(Clock::time_point now) const;

 protected:
  // A chunk that the sender has announced, and where the library finds it.
  struct Announced {
    void keep_pushed() {
      kept.assign(pushed.begin(), pushed.end());
      pushed = kept;
    }

    Signal signal{};
    void* descriptor = nullptr;
    std::string place{};
    std::span<std::byte> pushed{};  // Or the chunk itself, which has come unasked.
    std::vector<std::byte> kept{};  // A copy of that, while no slot is free.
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
    enum class Kind : std::uint8_t { signal, chunk, fetch, read, flush, close };

    Kind kind;
    Signal signal{};
    const Enrolled* memory = nullptr;
    std::span<std::byte> bytes{};
    bool push = false;
    Announced source{};                     // Of a fetch.
    std::span<const Transfer> transfers{};  // Of a read.

    Endpoint* owner = nullptr;
    std::list<Operation>::iterator self{};
    Reading* reading = nullptr;
    std::optional<Buffer> buffer{};
    std::uint64_t word = 0;  // Data that the operation itself holds.
  };

  Endpoint(EndpointSetting setting, std::size_t runs_per_read, Clock::duration close_time)
      : setting_(std::move(setting)), runs_per_read_(runs_per_read), close_time_(close_time) {}

  [[nodiscard]] const LinkTerms& terms() const { return setting_.terms; }
  [[nodiscard]] bool connected() const { return connected_; }

  virtual Result<Enrolled> prepare(LinkMemory& memory) = 0;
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
  // Posts it, now or after those that wait.
  void submit(Operation& operation);
  void complete(Operation& operation, const Result<>& outcome);
  // `data` is the library's own memory.
  void receive(const Signal& signal, std::span<std::byte> data);
  // Returns whether the chunk is kept, to be fetched once a slot is free.
  bool announce(Announced chunk);

 private:
  // Whether a task that was posted for it may still run: `joined` on its loop, `open` on the other.
  struct Life {
    bool joined = false;
    bool open = true;
  };

  void deliver(const Signal& signal, std::span<std::byte> data, std::optional<Buffer> buffer) const;
  void ask_for_own_slot();
  void post_waiting();
  void fetch_announced();
  void begin_reads();
  void end_readings();
  [[nodiscard]] Clock::duration spin_time() const;

  EndpointSetting setting_;
  std::size_t runs_per_read_;
  // How long its operations get to complete after close, before it is destroyed under them.
  Clock::duration close_time_;
  std::shared_ptr<Life> life_ = std::make_shared<Life>();
  Loop* loop_ = nullptr;
  Handlers handlers_;
  bool connected_ = false;
  bool silenced_ = false;

  // The set-up loop's own. The link's loop only follows pointers into them.
  std::deque<Enrolled> enrolled_;
  std::unique_ptr<SlotPool> own_pool_;

  Supply shared_;
  Supply own_;  // For when stalled peers sit on the whole of the shared pool.
  std::size_t held_ = 0;
  std::optional<Clock::time_point> starving_since_;
  bool asked_for_own_ = false;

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
