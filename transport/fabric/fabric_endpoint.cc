// Signals are small messages, and all else is a read: a chunk's signal says where the receiver
// finds it. So no large message is ever unexpected, only this side's own operations write its
// memory, and nothing depends on the order in which anything arrives.
//
// With several devices, signals take the first, and reads take turns on all. libfabric's own
// ofi_mrail is no choice: it is experimental, and asserts on a read that fails.
#include "transport/fabric/fabric_endpoint.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include <fmt/format.h>
#include <rdma/fi_rma.h>

#include "core/descriptor.h"
#include "core/error.h"
#include "transport/fabric/port.h"

namespace kvlane::transport::fabric {
namespace {

constexpr std::size_t kMessageBytes = 256;
constexpr std::size_t kMostRuns = 4;

// With several runs in one read, shm has the peer write them, which closing our endpoint doesn't
// stop. EFA hands peers on its own host to shm.
std::size_t runs_per_read(const Provider& provider) {
  if (provider.core() == "shm" || provider.core() == "efa") return 1;
  const fi_tx_attr& limits = *provider.info->tx_attr;
  return std::clamp<std::size_t>(std::min(limits.iov_limit, limits.rma_iov_limit), 1, kMostRuns);
}

Error malformed() { return {ErrorKind::corrupt, "the peer sent a malformed libfabric message"}; }

class FabricEndpoint final : public Endpoint {
 public:
  FabricEndpoint(Backend& backend, const Domains& domains, Staging& staging)
      : Endpoint(staging, runs_per_read(domains[0]->provider()), std::chrono::milliseconds(100)),
        backend_(backend),
        api_(domains[0]->api()) {
    for (const auto& domain : domains) rails_.push_back({domain, rails_.size()});
  }
  FabricEndpoint(const FabricEndpoint&) = delete;
  FabricEndpoint& operator=(const FabricEndpoint&) = delete;
  ~FabricEndpoint() override {
    for (Rail& rail : rails_) {
      // Those that are bound to an endpoint must be closed before it, and all others after.
      rail.bound.clear();
      rail.port.reset();
      for (const RemoteKey& key : rail.keys) rail.domain->release_key(key);
    }
    for (Request& request : requests_) release_key(request);
  }

  Result<> start(PortRange ports) {
    for (Rail& rail : rails_) {
      KVLANE_ASSIGN(rail.port, Port::open(rail.domain, ports));
    }
    KVLANE_TRY(join_descriptors());
    KVLANE_ASSIGN(fid_mr * region, region_of(rails_[0], memory_));
    descriptor_ = fi_mr_desc(region);
    const fi_info& info = *rails_[0].domain->provider().info;
    const std::size_t receives = std::min(kMostReceives, info.rx_attr->size);
    for (std::size_t i = 0; i < receives + std::min(kMostSends, info.tx_attr->size); ++i) {
      requests_[i].message = messages_[i].data();
      requests_[i].receives = i < receives;
      (i < receives ? unposted_ : free_).push_back(&requests_[i]);
    }
    return post_receives();
  }

  [[nodiscard]] std::string address() const override {
    FieldWriter writer;
    writer(rails_.size());
    for (const Rail& rail : rails_) writer(rail.port->address());
    return writer.bytes();
  }

  [[nodiscard]] int descriptor() const override {
    return joined_ ? joined_.get() : rails_[0].port->descriptor();
  }

  [[nodiscard]] Traits traits() const override {
    std::vector<std::string> routes;
    for (const Rail& rail : connected_) routes.push_back(rail.domain->provider().route());
    const Provider& provider = rails_[0].domain->provider();
    const bool hardware = rails_[0].port->reads_in_hardware();
    return {.route = fmt::format("{}", fmt::join(routes, "+")),
            .hardware = hardware,
            .device_memory = hardware && (provider.info->caps & FI_HMEM) != 0,
            .cma = provider.core() == "shm",
            .lends = true};
  }

  Result<std::string> key_of(LinkMemory& memory) override {
    FieldWriter writer;
    for (Rail& rail : rails_) {
      KVLANE_ASSIGN(const std::string key, key_on(rail, memory));
      writer(key);
    }
    return writer.bytes();
  }

  Result<> add_key(std::string_view keys) override {
    FieldReader reader(keys);
    for (Rail& rail : connected_) {
      std::string bytes;
      reader(bytes);
      KVLANE_ASSIGN(const RemoteKey key, rail.domain->import_key(bytes));
      rail.keys.push_back(key);
    }
    return {};
  }

 private:
  // This link on one device.
  struct Rail {
    std::shared_ptr<Domain> domain;
    std::size_t index;
    std::unique_ptr<Port> port{};
    std::vector<RemoteKey> keys{};
    std::map<const LinkMemory*, Owned<fid_mr>> bound{};
  };

  // What libfabric knows an operation by.
  struct Request {
    fi_context2 scratch{};  // The provider's, with FI_CONTEXT or FI_CONTEXT2. It must be first.
    std::byte* message = nullptr;
    bool receives = false;
    Operation* operation = nullptr;  // Of a read. A message is a copy, and needs none.
    Rail* rail = nullptr;            // Of a read.
    std::optional<RemoteKey> key{};  // That is for this read only.
  };

