// Signals and chunks are active messages, and reads are gets. Where UCX would emulate the get, as
// over TCP, a read is an ask and its answer: the pool's process would crash if the reader had just
// gone.
#include "transport/ucx/worker.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>

#include <fmt/format.h>

#include "core/error.h"
#include "transport/ucx/listeners.h"
#include "transport/ucx/traits.h"

namespace kvlane::transport::ucx {
namespace {

constexpr unsigned kMessageId = 0;
// Reads from a peer that was killed may never complete, and its pulls must fail within a second.
constexpr std::chrono::milliseconds kCloseTime{500};

// A forked child never destroys its parent's workers.
std::atomic<int> workers = 0;
std::atomic<pid_t> first_workers_process = 0;

// UCX takes no length, and would read past an address or a key that was cut short.
std::string padded(std::string_view bytes) { return std::string(bytes) + std::string(1 << 16, 0); }

// Names this process's network namespace, or is 0.
std::uint64_t own_network() {
  struct stat status{};
  return stat("/proc/self/ns/net", &status) == 0 ? status.st_ino : 0;
}

Result<> link_status(ucs_status_t status) {
  return check(status, "the link failed", ErrorKind::peer_lost);
}

class Worker final : public Endpoint {
 public:
  Worker(Context& context, const EndpointSetting& setting)
      : Endpoint(setting, /*runs_per_read=*/1, kCloseTime), context_(context) {
    if (workers == 0) first_workers_process = getpid();
    ++workers;
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() override {
    for (ucp_rkey_h key : keys_) ucp_rkey_destroy(key);
    if (worker_ != nullptr) ucp_worker_destroy(worker_);
    --workers;
  }

  Result<> open() {
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    if (const ucs_status_t status = ucp_worker_create(context_.get(), &params, &worker)) {
      return check(status, fmt::format("can't create a worker on {}; check {}the UCX_ variables",
                                       fmt::join(context_.devices(), ", "),
                                       context_.has_ports() ? "data_ports and " : ""));
    }
    worker_ = worker;
    KVLANE_TRY(check(ucp_worker_get_efd(worker, &descriptor_), "no event descriptor"));

    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = kMessageId;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.arg = this;
    handler.cb = [](void* owner, const void* header, std::size_t header_bytes, void* data,
                    std::size_t bytes, const ucp_am_recv_param_t* how) {
      return static_cast<Worker*>(owner)->on_message(
          {static_cast<const std::byte*>(header), header_bytes}, data, bytes,
          (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
    };
    KVLANE_TRY(check(ucp_worker_set_am_recv_handler(worker, &handler), "can't receive messages"));

    const Settings& own = context_.settings();
    KVLANE_ASSIGN(const std::string whole, worker_address(0));
    for (const SocketAddress& own_end : listeners_of(whole, whole))
      sockets_.emplace_back(own_end, std::nullopt);
    address_ =
        FieldWriter()(own.version)(own.tcp_send_bytes)(own.tcp_receive_bytes)(whole)(geteuid())(
            getegid())(worker_address(UCP_WORKER_ADDRESS_FLAG_NET_ONLY).value_or(""))(own_network())
            .bytes();
    return {};
  }

  [[nodiscard]] std::string address() const override { return address_; }
  [[nodiscard]] int descriptor() const override { return descriptor_; }

  [[nodiscard]] Traits traits() const override { return traits_; }

  // UCX would abort on the first segment.
  Result<> check_peer_can_send_chunks() const override {
    const std::uint64_t room = context_.settings().tcp_receive_bytes;
    if (peer_.tcp_send_bytes <= room || !traits_.pushes) return {};
    return kvlane::fail(ErrorKind::mismatch,
                        "UCX_TCP_TX_SEG_SIZE is {} on prefill and UCX_TCP_RX_SEG_SIZE only {} on "
                        "decode; set them alike on both, or on neither",
                        peer_.tcp_send_bytes, room);
  }

  std::string expose(const Enrolled& memory) override {
    exposed_[reinterpret_cast<std::uintptr_t>(memory.memory->bytes().data())] = &memory;
    return memory.key;
  }

  Result<> add_key(std::string_view key) override {
    // Asks need no key, and UCX would greet the peer on unpacking one: see post().
    if (traits_.emulates_reads) return {};
    ucp_rkey_h unpacked = nullptr;
    KVLANE_TRY(check(ucp_ep_rkey_unpack(endpoint_, padded(key).data(), &unpacked),
                     "can't use the peer's key"));
    keys_.push_back(unpacked);
    return {};
  }

 private:
  Result<Enrolled> prepare(LinkMemory& memory) override {
    KVLANE_ASSIGN(ucp_mem_h handle, context_.handle_of(memory));
    KVLANE_ASSIGN(std::string key, context_.key_of(handle));
    return Enrolled{&memory, handle, std::move(key)};
  }

  Result<std::string> worker_address(std::uint32_t flags) const {
    ucp_worker_attr_t found{};
    found.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
    found.address_flags = flags;
    KVLANE_TRY(check(ucp_worker_query(worker_, &found), "no address"));
    std::string address(reinterpret_cast<const char*>(found.address), found.address_length);
    ucp_worker_release_address(worker_, found.address);
    return address;
  }

  Result<> reach(std::string_view address) override {
    std::string worker;
    std::string by_network;
    std::uint64_t user = 0;
    std::uint64_t group = 0;
    FieldReader reader(address);
    reader(peer_.version)(peer_.tcp_send_bytes)(peer_.tcp_receive_bytes)(
        worker)(user)(group)(by_network);
    std::uint64_t network = own_network();
    if (!reader.at_end()) reader(network);
    // UCX would take another user's shared memory, and fail on being refused it. It would also
    // take that of another container, whose sleeping worker it can't wake.
    const bool stranger = (user != geteuid() && group != getegid()) || network != own_network();
    if (stranger && !by_network.empty()) worker = by_network;
    // A worker address starts with its format's number, and UCX aborts on one that it doesn't know.
    if (!reader.intact() || worker.empty() || (worker.front() & 0x0F) > 1)
      return Error{ErrorKind::corrupt, "the peer's UCX address is malformed"};
    for (const SocketAddress& far_end : listeners_of(worker, address_))
      sockets_.emplace_back(std::nullopt, far_end);
    worker = padded(worker);

    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(worker.data());
    // In any other mode a dead peer leaves requests pending for good, or aborts this process.
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.arg = this;
    params.err_handler.cb = [](void* owner, ucp_ep_h /*endpoint*/, ucs_status_t status) {
      static_cast<Worker*>(owner)->fail(link_status(status).error());
    };
    const std::uint64_t there = peer_.version;
    const std::uint64_t here = context_.settings().version;
    ucp_ep_h endpoint = nullptr;
    const ucs_status_t status = ucp_ep_create(worker_, &params, &endpoint);
    if (status == UCS_ERR_SHMEM_SEGMENT) return link_status(status);  // Its queue is gone.
    KVLANE_TRY(
        check(status, fmt::format("can't reach the peer, with version {}.{} there and {}.{} here; "
                                  "compare that, the devices and UCX_TLS",
                                  there / 1000, there % 1000, here / 1000, here % 1000)));
    endpoint_ = endpoint;
    traits_ = traits_of(lanes_of(endpoint, here));
    if (auto usable = check_can_use_tcp(); !usable && on_tcp()) return usable;
    return {};
  }

  ucs_status_t on_message(std::span<const std::byte> header, void* data, std::size_t bytes,
                          bool announced) {
    auto signal = Signal::read(header);
    if (!signal || bytes > terms().slot_bytes) {
      fail({ErrorKind::corrupt, "the peer sent a malformed UCX message"});
      return UCS_OK;
    }
    if (signal->has_chunk()) signal->value = static_cast<std::uint32_t>(bytes);
    if (announced) return announce({*signal, data}) ? UCS_INPROGRESS : UCS_OK;
    const std::span body(static_cast<std::byte*>(data), bytes);
    if (signal->type == Signal::Type::ask) {
      answer(*signal, body);
    } else if (signal->type == Signal::Type::answer) {
      on_answer(*signal, body);
    } else {
      receive(*signal, body);
    }
    return UCS_OK;
  }

  void ask(Operation& read) {
    const auto bytes = static_cast<std::uint32_t>(read.transfers[0].run.bytes);
    asked_[++asks_] = &read;
    Operation& ask = add({.kind = Operation::Kind::signal,
                          .signal = {Signal::Type::ask, asks_, bytes},
                          .push = true,
                          .word = read.transfers[0].run.there});
    ask.bytes = std::as_writable_bytes(std::span(&ask.word, 1));
    issue(ask);
  }

  void answer(const Signal& ask, std::span<const std::byte> place) {
    if (!usable()) return;
    std::uint64_t address = 0;
    if (place.size() == sizeof address) std::memcpy(&address, place.data(), sizeof address);
    const auto outside = [&] {
      fail({ErrorKind::corrupt, "the peer asked for bytes outside the cache"});
    };
    const auto after = exposed_.upper_bound(address);
    if (after == exposed_.begin() || ask.value > kSlotBytes) return outside();
    const auto [start, memory] = *std::prev(after);
    const std::span<std::byte> bytes = memory->memory->bytes();
    if (address - start > bytes.size() || address - start + ask.value > bytes.size())
      return outside();
    issue(add({.kind = Operation::Kind::signal,
               .signal = {Signal::Type::answer, ask.slot, ask.value},
               .memory = memory,
               .bytes = bytes.subspan(address - start, ask.value),
               .push = true}));
  }

  void on_answer(const Signal& answer, std::span<const std::byte> bytes) {
    const auto found = asked_.find(answer.slot);
    if (found == asked_.end() || found->second->transfers[0].run.bytes != bytes.size())
      return fail({ErrorKind::corrupt, "the peer sent bytes that weren't asked for"});
    Operation& read = *asked_.extract(found).mapped();
    std::ranges::copy(bytes, read.transfers[0].run.here);
    complete(read, {});
  }

  void drop_asks() {
    for (const auto& [number, read] : std::exchange(asked_, {}))
      complete(*read, link_status(UCS_ERR_CANCELED));
  }

  static ucp_request_param_t params_for(Operation& operation) {
    static constexpr ucp_send_nbx_callback_t kDone = [](void* request, ucs_status_t status,
                                                        void* user_data) {
      auto& done = *static_cast<Operation*>(user_data);
      static_cast<Worker*>(done.owner)->end(done, status);
      ucp_request_free(request);
    };
    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
    params.user_data = &operation;
    if (operation.kind == Operation::Kind::fetch) {
      params.cb.recv_am = [](void* request, ucs_status_t status, std::size_t, void* user_data) {
        kDone(request, status, user_data);
      };
    } else {
      params.cb.send = kDone;
    }
    const Enrolled* enrolled =
        operation.transfers.empty() ? operation.memory : operation.transfers[0].memory;
    if (enrolled == nullptr) return params;
    // With the type, UCX needn't ask CUDA about the address.
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH;
    const bool cuda = enrolled->memory->device().kind == DeviceKind::cuda;
    params.memory_type = cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    params.memh = static_cast<ucp_mem_h>(enrolled->handle);
    return params;
  }

  ucs_status_ptr_t begin(Operation& operation, ucp_request_param_t& params) {
    const std::span<std::byte> bytes = operation.bytes;
    if (operation.kind == Operation::Kind::fetch) {
      return ucp_am_recv_data_nbx(worker_, operation.source.descriptor, bytes.data(), bytes.size(),
                                  &params);
    }
    if (operation.kind == Operation::Kind::read) {
      const auto& [run, memory, key] = operation.transfers[0];
      return ucp_get_nbx(endpoint_, run.here, run.bytes, run.there, keys_[key], &params);
    }
    if (operation.kind == Operation::Kind::flush) return ucp_ep_flush_nbx(endpoint_, &params);
    if (operation.kind == Operation::Kind::close) {
      params.flags = UCP_EP_CLOSE_FLAG_FORCE;
      return ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
    }
    const bool eager = bytes.empty() || operation.push || (!terms().labelled && on_tcp());
    params.flags = eager ? UCP_AM_SEND_FLAG_EAGER : UCP_AM_SEND_FLAG_RNDV;
    if (on_tcp() && !std::exchange(greeted_, true)) params.flags |= UCP_AM_SEND_FLAG_REPLY;
    const std::span header = operation.signal.bytes();
    return ucp_am_send_nbx(endpoint_, kMessageId, header.data(), header.size(), bytes.data(),
                           bytes.size(), &params);
  }

  // TCP can only emulate a fetch, at the price of a round trip and a copy. Only a long chunk is
  // worth that, since it must reach a slot anyway.
  [[nodiscard]] bool on_tcp() const { return traits_.pushes; }

  // UCX greets the peer when a message first needs the peer's name for the link. If that greeting
  // has to wait, for the connection or behind a chunk, and the connection is lost, UCX aborts. So a
  // flush waits for the connection, and then our first message asks for the name.
  bool post(Operation& operation) override {
    if (on_tcp() && !std::exchange(flushing_, true)) issue(add({Operation::Kind::flush}));
    if (on_tcp() && !flushed_) return false;
    issue(operation);
    return true;
  }

  void issue(Operation& operation) {
    if (operation.kind == Operation::Kind::read && traits_.emulates_reads) return ask(operation);
    ucp_request_param_t params = params_for(operation);
    if (ucs_status_ptr_t request = begin(operation, params); !UCS_PTR_IS_PTR(request))
      end(operation, UCS_PTR_STATUS(request));
  }

  void end(Operation& operation, ucs_status_t status) {
    flushed_ |= operation.kind == Operation::Kind::flush && status == UCS_OK;
    complete(operation, link_status(status));
  }

  bool poll() override {
    const bool any = ucp_worker_progress(worker_) != 0;
    if (!usable()) drop_asks();
    return any;
  }

  bool arm() override { return ucp_worker_arm(worker_) == UCS_OK; }

  void abort(const std::deque<Announced>& unfetched) override {
    for (const Announced& chunk : unfetched) {
      if (chunk.descriptor != nullptr) ucp_am_data_release(worker_, chunk.descriptor);
    }
    if (endpoint_ != nullptr) issue(add({Operation::Kind::close}));
    drop_asks();
  }

  Context& context_;
  std::vector<ParentOnlySockets> sockets_;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  std::string address_;
  int descriptor_ = -1;
  Settings peer_{};
  Traits traits_;
  bool flushing_ = false;
  bool flushed_ = false;
  bool greeted_ = false;
  std::vector<ucp_rkey_h> keys_;
  std::map<std::uintptr_t, const Enrolled*> exposed_;  // By their addresses.
  std::map<std::uint32_t, Operation*> asked_;
  std::uint32_t asks_ = 0;
};

}  // namespace

Result<> check_can_use_tcp() {
  if (workers == 0 || first_workers_process == getpid()) return {};
  return fail(ErrorKind::unsupported,
              "UCX can't use the network in a process that was forked while its parent had a UCX "
              "link; fork earlier, start the process with spawn, or use libfabric");
}

Result<std::unique_ptr<Endpoint>> open_worker(Context& context, const EndpointSetting& setting) {
  auto worker = std::make_unique<Worker>(context, setting);
  KVLANE_TRY(worker->open());
  return worker;
}

}  // namespace kvlane::transport::ucx
