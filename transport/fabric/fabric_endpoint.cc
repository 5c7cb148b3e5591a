// Signals are small messages. A chunk is announced by one, and moves only once the receiver has a
// slot for it. So no large message is ever unexpected, and only this side's own operations write
// its memory.
#include "transport/fabric/fabric_endpoint.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <rdma/fi_rma.h>

#include "core/error.h"
#include "transport/fabric/port.h"

namespace kvlane::transport::fabric {
namespace {

constexpr std::size_t kMessageBytes = 320;
constexpr std::size_t kMostRuns = 4;

// With several runs in one read, shm has the peer write them, which closing our endpoint doesn't
// stop. EFA hands peers on its own host to shm.
std::size_t runs_per_read(const Provider& provider) {
  if (provider.core() == "shm" || provider.core() == "efa") return 1;
  const fi_tx_attr& limits = *provider.info->tx_attr;
  return std::clamp<std::size_t>(std::min(limits.iov_limit, limits.rma_iov_limit), 1, kMostRuns);
}

// How an announced chunk moves.
enum class Delivery : std::uint8_t {
  // It follows its signal, since TCP is in order and waits for its receiver anyway.
  follows,
  // The receiver asks for it, and it is sent on the port's second connection.
  asked,
  // The receiver reads it, with the key of the sender's whole pool. Datagrams keep no order, and
  // EFA sends a long message by giving that same key.
  read,
};

Delivery delivery_on(const Provider& provider) {
  if (!provider.is_connected()) return Delivery::read;
  return provider.core() == "tcp" ? Delivery::follows : Delivery::asked;
}

Error malformed() { return {ErrorKind::corrupt, "the peer sent a malformed libfabric message"}; }

class FabricEndpoint final : public Endpoint {
 public:
  FabricEndpoint(Backend& backend, std::shared_ptr<Domain> domain, const EndpointSetting& setting)
      : Endpoint(setting, runs_per_read(domain->provider()), std::chrono::milliseconds(100)),
        backend_(backend),
        api_(domain->api()),
        domain_(std::move(domain)) {}
  FabricEndpoint(const FabricEndpoint&) = delete;
  FabricEndpoint& operator=(const FabricEndpoint&) = delete;
  ~FabricEndpoint() override {
    // Regions that are bound to an endpoint must be closed before it, and all others after.
    bound_.clear();
    port_.reset();
    for (const RemoteKey& key : keys_) domain_->release_key(key);
    for (Request& request : requests_) release_key(request);
  }

  Result<> open(PortRange ports, const EndpointSetting& setting) {
    const PortSetting wanted{domain_, ports, setting.gpu != nullptr, setting.use == SlotUse::send};
    const bool is_connection = domain_->provider().is_connected();
    KVLANE_ASSIGN(port_, is_connection ? open_connected_port(wanted) : open_datagram_port(wanted));
    established_ = !is_connection;
    KVLANE_ASSIGN(const Enrolled* enrolled, enroll(memory_));
    descriptor_ = descriptor_of(*enrolled);
    const fi_info& info = *domain_->provider().info;
    // The receive for a chunk must be the next after that for its signal.
    const std::size_t receives =
        delivery_ == Delivery::follows && !wanted.sender
            ? 1
            : std::min({2 * terms().window, kMostReceives, info.rx_attr->size});
    for (std::size_t i = 0; i < receives + std::min(kMostSends, info.tx_attr->size); ++i) {
      requests_[i].message = messages_[i].data();
      requests_[i].receives = i < receives;
      (i < receives ? unposted_ : free_).push_back(&requests_[i]);
    }
    return established_ ? post_receives() : Result<>();
  }

  // On the wire, an address and a key are lists with an entry for each device. A link has one.
  [[nodiscard]] std::string address() const override {
    return FieldWriter()(1)(port_->address()).bytes();
  }

  [[nodiscard]] int descriptor() const override { return port_->descriptor(); }

  [[nodiscard]] Traits traits() const override {
    return {.route = domain_->provider().route(),
            .hardware = port_->reads_in_hardware(),
            .cma = domain_->provider().core() == "shm",
            .lends = delivery_ == Delivery::read};
  }

  std::string expose(const Enrolled& memory) override { return FieldWriter()(memory.key).bytes(); }

