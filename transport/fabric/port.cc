#include "transport/fabric/port.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>

#include <rdma/fi_cm.h>
#include <rdma/fi_eq.h>

#include "core/descriptor.h"
#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "transport/wire.h"

namespace kvlane::transport::fabric {
namespace {

// Options that are later than the oldest headers. An older library refuses them.
constexpr int kSharedMemoryPermitted = 11;            // FI_OPT_SHARED_MEMORY_PERMITTED
constexpr int kEfaEmulatedRead = -(0xefa << 16) + 1;  // FI_OPT_EFA_EMULATED_READ

constexpr std::string_view kShmScheme = "fi_ns://";
constexpr std::string_view kShmNames = "fi_ns://kvlane-";

// shm's own names are made of the process id, which two containers with one /dev/shm may share.
std::string shm_prefix() {
  return fmt::format("{}{:x}-{}-", kShmNames, ProcessProbe::of_this_process().word, getpid());
}

void remove_shm_file(const std::string& name) {
  if (name.starts_with(kShmNames)) shm_unlink(name.c_str() + kShmScheme.size());
}

bool is_shm_file_gone(const std::string& name) {
  return name.starts_with(kShmNames) &&
         !Descriptor(shm_open(name.c_str() + kShmScheme.size(), O_RDONLY, 0)) && errno == ENOENT;
}

// By the peer's name. A peer may give the port of a link that has ended to its next link.
std::map<std::string, const Port*>& latest_dialers() {
  static auto& all = *new std::map<std::string, const Port*>;
  return all;
}

Error peer_closed() { return {ErrorKind::peer_lost, "the peer has closed its link"}; }

// Empty unless it is a socket with such an address.
std::string name_of(int socket, decltype(getsockname)& ask) {
  sockaddr_storage address{};
  socklen_t bytes = sizeof address;
  if (ask(socket, reinterpret_cast<sockaddr*>(&address), &bytes) != 0) return "";
  return {reinterpret_cast<const char*>(&address), bytes};
}

bool listens(int socket) {
  int yes = 0;
  socklen_t bytes = sizeof yes;
  return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &yes, &bytes) == 0 && yes != 0;
}

}  // namespace

Result<std::unique_ptr<Port>> Port::open(std::shared_ptr<Domain> domain, PortRange range,
                                         bool has_gpu) {
  const KeepSignals signals;
  const Api& api = domain->api();
  std::unique_ptr<Port> self(new Port);
  self->objects_ = std::make_shared<Objects>(Objects{std::move(domain)});
  self->reaches_gpu_ = has_gpu;
  if (!self->provider().has_ports()) range = {};
  // From anywhere in the range, so that a link doesn't try all the ports that others have.
  const std::uint64_t ports = range.last - range.first + 1;
  const std::uint64_t start = secure_random() % ports;
  int code = -FI_EADDRINUSE;
  for (std::uint64_t i = 0; i < ports && code == -FI_EADDRINUSE; ++i)
    code = self->enable(static_cast<std::uint16_t>(range.first + (start + i) % ports));
  if (code == -FI_EADDRINUSE && range.first != 0) {
    return fail(ErrorKind::exhausted, "all of data_ports, {}-{}, are in use; each link takes one",
                range.first, range.last);
  }
  KVLANE_TRY(api.check(code, "can't open an endpoint on " + self->provider().route()));
  KVLANE_TRY(self->read_name());
  return self;
}

bool Port::is_latest_dialer() const {
  const auto found = latest_dialers().find(peer_name_);
  return found != latest_dialers().end() && found->second == this;
}

Port::~Port() {
  if (const auto lock = lock_process_tables(); is_latest_dialer())
    latest_dialers().erase(peer_name_);
  remove_shm_file(peer_name_);
  if (local_peer_ && peer_ != FI_ADDR_NOTAVAIL)
    fi_av_remove(objects_->addresses.get(), &peer_, 1, 0);
}

int Port::enable(std::uint16_t port) {
  auto& [domain, addresses, queue, endpoint] = *objects_;
  const Info info(domain->api().dupinfo(provider().info.get()), domain->api().freeinfo);
  if (!info) return -FI_ENOMEM;
  // Some providers allocate buffers for whole queues. shm takes its flow control's from these.
  if (!is_shm()) {
    info->tx_attr->size = std::min(info->tx_attr->size, kMostSends);
    info->rx_attr->size = std::min(info->rx_attr->size, kMostSends);
  }
  if (port != 0) static_cast<sockaddr_in*>(info->src_addr)->sin_port = htons(port);
  if (is_shm()) {
    const std::string name = fmt::format("{}{:x}", shm_prefix(), secure_random());
    std::free(std::exchange(info->src_addr, strdup(name.c_str())));
    info->src_addrlen = name.size() + 1;
  }

  endpoint.reset();
  fi_av_attr table{};
  table.type = info->domain_attr->av_type;
  table.count = 1;
  int code =
      open_into(addresses, [&](auto to) { return fi_av_open(domain->get(), &table, to, nullptr); });
  if (code != 0) return code;

  // EFA has no descriptor while it may use shared memory, and shm has none at all.
  for (const fi_wait_obj wait : {FI_WAIT_FD, FI_WAIT_NONE}) {
    endpoint.reset();
    fi_cq_attr completions{};
    completions.size = kMostSends + kMostReceives;
    completions.format = FI_CQ_FORMAT_MSG;
    completions.wait_obj = wait;
    code = open_into(queue,
                     [&](auto to) { return fi_cq_open(domain->get(), &completions, to, nullptr); });
    if (code != 0) continue;
    code = open_into(endpoint,
                     [&](auto to) { return fi_endpoint(domain->get(), info.get(), to, nullptr); });
    if (code != 0) return code;
    // There the peer would write into our memory, perhaps after this endpoint has closed.
    bool no = false;
    if (provider().core() == "efa") {
      fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, kSharedMemoryPermitted, &no, sizeof no);
      int required = FI_HMEM_P2P_REQUIRED;
      reaches_gpu_ = reaches_gpu_ && fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P,
                                               &required, sizeof required) == 0;
    }
    code = fi_ep_bind(endpoint.get(), &addresses->fid, 0);
    if (code == 0) code = fi_ep_bind(endpoint.get(), &queue->fid, FI_TRANSMIT | FI_RECV);
    if (code == 0) code = fi_enable(endpoint.get());
    if (code == 0 && (wait != FI_WAIT_FD || fi_control(&queue->fid, FI_GETWAIT, &descriptor_) != 0))
      descriptor_ = -1;
    if (code == 0 || code == -FI_EADDRINUSE) break;
  }
  return code;
}