  // Returns libfabric's code, or an error of our own.
  using Posted = Result<ssize_t>;

  Result<> join_descriptors() {
    if (rails_.size() == 1) return {};
    joined_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
    for (const Rail& rail : rails_) {
      epoll_event event{.events = EPOLLIN, .data = {}};
      const int descriptor = rail.port->descriptor();
      if (descriptor >= 0 && epoll_ctl(joined_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0)
        return errno_error("can't watch an event descriptor");
    }
    return {};
  }

  // Each device pairs with the one at the same place in the peer's list.
  Result<> reach(std::string_view addresses) override {
    FieldReader reader(addresses);
    std::uint64_t count = 0;
    reader(count);
    const auto paired = std::span(rails_).first(std::clamp<std::size_t>(count, 1, rails_.size()));
    for (const Rail& rail : paired) {
      std::string address;
      reader(address);
      KVLANE_TRY(rail.port->connect(address));
    }
    connected_ = paired;
    return {};
  }

  Rail& next_rail() { return connected_[turns_++ % connected_.size()]; }

  Result<fid_mr*> region_of(Rail& rail, LinkMemory& memory) {
    KVLANE_ASSIGN(const Registration* registration, memory.registration(backend_));
    const auto& regions = static_cast<const Registered*>(registration)->regions;
    if (!regions.empty()) return regions.at(rail.index).get();
    Owned<fid_mr>& region = rail.bound[&memory];
    if (!region) {
      KVLANE_ASSIGN(region, rail.domain->register_memory(memory, rail.port->endpoint()));
    }
    return region.get();
  }

  Result<std::string> key_on(Rail& rail, LinkMemory& memory) {
    KVLANE_ASSIGN(fid_mr * region, region_of(rail, memory));
    return rail.domain->export_key(*region, memory);
  }

  Result<> post_receives() {
    for (; !unposted_.empty(); unposted_.pop_back()) {
      Request* request = unposted_.back();
      const ssize_t code = fi_recv(rails_[0].port->endpoint(), request->message, kMessageBytes,
                                   descriptor_, FI_ADDR_UNSPEC, request);
      if (code == -FI_EAGAIN) break;
      KVLANE_TRY(api_.check(code, "can't receive messages"));
    }
    return {};
  }

  Posted post_message(const Operation& operation, Request& request) {
    std::string place;
    if (operation.kind == Operation::Kind::chunk) {
      Rail& rail = next_rail();
      KVLANE_ASSIGN(const std::string key, key_on(rail, *operation.memory));
      place =
          FieldWriter()(rail.index)(reinterpret_cast<std::uintptr_t>(operation.bytes.data()))(key)
              .bytes();
    }
    KVLANE_ASSERT(sizeof(Signal) + place.size() <= kMessageBytes);
    std::memcpy(request.message, &operation.signal, sizeof(Signal));
    std::memcpy(request.message + sizeof(Signal), place.data(), place.size());
    const Port& port = *rails_[0].port;
    return fi_send(port.endpoint(), request.message, sizeof(Signal) + place.size(), descriptor_,
                   port.peer(), &request);
  }

  Posted post_read(Rail& rail, std::span<const Transfer> transfers, Request& request) {
    std::array<iovec, kMostRuns> here{};
    std::array<void*, kMostRuns> descriptors{};
    std::array<fi_rma_iov, kMostRuns> there{};
    for (std::size_t i = 0; const auto& [run, memory, index] : transfers) {
      KVLANE_ASSIGN(fid_mr * region, region_of(rail, *memory));
      const RemoteKey& key = request.key ? *request.key : rail.keys[index];
      here[i] = {run.here, run.bytes};
      descriptors[i] = fi_mr_desc(region);
      there[i++] = {run.there - key.origin, run.bytes, key.key};
    }
    const fi_msg_rma read{here.data(),  descriptors.data(), transfers.size(), rail.port->peer(),
                          there.data(), transfers.size(),   &request,         0};
    return fi_readmsg(rail.port->endpoint(), &read, FI_COMPLETION);
  }

  Posted post_fetch(const Operation& operation, Request& request) {
    std::uint64_t rail = 0;
    std::uint64_t address = 0;
    std::string key;
    FieldReader(operation.source.place)(rail)(address)(key);
    if (rail >= connected_.size()) return malformed();
    request.rail = &connected_[rail];
    KVLANE_ASSIGN(request.key, request.rail->domain->import_key(key));
    const Transfer chunk{
        {operation.bytes.data(), address, operation.bytes.size()}, operation.memory, 0};
    return post_read(*request.rail, {&chunk, 1}, request);
  }

  bool post(Operation& operation) override {
    if (free_.empty()) return false;
    Request& request = *free_.back();
    const Operation::Kind kind = operation.kind;
    const Posted code = kind == Operation::Kind::read
                            ? post_read(next_rail(), operation.transfers, request)
                        : kind == Operation::Kind::fetch ? post_fetch(operation, request)
                                                         : post_message(operation, request);
    if (code != 0) {
      release_key(request);
      if (code == -FI_EAGAIN) return false;
      finish(operation, code ? link_status(*code) : code.error());
      return true;
    }
    free_.pop_back();
    if (kind == Operation::Kind::signal) {
      finish(operation, {});
    } else if (kind == Operation::Kind::chunk) {
      lent_.at(operation.signal.slot) = &operation;
    } else {
      request.operation = &operation;
    }
    return true;
  }

  [[nodiscard]] Result<> link_status(ssize_t code) const {
    return api_.check(code, "the link failed", ErrorKind::peer_lost);
  }

  void finish(Operation& operation, const Result<>& outcome) {
    for (Rail& rail : rails_) rail.bound.erase(operation.own_memory.get());
    complete(operation, outcome);
  }

  static void release_key(Request& request) {
    if (const auto key = std::exchange(request.key, std::nullopt))
      request.rail->domain->release_key(*key);
  }

  // Completions stand in the queue until the peer's address is known, which an answer needs.
  bool poll() override {
    if (settled_at_ && Clock::now() >= *settled_at_) {
      settled_at_.reset();
      drain();
    }
    bool any = false;
    for (const Rail& rail : connected_) any = poll_queue(*rail.port) || any;
    if (const auto posted = usable() ? post_receives() : Result<>(); !posted) fail(posted.error());
    return any;
  }

  bool poll_queue(Port& port) {
    fid_cq* queue = port.queue();
    std::array<fi_cq_msg_entry, 16> entries;
    const ssize_t count = fi_cq_read(queue, entries.data(), entries.size());
    if (count > 0) port.heard_from_peer();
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
    if (operation != nullptr) finish(*operation, outcome);
  }

  void on_message(std::span<const std::byte> message) {
    Signal signal;
    if (message.size() < sizeof signal) return fail(malformed());
    std::memcpy(&signal, message.data(), sizeof signal);
    if (signal.type == Signal::Type::chunk) {
      const auto place = message.subspan(sizeof signal);
      announce(
          {.signal = signal, .place = {reinterpret_cast<const char*>(place.data()), place.size()}});
      return;
    }
    if (signal.type == Signal::Type::credit) take_back(signal.value);
    deliver(signal, {});
  }

  void take_back(std::uint32_t slots) {
    for (std::size_t slot = 0; slot < lent_.size(); ++slot) {
      if ((slots >> slot & 1) != 0 && lent_[slot] != nullptr)
        finish(*std::exchange(lent_[slot], nullptr), {});
    }
  }

  bool arm() override {
    return !connected_.empty() && unposted_.empty() &&
           std::ranges::all_of(connected_, [](const Rail& rail) { return rail.port->arm(); });
  }

  // A peer that still reads a slot finds another chunk there, which is not for its claim. Our own
  // reads can't be cancelled: they complete, or end with the endpoint.
  void abort(const std::deque<Announced>& /*unfetched*/) override {
    take_back(~0U);
    // If tcp is closed in the middle of a read, 1.17 crashes, and in the middle of accepting, it
    // leaks the socket. It copes with a connection that ends.
    bool cut = false;
    for (const Rail& rail : connected_) {
      if (!rail.port->cut()) continue;
      cut = true;
      // rxm looks at connections that are half made only every 10 ms.
      if (!rail.port->has_heard()) settled_at_ = Clock::now() + std::chrono::milliseconds(11);
    }
    if (cut) drain();
  }

  void drain() {
    for (const Rail& rail : connected_) {
      for (std::size_t i = 0; i < 4 * kRequests; ++i) poll_queue(*rail.port);
    }
  }

  [[nodiscard]] bool lingers() const override { return settled_at_.has_value(); }

  static constexpr std::size_t kRequests = kMostSends + kMostReceives;

  Backend& backend_;
  const Api& api_;
  std::array<std::array<std::byte, kMessageBytes>, kRequests> messages_{};
  LinkMemory memory_{std::as_writable_bytes(std::span(messages_))};
  void* descriptor_ = nullptr;  // Of that memory.
  std::array<Request, kRequests> requests_{};
  std::vector<Request*> free_;
  std::vector<Request*> unposted_;  // Receives.
  std::array<Operation*, kWindowSlots> lent_{};
  std::vector<Rail> rails_;
  std::span<Rail> connected_;
  std::size_t turns_ = 0;
  std::optional<Clock::time_point> settled_at_;  // When the provider will have seen the cut.
  Descriptor joined_;                            // Stands for those of several rails.
};

}  // namespace

Result<std::unique_ptr<Endpoint>> open_endpoint(Backend& backend, const Domains& domains,
                                                PortRange ports, Staging& staging) {
  auto endpoint = std::make_unique<FabricEndpoint>(backend, domains, staging);
  KVLANE_TRY(endpoint->start(ports));
  return endpoint;
}

}  // namespace kvlane::transport::fabric
