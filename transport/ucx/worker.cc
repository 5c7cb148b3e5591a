#include "transport/ucx/worker.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace kvlane::transport::ucx {
namespace {

constexpr unsigned kMessageId = 0;
// Longer than a chunk takes, so that a stream never pays for a wake-up.
constexpr auto kSpinTime = std::chrono::microseconds(300);
// How long a closed worker's operations get to complete before it is destroyed under them.
constexpr auto kCloseTime = std::chrono::seconds(1);
// How long a link without any slot waits for the pool, before it gets a slot of its own.
constexpr auto kStarvingTime = std::chrono::milliseconds(20);

}  // namespace

Result<std::unique_ptr<Worker>> Worker::create(Context& context) {
  KVLANE_TRY(check_spare_descriptors());
  std::unique_ptr<Worker> self(new Worker(context));
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  KVLANE_TRY(check(ucp_worker_create(context.get(), &params, &worker),
                   "can't create a worker; check the UCX_ variables"));
  self->worker_ = worker;
  KVLANE_TRY(check(ucp_worker_get_efd(worker, &self->descriptor_), "no event descriptor"));

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                       UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
  handler.id = kMessageId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.arg = self.get();
  handler.cb = [](void* owner, const void* header, std::size_t header_bytes, void* data,
                  std::size_t bytes, const ucp_am_recv_param_t* how) {
    return static_cast<Worker*>(owner)->on_message(
        {static_cast<const std::byte*>(header), header_bytes}, data, bytes,
        (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
  };
  KVLANE_TRY(check(ucp_worker_set_am_recv_handler(worker, &handler), "can't receive messages"));

  ucp_address_t* address = nullptr;
  std::size_t address_bytes = 0;
  KVLANE_TRY(check(ucp_worker_get_address(worker, &address, &address_bytes), "no address"));
  self->address_.assign(reinterpret_cast<const char*>(address), address_bytes);
  ucp_worker_release_address(worker, address);
  return self;
}

Worker::~Worker() {
  silenced_ = true;
  if (worker_ != nullptr) ucp_worker_destroy(worker_);
  while (!operations_.empty()) complete(operations_.front(), UCS_ERR_CANCELED);
}

Result<> Worker::connect(const LinkAddress& peer) {
  KVLANE_ASSERT(endpoint_ == nullptr);
  KVLANE_TRY(check_spare_descriptors());
  // UCX takes no length, and would read past an address that was cut short.
  const std::string padded = peer.worker + std::string(1 << 16, '\0');
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(padded.data());
  // In any other mode a dead peer leaves requests pending for good, or aborts this process.
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* owner, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Worker*>(owner)->fail(
        check(status, "the link failed", ErrorKind::peer_lost).error());
  };
  const std::uint32_t there = peer.settings.version;
  const std::uint32_t here = context_.settings().version;
  ucp_ep_h endpoint = nullptr;
  KVLANE_TRY(check(ucp_ep_create(worker_, &params, &endpoint),
                   fmt::format("can't reach the peer, with version {}.{} there and {}.{} here; "
                               "compare that, UCX_TLS and UCX_NET_DEVICES",
                               there / 1000, there % 1000, here / 1000, here % 1000)));
  endpoint_ = endpoint;
  unpark();
  return {};
}

std::string Worker::route() const {
  std::string messages;
  std::string fetches;
  // "#  lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#0 am"
  for (const auto& words : printed_words([&](FILE* to) { ucp_ep_print_info(endpoint_, to); })) {
    if (words.size() < 3 || !words[1].starts_with("lane[")) continue;
    const std::size_t begin = words[2].find(':') + 1;
    const std::string device = words[2].substr(begin, words[2].rfind('.') - begin);
    for (const std::string& use : words) {
      if (use == "am") messages = device;
      if (use.starts_with("rma_bw") && fetches.find(device) == std::string::npos) {
        fetches += (fetches.empty() ? "" : "+") + device;
      }
    }
  }
  return "ucx " + (messages.starts_with("tcp/") || fetches.empty() ? messages : fetches);
}

void Worker::send(const Signal& signal) {
  if (usable()) post_send(operations_.emplace_back(Operation{this, signal}), true);
}

bool Worker::send(const Signal& signal, bool eager,
                  const std::function<std::size_t(const Slot&)>& fill) {
  Operation* operation = lend_slot(Direction::send, signal);
  if (operation == nullptr) return false;
  operation->slot = operation->slot.first(fill(Slot{operation->slot}));
  if (operation->slot.empty()) {
    complete(*operation, UCS_OK);
    return false;
  }
  post_send(*operation, eager);
  return true;
}

void Worker::send_from_device(const Signal& signal, std::span<const std::byte> chunk,
                              std::shared_ptr<const void> keep) {
  post_send(operations_.emplace_back(
                Operation{.worker = this,
                          .signal = signal,
                          .slot = {const_cast<std::byte*>(chunk.data()), chunk.size()},
                          .device_memory = std::move(keep)}),
            /*eager=*/false);
}

Result<Worker::Operation> Worker::find_slot(Direction direction) {
  KVLANE_ASSIGN(Staging * staging, context_.staging(direction));
  const auto held = std::ranges::count(operations_, staging, &Operation::staging);
  std::byte* slot = staging->slots.take(held);
  if (slot == nullptr && held == 0) {
    starving_since_ = starving_since_.value_or(Clock::now());
    if (!own_slot_ && Clock::now() - *starving_since_ > kStarvingTime) {
      KVLANE_ASSIGN(own_slot_, context_.allocate(kSlotBytes));
    }
    if (own_slot_) slot = (staging = &*own_slot_)->slots.take(0);
  }
  if (slot == nullptr) return Operation{this};
  starving_since_.reset();
  return Operation{this, {}, staging, {slot, kSlotBytes}, direction == Direction::receive};
}

Worker::Operation* Worker::lend_slot(Direction direction, const Signal& signal) {
  auto operation = find_slot(direction);
  if (!operation) fail(operation.error());
  if (!operation || operation->staging == nullptr) return nullptr;
  operation->signal = signal;
  return &operations_.emplace_back(*operation);
}

ucp_request_param_t Worker::params_for(Operation& operation) {
  static constexpr ucp_send_nbx_callback_t kDone = [](void* request, ucs_status_t status,
                                                      void* user_data) {
    auto& done = *static_cast<Operation*>(user_data);
    done.worker->complete(done, status);
    ucp_request_free(request);
  };
  ucp_request_param_t params{};
  params.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
  params.user_data = &operation;
  if (operation.fetches) {
    params.cb.recv_am = [](void* request, ucs_status_t status, std::size_t, void* user_data) {
      kDone(request, status, user_data);
    };
  } else {
    params.cb.send = kDone;
  }
  if (operation.staging != nullptr) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    params.memh = operation.staging->registration.get();
  }
  if (operation.device_memory) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    params.memory_type = UCS_MEMORY_TYPE_CUDA;
  }
  return params;
}

