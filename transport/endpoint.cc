#include "transport/endpoint.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"

namespace kvlane::transport {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using std::chrono_literals::operator""us;

// Longer than a chunk takes, so that a busy link never pays for a wake-up.
constexpr auto kSpinTime = 300us;
// How long a link without any slot waits for the shared pool, for each kSlotBytes that its terms
// let a peer sit on, before it gets a slot of its own.
constexpr auto kStarvingTime = 20ms;
// Fewer than any device's send queue holds. Further reads wait their turn here.
constexpr std::size_t kMostOperations = 128;

Error aborted() { return {ErrorKind::peer_lost, "the link was closed"}; }

}  // namespace

Endpoint::~Endpoint() {
  silenced_ = true;
  while (!operations_.empty()) complete(operations_.front(), aborted());
  end_readings();
}

Result<> Endpoint::connect(std::string_view address) {
  KVLANE_ASSERT(!connected_);
  KVLANE_TRY(check_spare_descriptors());
  KVLANE_TRY(reach(address));
  connected_ = true;
  return {};
}

Result<const Enrolled*> Endpoint::enroll(LinkMemory& memory) {
  KVLANE_ASSIGN(Enrolled prepared, prepare(memory));
  return &enrolled_.emplace_back(std::move(prepared));
}

Result<Endpoint::Supply> Endpoint::find_supply(const Traits& traits) {
  // On any other link the library would go through the host too, and wait for each copy.
  if (SlotPool* pool = setting_.staging.card_pool(setting_.use);
      pool != nullptr && traits.hardware && terms().labelled) {
    const auto enrolled = enroll(pool->memory());
    if (enrolled) return Supply{pool, *enrolled};
    log(LogLevel::warning, "a link's chunks pass through pinned memory: {}",
        enrolled.error().message);
  }
  KVLANE_ASSIGN(SlotPool * pool, setting_.staging.host_pool(setting_.use));
  KVLANE_ASSIGN(const Enrolled* enrolled, enroll(pool->memory()));
  return Supply{pool, enrolled};
}

void Endpoint::start(Loop& loop, Handlers handlers) {
  KVLANE_ASSERT(connected_ && loop_ == nullptr);
  loop_ = &loop;
  life_->joined = true;
  handlers_ = std::move(handlers);
  unpark();
  if (const auto added = loop.add(*this); !added) fail(added.error());
}

void Endpoint::stop() {
  silenced_ = true;
  if (loop_ == nullptr) return;
  life_->joined = false;
  std::exchange(loop_, nullptr)->remove(*this);
}

void Endpoint::off_loop(std::function<std::function<void()>()> work) {
  setting_.setup_loop.post([life = life_, loop = loop_, work = std::move(work)] {
    if (!life->open) return;
    loop->post([life, then = work()] {
      if (life->joined) then();
    });
  });
}

Endpoint::Operation& Endpoint::add(Operation operation) {
  const auto added = operations_.insert(operations_.end(), std::move(operation));
  added->owner = this;
  added->self = added;
  return *added;
}

void Endpoint::submit(Operation& operation) {
  unpark();
  if (!waiting_.empty() || !post(operation)) waiting_.push_back(&operation);
}

void Endpoint::post_waiting() {
  while (!waiting_.empty() && !silenced_) {
    Operation* next = waiting_.front();
    waiting_.pop_front();
    if (!post(*next)) return waiting_.push_front(next);
    unpark();
  }
}

void Endpoint::send(const Signal& signal) {
  if (usable()) submit(add({Operation::Kind::signal, signal}));
}

void Endpoint::send_chunk(const Signal& signal, Buffer buffer, bool push) {
  if (!usable()) return;
  submit(add({.kind = Operation::Kind::chunk,
              .signal = signal,
              .memory = buffer.enrolled,
              .bytes = buffer.lease.bytes().first(signal.value),
              .push = push,
              .buffer = std::move(buffer)}));
}

std::optional<Buffer> Endpoint::take_buffer(std::size_t least, std::size_t most) {
  for (const auto& [pool, enrolled] : {shared_, own_}) {
    if (pool == nullptr) continue;
    if (auto lease = pool->take(least, most, held_)) {
      starving_since_.reset();
      return Buffer{std::move(*lease), enrolled};
    }
  }
  if (held_ != 0) return std::nullopt;
  starving_since_ = starving_since_.value_or(Clock::now());
  if (Clock::now() - *starving_since_ > kStarvingTime * (terms().slot_bytes / kSlotBytes) &&
      !std::exchange(asked_for_own_, true))
    ask_for_own_slot();
  return std::nullopt;
}

void Endpoint::ask_for_own_slot() {
  // Only a sender can choose to make its chunks short.
  const std::size_t bytes = setting_.use == SlotUse::send ? kSlotBytes : terms().slot_bytes;
  const auto make = [this, bytes]() -> Result<Supply> {
    KVLANE_ASSIGN(own_pool_, SlotPool::allocate(setting_.gpu, MemoryKind::pinned, bytes));
    KVLANE_ASSIGN(const Enrolled* enrolled, enroll(own_pool_->memory()));
    return Supply{own_pool_.get(), enrolled};
  };
  off_loop([this, make] {
    return [this, made = make()] {
      if (!made) return fail(made.error());
      own_ = *made;
    };
  });
}

void Endpoint::deliver(const Signal& signal, std::span<std::byte> data,
                       std::optional<Buffer> buffer) const {
  if (!silenced_) handlers_.on_signal(signal, data, std::move(buffer));
}