Result<> Port::read_name() {
  name_.resize(1024);
  std::size_t bytes = name_.size();
  KVLANE_TRY(objects_->domain->api().check(fi_getname(&endpoint()->fid, name_.data(), &bytes),
                                           "no address"));
  name_.resize(bytes);
  if (is_shm()) local_shm(name_, objects_);
  if (provider().has_ports()) listening_ = {SocketAddress::of(name_.data(), bytes), std::nullopt};
  return {};
}

std::shared_ptr<Port::Objects> Port::local_shm(const std::string& name,
                                               const std::shared_ptr<Objects>& objects) {
  const auto lock = lock_process_tables();
  static auto& known = *new std::map<std::string, std::weak_ptr<Objects>>;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  if (objects) known[name] = objects;
  return known[name].lock();
}

std::string Port::address() const {
  const fi_info& info = *provider().info;
  return FieldWriter()(info.fabric_attr->prov_name)(info.addr_format)(name_).bytes();
}

Result<> Port::connect(std::string_view address) {
  const fi_info& info = *provider().info;
  std::string there;
  std::uint64_t format = 0;
  std::string name;
  if (!FieldReader(address)(there)(format)(name).intact())
    return fail(ErrorKind::corrupt, "the peer's libfabric address is malformed");
  if (there != info.fabric_attr->prov_name) {
    return fail(ErrorKind::mismatch,
                "libfabric's provider is {} there and {} here; set `provider` alike on both",
                quote(there), quote(info.fabric_attr->prov_name));
  }
  // libfabric takes no length.
  if (format != info.addr_format || (format != FI_ADDR_STR && name.size() != name_.size())) {
    return fail(ErrorKind::mismatch,
                "the peer's libfabric address is of another kind, as IPv6 is beside IPv4; set "
                "`devices` on both");
  }
  if (is_shm() && name.starts_with(shm_prefix())) {
    local_peer_ = local_shm(name, nullptr);
    if (!local_peer_) return peer_closed();
  }
  if (provider().has_ports()) dialed_ = {std::nullopt, SocketAddress::of(name.data(), name.size())};
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  const int inserted = fi_av_insert(objects_->addresses.get(), name.c_str(), 1, &peer, 0, nullptr);
  KVLANE_TRY(objects_->domain->api().check(
      inserted == 0 ? -FI_EADDRNOTAVAIL : inserted,
      fmt::format("can't reach the peer from {}", provider().route())));
  peer_ = peer;
  // shm in 1.17 takes the address of a file that is gone, and crashes on that peer's greeting.
  if (!local_peer_ && is_shm_file_gone(name)) return peer_closed();
  peer_name_ = std::move(name);
  const auto lock = lock_process_tables();
  latest_dialers()[peer_name_] = this;
  return {};
}

// Each end has mapped the other's file by now, and a process that is killed would leave its own.
void Port::heard_from_peer() {
  if (std::exchange(heard_, true)) return;
  remove_shm_file(name_);
  remove_shm_file(peer_name_);
}

// libfabric has no call for this, so the sockets are found by the two addresses that only this
// link has.
bool Port::cut() const {
  if (provider().core() != "tcp") return false;
  const bool owns_peer = [&] {
    const auto lock = lock_process_tables();
    return is_latest_dialer();
  }();
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int socket = static_cast<int>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    const std::string there = name_of(socket, getpeername);
    const bool here = name_of(socket, getsockname) == name_;
    if (there.empty() ? here && listens(socket) : here || (owns_peer && there == peer_name_))
      shutdown(socket, SHUT_RDWR);
  }
  return true;
}

bool Port::arm() const {
  fid* waited_on = &queue()->fid;
  return descriptor_ >= 0 && fi_trywait(objects_->domain->fabric(), &waited_on, 1) == FI_SUCCESS;
}

// The first EFA cards have no RDMA, and before 1.18 the provider doesn't say.
bool Port::reads_in_hardware() const {
  if (provider().core() != "efa") return provider().is_hardware();
  bool emulated = true;
  std::size_t bytes = sizeof emulated;
  return fi_getopt(&endpoint()->fid, FI_OPT_ENDPOINT, kEfaEmulatedRead, &emulated, &bytes) == 0 &&
         !emulated;
}

}  // namespace kvlane::transport::fabric