  Result<> add_key(std::string_view keys) override {
    std::string first;
    FieldReader{keys}(first);
    KVLANE_ASSIGN(const RemoteKey key, domain_->import_key(first));
    keys_.push_back(key);
    return {};
  }

 private:
  // What libfabric knows an operation by.
  struct Request {
    fi_context2 scratch{};  // The provider's, with FI_CONTEXT or FI_CONTEXT2. It must be first.
    std::byte* message = nullptr;
    bool receives = false;
    Operation* operation = nullptr;  // A signal is a copy, and needs none.
    std::optional<RemoteKey> key{};  // That is for this read only.
  };

  // Returns libfabric's code, or an error of our own.
  using Posted = Result<ssize_t>;

  Result<> reach(std::string_view addresses) override {
    std::uint64_t count = 0;
    std::string first;
    FieldReader{addresses}(count)(first);
    return port_->connect(first);
  }

  Result<Enrolled> prepare(LinkMemory& memory) override {
    if (memory.device().kind != DeviceKind::cpu && !port_->reaches_gpu())
      return Error{ErrorKind::unsupported, "libfabric: the card can't reach a GPU's memory"};
    KVLANE_ASSIGN(const Registration* registration, memory.registration(backend_));
    fid_mr* region = static_cast<const Registered*>(registration)->region.get();
    if (region == nullptr) {
      KVLANE_ASSIGN(
          bound_.emplace_back(),
          domain_->register_memory(
              memory, domain_->provider().needs(FI_MR_ENDPOINT) ? port_->endpoint() : nullptr));
      region = bound_.back().get();
    }
    KVLANE_ASSIGN(std::string key, domain_->export_key(*region, memory));
    return Enrolled{&memory, region, std::move(key)};
  }

  static void* descriptor_of(const Enrolled& memory) {
    return fi_mr_desc(static_cast<fid_mr*>(memory.handle));
  }

  Result<> post_receives() {
    for (; !unposted_.empty() && !chunk_follows_; unposted_.pop_back()) {
      Request* request = unposted_.back();
      const ssize_t code = fi_recv(port_->endpoint(), request->message, kMessageBytes, descriptor_,
                                   FI_ADDR_UNSPEC, request);
      if (code == -FI_EAGAIN) break;
      KVLANE_TRY(api_.check(code, "can't receive messages"));
    }
    return {};
  }

  Posted post_message(const Operation& operation, Request& request) {
    FieldWriter place;
    if (operation.kind == Operation::Kind::chunk && delivery_ == Delivery::read)
      place(0)(reinterpret_cast<std::uintptr_t>(operation.bytes.data()))(operation.memory->key);
    const Signal ask{Signal::Type::fetch, operation.source.signal.slot};
    const std::span header =
        operation.kind == Operation::Kind::fetch ? ask.bytes() : operation.signal.bytes();
    const std::size_t bytes = header.size() + place.bytes().size();
    KVLANE_ASSERT(bytes <= kMessageBytes);
    std::memcpy(request.message, header.data(), header.size());
    std::memcpy(request.message + header.size(), place.bytes().data(), place.bytes().size());
    return fi_send(port_->endpoint(), request.message, bytes, descriptor_, port_->peer(), &request);
  }

  Posted post_read(std::span<const Transfer> transfers, Request& request) {
    std::array<iovec, kMostRuns> here{};
    std::array<void*, kMostRuns> descriptors{};
    std::array<fi_rma_iov, kMostRuns> there{};
    for (std::size_t i = 0; const auto& [run, memory, index] : transfers) {
      const RemoteKey& key = request.key ? *request.key : keys_[index];
      here[i] = {run.here, run.bytes};
      descriptors[i] = descriptor_of(*memory);
      there[i++] = {run.there - key.origin, run.bytes, key.key};
    }
    const fi_msg_rma read{here.data(),  descriptors.data(), transfers.size(), port_->peer(),
                          there.data(), transfers.size(),   &request,         0};
    return fi_readmsg(port_->endpoint(), &read, FI_COMPLETION);
  }