// A GPU can't reach the library's memory, and needs the chunk for longer than this call.
void Endpoint::receive(const Signal& signal, std::span<std::byte> data) {
  if (setting_.gpu == nullptr || !signal.has_chunk()) return deliver(signal, data, std::nullopt);
  if (!announce({.signal = signal})) return;
  announced_.back().pushed = data;
  fetch_announced();
  if (!announced_.empty()) announced_.back().keep_pushed();
}

bool Endpoint::announce(Announced chunk) {
  if (setting_.use == SlotUse::send || !chunk.signal.has_chunk() || chunk.signal.value == 0 ||
      chunk.signal.value > terms().slot_bytes || announced_.size() == terms().window)
    fail({ErrorKind::corrupt, "the peer sent a chunk outside its window"});
  if (!silenced_) announced_.push_back(std::move(chunk));
  return !silenced_;
}

void Endpoint::fetch_announced() {
  while (!announced_.empty() && !silenced_) {
    const std::size_t length = announced_.front().signal.value;
    auto buffer = take_buffer(length, length);
    if (!buffer) return;
    Announced chunk = std::move(announced_.front());
    announced_.pop_front();
    const std::span<std::byte> bytes = buffer->lease.bytes().first(length);
    if (chunk.pushed.empty()) {
      submit(add({.kind = Operation::Kind::fetch,
                  .memory = buffer->enrolled,
                  .bytes = bytes,
                  .source = std::move(chunk),
                  .buffer = std::move(buffer)}));
    } else if (buffer->lease.pool().kind() == Memory::device) {
      fail({ErrorKind::corrupt, "the peer pushed a chunk that it was to announce"});
    } else {
      std::ranges::copy(chunk.pushed, bytes.begin());
      deliver(chunk.signal, bytes, std::move(buffer));
    }
  }
}

void Endpoint::read(std::vector<Transfer> transfers, std::function<void(const Result<>&)> done) {
  readings_.push_back({std::move(transfers), std::move(done)});
  unpark();
  begin_reads();
}

void Endpoint::begin_reads() {
  for (Reading& reading : readings_) {
    while (reading.posted < reading.transfers.size()) {
      if (silenced_ || !waiting_.empty() || operations_.size() >= kMostOperations) return;
      const auto rest = std::span(reading.transfers).subspan(reading.posted);
      const auto some = rest.first(std::min(rest.size(), runs_per_read_));
      reading.posted += some.size();
      submit(add({.kind = Operation::Kind::read, .transfers = some, .reading = &reading}));
    }
  }
}

// One that is cut short ends as soon as the operations that it did begin have.
void Endpoint::end_readings() {
  readings_.remove_if([&](Reading& reading) {
    const bool whole = reading.posted == reading.transfers.size();
    if (reading.completed != reading.posted || !(whole || silenced_)) return false;
    reading.done(whole ? reading.outcome : aborted());
    return true;
  });
}

void Endpoint::complete(Operation& operation, const Result<>& outcome) {
  if (!outcome) {
    fail(outcome.error());
  } else if (operation.kind == Operation::Kind::fetch) {
    deliver(operation.source.signal, operation.bytes, std::move(operation.buffer));
  }
  if (operation.reading != nullptr) {
    operation.reading->completed += operation.transfers.size();
    if (!outcome) operation.reading->outcome = outcome;
  }
  operations_.erase(operation.self);
}

void Endpoint::fail(const Error& error) {
  if (!std::exchange(silenced_, true)) handlers_.on_failure(error);
}

void Endpoint::close() {
  KVLANE_ASSERT(loop_ == nullptr);
  life_->open = false;
  starving_since_.reset();
  closed_at_ = Clock::now();
  for (Operation* operation : std::exchange(waiting_, {})) complete(*operation, aborted());
  abort(std::exchange(announced_, {}));
  unpark();
}

// A GPU's chunks are few and long, so a wake-up for each costs less than waiting for them would.
Endpoint::Clock::duration Endpoint::spin_time() const {
  return terms().labelled && readings_.empty() ? 0us : kSpinTime;
}

bool Endpoint::progress(Clock::time_point now) {
  // UCX would still answer a peer's greeting, and 1.13 aborts if destroyed in the midst of it.
  if (finished(now)) return false;
  if (const auto interval = poll_interval(now); interval && now - polled_at_ >= *interval)
    parked_ = false;
  bool news = false;
  if (!parked_) {
    polled_at_ = now;
    news = poll();
    if (news) {
      active_at_ = Clock::now();
    } else if (now - active_at_ >= spin_time()) {
      // UCX's can't be armed while sends wait for room in a stalled peer's queue.
      armed_ = arm();
      parked_ = armed_ || now - active_at_ > 2 * kSpinTime;
    }
    post_waiting();
  }
  fetch_announced();
  begin_reads();
  end_readings();
  return news;
}

void Endpoint::unpark() {
  parked_ = false;
  active_at_ = Clock::now();
}

void Endpoint::on_ready() {
  if (parked_) unpark();
}

std::optional<std::chrono::milliseconds> Endpoint::poll_interval(Clock::time_point now) const {
  if (operations_.empty() && announced_.empty() && !starving_since_ && !closed_at_ && armed_)
    return std::nullopt;
  return now - active_at_ < 5s ? 1ms : 10ms;
}

// Bytes can still land after a close has completed; a buffer is idle only once its own operation
// has, or the library's endpoint is gone.
bool Endpoint::finished(Clock::time_point now) const {
  return closed_at_ && !lingers() && (operations_.empty() || now - *closed_at_ > close_time_);
}

}  // namespace kvlane::transport
