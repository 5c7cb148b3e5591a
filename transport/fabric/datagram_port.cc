// A port of reliable datagrams, for providers without connections and for peers of the first
// release.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>

#include "core/descriptor.h"
#include "core/error.h"
#include "core/fork.h"
#include "core/random.h"
#include "transport/fabric/port.h"
#include "transport/fabric/sockets.h"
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

struct Objects {
  std::shared_ptr<Domain> domain;
  Owned<fid_av> addresses{};
  Owned<fid_cq> queue{};
  Owned<fid_ep> endpoint{};
};

// Of the shm endpoints in this process: with `objects` adds one, and otherwise finds one.
std::shared_ptr<Objects> local_shm(const std::string& name,
                                   const std::shared_ptr<Objects>& objects) {
  const auto lock = lock_process_tables();
  static auto& known = *new std::map<std::string, std::weak_ptr<Objects>>;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  if (objects) known[name] = objects;
  return known[name].lock();
}

class DatagramPort final : public Port {
 public:
  explicit DatagramPort(const PortSetting& setting) : Port(setting) {}
  DatagramPort(const DatagramPort&) = delete;
  DatagramPort& operator=(const DatagramPort&) = delete;
  ~DatagramPort() override {
    if (const auto lock = lock_process_tables(); is_latest_dialer())
      latest_dialers().erase(peer_name_);
    remove_shm_file(peer_name_);
    if (local_peer_ && peer_ != FI_ADDR_NOTAVAIL)
      fi_av_remove(objects_->addresses.get(), &peer_, 1, 0);
  }

  Result<> open(PortRange range) {
    KVLANE_TRY(take_port(range, std::bind_front(&DatagramPort::enable, this)));
    KVLANE_ASSIGN(name_, name_of(endpoint()->fid));
    if (is_shm()) local_shm(name_, objects_);
    if (provider().has_ports())
      listening_ = {SocketAddress::of(name_.data(), name_.size()), std::nullopt};
    return {};
  }

  [[nodiscard]] std::string address() const override { return encode(name_, 0); }

  Result<> connect(std::string_view address) override {
    KVLANE_ASSIGN(auto decoded, decode(address, name_.size()));
    std::string& name = decoded.first;
    if (is_shm() && name.starts_with(shm_prefix())) {
      local_peer_ = local_shm(name, nullptr);
      if (!local_peer_) return peer_closed();
    }
    if (provider().has_ports())
      dialed_ = {std::nullopt, SocketAddress::of(name.data(), name.size())};
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    const int inserted =
        fi_av_insert(objects_->addresses.get(), name.c_str(), 1, &peer, 0, nullptr);
    KVLANE_TRY(
        domain_->api().check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted,
                             fmt::format("can't reach the peer from {}", provider().route())));
    peer_ = peer;
    // shm in 1.17 takes the address of a file that is gone, and crashes on that peer's greeting.
    if (!local_peer_ && is_shm_file_gone(name)) return peer_closed();
    peer_name_ = std::move(name);
    const auto lock = lock_process_tables();
    latest_dialers()[peer_name_] = this;
    return {};
  }

  Result<bool> establish() override { return true; }

  // If tcp is closed in the middle of a read, 1.17 crashes, and in the middle of accepting, it
  // leaks the socket. It copes with a connection that ends.
  bool cut(bool /*has_reads*/) override {
    if (provider().core() != "tcp") return false;
    const bool owns_peer = [&] {
      const auto lock = lock_process_tables();
      return is_latest_dialer();
    }();
    cut_sockets([&](const std::string& here, const std::string& there) {
      return here == name_ || (owns_peer && there == peer_name_);
    });
    return true;
  }

  [[nodiscard]] fid_ep* endpoint() const override { return objects_->endpoint.get(); }
  [[nodiscard]] fid_cq* queue() const override { return objects_->queue.get(); }
  [[nodiscard]] fi_addr_t peer() const override { return peer_; }

  // Each end has mapped the other's file by now, and a process that is killed would leave its own.
  void heard_from_peer() override {
    if (std::exchange(heard_, true)) return;
    remove_shm_file(name_);
    remove_shm_file(peer_name_);
  }
  [[nodiscard]] bool is_settled() const override { return heard_; }

  // The first EFA cards have no RDMA, and before 1.18 the provider doesn't say.
  [[nodiscard]] bool reads_in_hardware() const override {
    if (provider().core() != "efa") return provider().is_hardware();
    bool emulated = true;
    std::size_t bytes = sizeof emulated;
    return fi_getopt(&endpoint()->fid, FI_OPT_ENDPOINT, kEfaEmulatedRead, &emulated, &bytes) == 0 &&
           !emulated;
  }

 private:
  [[nodiscard]] bool is_shm() const { return provider().core() == "shm"; }

  // It needs the process's tables locked.
  [[nodiscard]] bool is_latest_dialer() const {
    const auto found = latest_dialers().find(peer_name_);
    return found != latest_dialers().end() && found->second == this;
  }

  int enable(std::uint16_t port) {
    auto& [domain, addresses, queue, endpoint] = *objects_;
    const Info info = copy_info(*provider().info);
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
    int code = open_into(addresses,
                         [&](auto to) { return fi_av_open(domain_->get(), &table, to, nullptr); });
    if (code != 0) return code;

    // Older EFA providers have no descriptor, and nor has shm.
    for (const fi_wait_obj wait : {FI_WAIT_FD, FI_WAIT_NONE}) {
      endpoint.reset();
      code = open_queue(queue, wait);
      if (code != 0) continue;
      code = open_into(
          endpoint, [&](auto to) { return fi_endpoint(domain_->get(), info.get(), to, nullptr); });
      if (code != 0) return code;
      if (provider().core() == "efa") set_efa_options();
      code = fi_ep_bind(endpoint.get(), &addresses->fid, 0);
      if (code == 0) code = fi_ep_bind(endpoint.get(), &queue->fid, FI_TRANSMIT | FI_RECV);
      if (code == 0) code = fi_enable(endpoint.get());
      if (code == 0 &&
          (wait != FI_WAIT_FD || fi_control(&queue->fid, FI_GETWAIT, &descriptor_) != 0))
        descriptor_ = -1;
      if (code == 0 || code == -FI_EADDRINUSE) break;
    }
    return code;
  }

  void set_efa_options() {
    // There the peer would write into our memory, perhaps after this endpoint has closed.
    bool no = false;
    fi_setopt(&endpoint()->fid, FI_OPT_ENDPOINT, kSharedMemoryPermitted, &no, sizeof no);
    int required = FI_HMEM_P2P_REQUIRED;
    reaches_gpu_ = reaches_gpu_ && fi_setopt(&endpoint()->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P,
                                             &required, sizeof required) == 0;
  }

  ParentOnlySockets listening_;
  ParentOnlySockets dialed_;
  std::shared_ptr<Objects> objects_ = std::make_shared<Objects>(Objects{domain_});
  // shm uses the memory of a peer in its own process without mapping it, so that must stay open.
  std::shared_ptr<Objects> local_peer_;
  std::string name_;
  std::string peer_name_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  bool heard_ = false;
};

}  // namespace

Result<std::unique_ptr<Port>> open_datagram_port(const PortSetting& setting) {
  auto port = std::make_unique<DatagramPort>(setting);
  KVLANE_TRY(port->open(setting.range));
  return port;
}

}  // namespace kvlane::transport::fabric