  Posted post_fetch(const Operation& operation, Request& request) {
    std::uint64_t device = 0;
    std::uint64_t address = 0;
    std::string key;
    FieldReader(operation.source.place)(device)(address)(key);
    if (device != 0) return malformed();
    KVLANE_ASSIGN(request.key, domain_->import_key(key));
    const Transfer chunk{
        {operation.bytes.data(), address, operation.bytes.size()}, operation.memory, 0};
    return post_read({&chunk, 1}, request);
  }

  Posted post_chunk(const Operation& operation, Request& request) {
    const auto [data, bytes] = std::pair(operation.bytes.data(), operation.bytes.size());
    void* descriptor = descriptor_of(*operation.memory);
    fid_ep* endpoint = port_->chunk_endpoint();
    if (operation.kind == Operation::Kind::chunk)
      return fi_send(endpoint, data, bytes, descriptor, port_->peer(), &request);
    const ssize_t code = fi_recv(endpoint, data, bytes, descriptor, FI_ADDR_UNSPEC, &request);
    if (code == 0) chunk_follows_ = false;
    return code;
  }

  Posted post_data(const Operation& operation, Request& request) {
    if (operation.kind == Operation::Kind::read) return post_read(operation.transfers, request);
    return delivery_ == Delivery::read ? post_fetch(operation, request)
                                       : post_chunk(operation, request);
  }

  // Whether its next step is a signal. Its `word` is set once that has gone.
  [[nodiscard]] bool signals_next(const Operation& operation) const {
    if (operation.kind == Operation::Kind::read || operation.word != 0) return false;
    return operation.kind != Operation::Kind::fetch || delivery_ == Delivery::asked;
  }

  bool post(Operation& operation) override {
    if (free_.empty() || !established_) return false;
    Request& request = *free_.back();
    const bool signals = signals_next(operation);
    const Posted code = signals ? post_message(operation, request) : post_data(operation, request);
    if (code != 0) {
      release_key(request);
      if (code == -FI_EAGAIN) return false;
      complete(operation, code ? link_status(*code) : code.error());
      return true;
    }
    free_.pop_back();
    operation.word = 1;
    if (!signals) {
      request.operation = &operation;
    } else if (operation.kind == Operation::Kind::signal) {
      complete(operation, {});
    } else if (operation.kind == Operation::Kind::chunk && delivery_ != Delivery::follows) {
      offered_.at(operation.signal.slot) = &operation;
    } else {
      return post(operation);
    }
    return true;
  }

  [[nodiscard]] Result<> link_status(ssize_t code) const {
    return api_.check(code, "the link failed", ErrorKind::peer_lost);
  }

  void release_key(Request& request) {
    if (const auto key = std::exchange(request.key, std::nullopt)) domain_->release_key(*key);
  }

  // Completions stand in the queue until the peer's address is known, which an answer needs.
  bool poll() override {
    if (settled_at_ && Clock::now() >= *settled_at_) {
      settled_at_.reset();
      drain();
    }
    if (!established_) {
      if (usable() && !std::exchange(establishing_, true)) establish();
      return false;
    }
    const bool any = connected() && poll_queue();
    if (const auto posted = usable() ? post_receives() : Result<>(); !posted) fail(posted.error());
    return any;
  }

  // Making a queue pair takes milliseconds.
  void establish() {
    off_loop([this] {
      return [this, done = port_->establish()] {
        establishing_ = false;
        if (!done) return fail(done.error());
        established_ = *done;
        if (established_) unpark();
      };
    });
  }

  bool poll_queue() {
    fid_cq* queue = port_->queue();
    std::array<fi_cq_msg_entry, 16> entries;
    const ssize_t count = fi_cq_read(queue, entries.data(), entries.size());
    if (count > 0) port_->heard_from_peer();
    for (ssize_t i = 0; i < count; ++i) on_completion(entries[i].op_context, entries[i].len, {});
    if (count == -FI_EAVAIL) {
      fi_cq_err_entry entry{};
      if (fi_cq_readerr(queue, &entry, 0) == 1)
        on_completion(entry.op_context, 0, link_status(-std::max(1, std::abs(entry.err))));
    } else if (count < 0 && count != -FI_EAGAIN) {
      fail(link_status(count).error());
    }
    return count > 0 || count == -FI_EAVAIL;
  }