void Worker::post_send(Operation& operation, bool eager) {
  ucp_request_param_t params = params_for(operation);
  params.flags = eager ? UCP_AM_SEND_FLAG_EAGER : UCP_AM_SEND_FLAG_RNDV;
  posted(operation, ucp_am_send_nbx(endpoint_, kMessageId, &operation.signal, sizeof(Signal),
                                    operation.slot.data(), operation.slot.size(), &params));
}

ucs_status_t Worker::on_message(std::span<const std::byte> header, void* data, std::size_t bytes,
                                bool announced) {
  if (silenced_) return UCS_OK;
  Signal signal;
  if (header.size() < sizeof signal || bytes > kSlotBytes || announced_.size() == kWindowSlots) {
    fail(kvlane::fail(ErrorKind::corrupt, "the peer sent a malformed UCX message"));
    return UCS_OK;
  }
  std::memcpy(&signal, header.data(), sizeof signal);
  if (announced) {
    announced_.push_back({signal, data, bytes});
    return UCS_INPROGRESS;
  }
  handlers_.on_signal(signal, {static_cast<const std::byte*>(data), bytes});
  return UCS_OK;
}

void Worker::fetch_announced() {
  while (!announced_.empty() && !silenced_) {
    const Announced chunk = announced_.front();
    Operation* operation = lend_slot(Direction::receive, chunk.signal);
    if (operation == nullptr) return;
    announced_.pop_front();
    operation->slot = operation->slot.first(chunk.bytes);
    const ucp_request_param_t params = params_for(*operation);
    posted(*operation, ucp_am_recv_data_nbx(worker_, chunk.descriptor, operation->slot.data(),
                                            chunk.bytes, &params));
  }
}

void Worker::posted(Operation& operation, ucs_status_ptr_t request) {
  unpark();
  if (!UCS_PTR_IS_PTR(request)) complete(operation, UCS_PTR_STATUS(request));
}

void Worker::complete(Operation& operation, ucs_status_t status) {
  if (status != UCS_OK) {
    fail(check(status, "the link failed", ErrorKind::peer_lost).error());
  } else if (operation.fetches && !silenced_) {
    handlers_.on_signal(operation.signal, operation.slot);
  }
  if (operation.staging != nullptr) operation.staging->slots.give_back(operation.slot.data());
  operations_.remove_if([&](const Operation& other) { return &other == &operation; });
}

void Worker::fail(const Error& error) {
  if (!std::exchange(silenced_, true)) handlers_.on_failure(error);
}

void Worker::close() {
  silenced_ = true;
  closed_at_ = Clock::now();
  for (const Announced& chunk : announced_) ucp_am_data_release(worker_, chunk.descriptor);
  announced_.clear();
  if (endpoint_ == nullptr) return;

  // Bytes can still land after the close has completed; a slot is idle only once its own
  // operation has.
  Operation& closing = operations_.emplace_back(Operation{this});
  ucp_request_param_t params = params_for(closing);
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  posted(closing, ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params));
}

void Worker::progress(Clock::time_point now) {
  if (parked_ && busy() && now - active_at_ > kBusyPoll) unpark();
  if (!parked_) {
    if (ucp_worker_progress(worker_) != 0) {
      active_at_ = Clock::now();
    } else if (now - active_at_ > kSpinTime) {
      // It can't be armed while sends wait for room in a stalled peer's queue.
      armed_ = ucp_worker_arm(worker_) == UCS_OK;
      parked_ = armed_ || now - active_at_ > 2 * kSpinTime;
    }
  }
  fetch_announced();
}

void Worker::unpark() {
  parked_ = false;
  active_at_ = Clock::now();
}

bool Worker::finished(Clock::time_point now) const {
  return closed_at_ && (operations_.empty() || now - *closed_at_ > kCloseTime);
}

}  // namespace kvlane::transport::ucx
