#include "transport/endpoint.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace kvlane::transport {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using std::chrono_literals::operator""us;

// Longer than a chunk takes, so that a busy link never pays for a wake-up.
constexpr auto kSpinTime = 300us;
// How long a link without any slot waits for the slot pool, before it gets a slot of its own.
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
  unpark();
  return {};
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
  }
}

void Endpoint::send(const Signal& signal) {
  if (usable()) submit(add({Operation::Kind::signal, signal}));
}

bool Endpoint::send_chunk(std::uint32_t slot, bool push,
                          const std::function<std::size_t(const Slot&)>& fill) {
  Operation* operation = lend_slot(SlotUse::send);
  if (operation == nullptr) return false;
  const std::size_t bytes = fill(Slot{operation->bytes});
  if (bytes == 0) {
    complete(*operation, {});
    return false;
  }
  operation->signal = {Signal::Type::chunk, slot, static_cast<std::uint32_t>(bytes)};
  operation->bytes = operation->bytes.first(bytes);
  operation->push = push;
  submit(*operation);
  return true;
}

void Endpoint::send_from_device(std::uint32_t slot, std::span<const std::byte> chunk, Device device,
                                std::shared_ptr<const void> keep) {
  const std::span bytes(const_cast<std::byte*>(chunk.data()), chunk.size());
  auto memory = std::make_unique<LinkMemory>(bytes, device);
  submit(add({.kind = Operation::Kind::chunk,
              .signal = {Signal::Type::chunk, slot, static_cast<std::uint32_t>(chunk.size())},
              .memory = memory.get(),
              .bytes = bytes,
              .keep = std::move(keep),
              .own_memory = std::move(memory)}));
}

Result<std::pair<SlotPool*, std::byte*>> Endpoint::find_slot(SlotUse use) {
  KVLANE_ASSIGN(SlotPool * slot_pool, staging_.slot_pool(use));
  std::byte* slot = slot_pool->take(held_slots_);
  if (slot == nullptr && held_slots_ == 0) {
    starving_since_ = starving_since_.value_or(Clock::now());
    if (!own_slot_ && Clock::now() - *starving_since_ > kStarvingTime) {
      KVLANE_ASSIGN(own_slot_, SlotPool::allocate(1));
    }
    if (own_slot_) slot = (slot_pool = own_slot_.get())->take(0);
  }
  if (slot != nullptr) starving_since_.reset();
  return std::pair(slot_pool, slot);
}

Endpoint::Operation* Endpoint::lend_slot(SlotUse use) {
  const auto found = find_slot(use);
  if (!found) fail(found.error());
  if (!found || found->second == nullptr) return nullptr;
  const auto [slot_pool, slot] = *found;
  if (slot_pool != own_slot_.get()) ++held_slots_;
  return &add({.kind = use == SlotUse::send ? Operation::Kind::chunk : Operation::Kind::fetch,
               .memory = &slot_pool->memory(),
               .bytes = {slot, kSlotBytes},
               .slots = slot_pool});
}

void Endpoint::deliver(const Signal& signal, std::span<const std::byte> data) const {
  if (!silenced_) handlers_.on_signal(signal, data);
}

bool Endpoint::announce(Announced chunk) {
  if (chunk.signal.value > kSlotBytes || announced_.size() == kWindowSlots)
    fail({ErrorKind::corrupt, "the peer sent a chunk outside its window"});
  if (!silenced_) announced_.push_back(std::move(chunk));
  return !silenced_;
}

void Endpoint::fetch_announced() {
  while (!announced_.empty() && !silenced_) {
    Operation* operation = lend_slot(SlotUse::receive);
    if (operation == nullptr) return;
    operation->source = std::move(announced_.front());
    announced_.pop_front();
    operation->bytes = operation->bytes.first(operation->source.signal.value);
    submit(*operation);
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
    deliver(operation.source.signal, operation.bytes);
  }
  if (operation.reading != nullptr) {
    operation.reading->completed += operation.transfers.size();
    if (!outcome) operation.reading->outcome = outcome;
  }
  if (operation.slots != nullptr) {
    operation.slots->give_back(operation.bytes.data());
    if (operation.slots != own_slot_.get()) --held_slots_;
  }
  operations_.erase(operation.self);
}

void Endpoint::fail(const Error& error) {
  if (!std::exchange(silenced_, true)) handlers_.on_failure(error);
}

void Endpoint::close() {
  silenced_ = true;
  closed_at_ = Clock::now();
  for (Operation* operation : std::exchange(waiting_, {})) complete(*operation, aborted());
  abort(std::exchange(announced_, {}));
  unpark();
}

void Endpoint::progress(Clock::time_point now) {
  // UCX would still answer a peer's greeting, and 1.13 aborts if destroyed in the midst of it.
  if (finished(now)) return;
  if (const auto interval = poll_interval(now); interval && now - polled_at_ >= *interval)
    parked_ = false;
  if (!parked_) {
    polled_at_ = now;
    if (poll()) {
      active_at_ = Clock::now();
    } else if (now - active_at_ > kSpinTime) {
      // UCX's can't be armed while sends wait for room in a stalled peer's queue.
      armed_ = arm();
      parked_ = armed_ || now - active_at_ > 2 * kSpinTime;
    }
    post_waiting();
  }
  fetch_announced();
  begin_reads();
  end_readings();
}

void Endpoint::unpark() {
  parked_ = false;
  active_at_ = Clock::now();
}

std::optional<std::chrono::milliseconds> Endpoint::poll_interval(Clock::time_point now) const {
  if (operations_.empty() && announced_.empty() && !closed_at_ && armed_) return std::nullopt;
  return now - active_at_ < 5s ? 1ms : 10ms;
}

// Bytes can still land after a close has completed; a buffer is idle only once its own operation
// has, or the library's endpoint is gone.
bool Endpoint::finished(Clock::time_point now) const {
  return closed_at_ && !lingers() && (operations_.empty() || now - *closed_at_ > close_time_);
}

}  // namespace kvlane::transport