  void on_completion(void* context, std::size_t bytes, const Result<>& outcome) {
    if (!outcome) fail(outcome.error());
    // Some providers report an error for no operation in particular.
    auto* const found = static_cast<Request*>(context);
    const std::less<> before;
    if (before(found, &requests_.front()) || before(&requests_.back(), found)) return;
    Request& request = *found;
    if (request.receives) {
      if (outcome) on_message({request.message, std::min(bytes, kMessageBytes)});
      return unposted_.push_back(&request);
    }
    Operation* operation = std::exchange(request.operation, nullptr);
    release_key(request);
    free_.push_back(&request);
    if (operation != nullptr) complete(*operation, outcome);
  }

  void on_message(std::span<const std::byte> message) {
    const auto signal = Signal::read(message);
    if (!signal) return fail(malformed());
    if (signal->has_chunk()) {
      const auto place = message.subspan(signal->bytes().size());
      chunk_follows_ = delivery_ == Delivery::follows;
      announce({.signal = *signal,
                .place = {reinterpret_cast<const char*>(place.data()), place.size()}});
      return;
    }
    if (signal->type == Signal::Type::fetch) return send_offered(signal->slot);
    if (signal->type == Signal::Type::credit) {
      signal->credited([this](std::size_t slot) {
        if (Operation* chunk = take_offered(slot)) complete(*chunk, {});
      });
    }
    receive(*signal, {});
  }

  Operation* take_offered(std::size_t slot) {
    return slot < offered_.size() ? std::exchange(offered_[slot], nullptr) : nullptr;
  }

  void send_offered(std::size_t slot) {
    if (!usable()) return;
    Operation* chunk = delivery_ == Delivery::asked ? take_offered(slot) : nullptr;
    if (chunk == nullptr) return fail(malformed());
    submit(*chunk);
  }

  // A connection that is half made may need a poll without waking the descriptor.
  bool arm() override {
    return connected() && established_ && port_->is_settled() && unposted_.empty() && port_->arm();
  }

  // Reads can't be cancelled: they complete, or end with the endpoint. That holds for the peer's
  // too, so the slots that are lent to it stay as they are until then.
  void abort(const std::deque<Announced>& /*unfetched*/) override {
    const bool has_reads =
        std::ranges::any_of(requests_, [](const Request& one) { return one.operation != nullptr; });
    if (!connected() || !port_->cut(has_reads)) return;
    // rxm looks at connections that are half made only every 10 ms.
    if (!port_->is_settled()) settled_at_ = Clock::now() + std::chrono::milliseconds(11);
    drain();
  }

  void drain() {
    for (std::size_t i = 0; i < 4 * kRequests; ++i) poll_queue();
  }

  [[nodiscard]] bool lingers() const override { return settled_at_.has_value(); }

  static constexpr std::size_t kRequests = kMostSends + kMostReceives;

  Backend& backend_;
  const Api& api_;
  std::shared_ptr<Domain> domain_;
  std::array<std::array<std::byte, kMessageBytes>, kRequests> messages_{};
  LinkMemory memory_{std::as_writable_bytes(std::span(messages_))};
  void* descriptor_ = nullptr;  // Of that memory.
  std::array<Request, kRequests> requests_{};
  std::vector<Request*> free_;
  std::vector<Request*> unposted_;  // Receives.
  // Announced chunks, by slot, until the peer has asked for them or has returned their credits.
  std::vector<Operation*> offered_ = std::vector<Operation*>(terms().window);
  std::unique_ptr<Port> port_;
  Delivery delivery_ = delivery_on(domain_->provider());
  bool chunk_follows_ = false;  // And its receive is yet to be posted.
  bool established_ = false;
  bool establishing_ = false;  // The set-up loop has the port.
  std::vector<RemoteKey> keys_;
  std::vector<Owned<fid_mr>> bound_;             // The set-up loop's own.
  std::optional<Clock::time_point> settled_at_;  // When the provider will have seen the cut.
};

}  // namespace

Result<std::unique_ptr<Endpoint>> open_endpoint(Backend& backend, std::shared_ptr<Domain> domain,
                                                PortRange ports, const EndpointSetting& setting) {
  auto endpoint = std::make_unique<FabricEndpoint>(backend, std::move(domain), setting);
  KVLANE_TRY(endpoint->open(ports, setting));
  return endpoint;
}

}  // namespace kvlane::transport::fabric
