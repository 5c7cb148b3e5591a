// A port that is a connection. The sender listens, and takes the first caller who has its token.
//
// verbs puts each message into the oldest receive, and stalls if there is none. So chunks have a
// second connection there, whose token is the first's less one.
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <rdma/fi_cm.h>
#include <rdma/fi_eq.h>

#include "core/error.h"
#include "core/fork.h"
#include "core/random.h"
#include "transport/fabric/port.h"
#include "transport/fabric/sockets.h"

namespace kvlane::transport::fabric {
namespace {

class ConnectedPort final : public Port {
 public:
  explicit ConnectedPort(const PortSetting& setting) : Port(setting), api_(domain_->api()) {}
  ConnectedPort(const ConnectedPort&) = delete;
  ConnectedPort& operator=(const ConnectedPort&) = delete;
  // tcp leaks the socket of a caller that it has accepted, but not yet handed over.
  ~ConnectedPort() override {
    const auto is_open = [](const Owned<fid_ep>& endpoint) { return endpoint != nullptr; };
    if (!listener_ || std::ranges::all_of(endpoints_, is_open) || name_.empty()) return;
    if (provider().has_ports())
      cut_sockets([&](const auto& here, const auto& /*there*/) { return here == name_; });
    token_ = 0;
    for (int i = 0; i < 4; ++i) std::ignore = next_event();
  }

  Result<> open(const PortSetting& setting) {
    const std::string what = "can't open an endpoint on " + provider().route();
    fi_eq_attr attributes{};
    attributes.size = 8;
    attributes.wait_obj = FI_WAIT_FD;  // With any other, tcp starts a thread.
    KVLANE_TRY(api_.check(
        open_into(events_,
                  [&](auto to) { return fi_eq_open(domain_->fabric(), &attributes, to, nullptr); }),
        what));
    KVLANE_TRY(api_.check(open_queue(queue_, FI_WAIT_FD), what));
    KVLANE_TRY(api_.check(fi_control(&queue_->fid, FI_GETWAIT, &descriptor_), what));
    if (!setting.sender) {
      name_.assign(static_cast<const char*>(provider().info->src_addr),
                   provider().info->src_addrlen);
      return {};
    }
    KVLANE_TRY(take_port(setting.range, std::bind_front(&ConnectedPort::listen, this)));
    KVLANE_ASSIGN(name_, name_of(listener_->fid));
    if (provider().has_ports())
      sockets_ = {SocketAddress::of(name_.data(), name_.size()), std::nullopt};
    return {};
  }

  [[nodiscard]] std::string address() const override { return encode(name_, token_); }

  Result<> connect(std::string_view address) override {
    KVLANE_ASSIGN(const auto decoded, decode(address, name_.size()));
    if (listener_) return {};
    const auto& [name, token] = decoded;
    const Info info = copy_info(*provider().info);
    info->dest_addr = std::malloc(info->dest_addrlen = name.size());
    KVLANE_ASSERT(info->dest_addr != nullptr);
    std::memcpy(info->dest_addr, name.data(), name.size());
    if (provider().has_ports())
      sockets_ = {std::nullopt, SocketAddress::of(name.data(), name.size())};
    peer_name_ = name;
    for (std::uint64_t next = token; Owned<fid_ep> & endpoint : endpoints_) {
      KVLANE_TRY(check_connection(open_endpoint(endpoint, *info)));
      KVLANE_TRY(check_connection(fi_connect(endpoint.get(), info->dest_addr, &next, sizeof next)));
      --next;
    }
    return {};
  }

  Result<bool> establish() override {
    for (;;) {
      KVLANE_ASSIGN(const std::optional<std::uint32_t> event, next_event());
      if (!event) return false;
      if (*event == FI_SHUTDOWN) return check_connection(-FI_ECONNRESET).error();
      if (*event != FI_CONNECTED || ++connections_ < endpoints_.size()) continue;
      if (!listener_) name_ = name_of(endpoint()->fid).value_or(name_);
      return true;
    }
  }

  // If tcp is closed in the middle of a read, 1.17 crashes. It copes with a connection that ends.
  bool cut(bool has_reads) override {
    if (!has_reads || !provider().has_ports()) return false;
    cut_sockets(
        [&](const auto& here, const auto& there) { return here == name_ && there == peer_name_; });
    return true;
  }

  [[nodiscard]] fid_ep* endpoint() const override { return endpoints_.front().get(); }
  [[nodiscard]] fid_ep* chunk_endpoint() const override { return endpoints_.back().get(); }
  [[nodiscard]] fid_cq* queue() const override { return queue_.get(); }

 private:
  [[nodiscard]] Result<> check_connection(int code) const {
    return api_.check(code, fmt::format("can't reach the peer from {}", provider().route()),
                      ErrorKind::peer_lost);
  }

  int listen(std::uint16_t port) {
    const Info info = copy_info(*provider().info);
    static_cast<sockaddr_in*>(info->src_addr)->sin_port = htons(port);
    listener_.reset();
    int code = open_into(listener_, [&](auto to) {
      return fi_passive_ep(domain_->fabric(), info.get(), to, nullptr);
    });
    if (code == 0) code = fi_pep_bind(listener_.get(), &events_->fid, 0);
    return code == 0 ? fi_listen(listener_.get()) : code;
  }

  int open_endpoint(Owned<fid_ep>& endpoint, fi_info& info) {
    int code = open_into(endpoint,
                         [&](auto to) { return fi_endpoint(domain_->get(), &info, to, nullptr); });
    if (code == 0) code = fi_ep_bind(endpoint.get(), &events_->fid, 0);
    if (code == 0) code = fi_ep_bind(endpoint.get(), &queue_->fid, FI_TRANSMIT | FI_RECV);
    return code == 0 ? fi_enable(endpoint.get()) : code;
  }

  // Answers a caller. Nothing, if there is no event.
  Result<std::optional<std::uint32_t>> next_event() {
    // A caller's data follows the entry. verbs pads it.
    alignas(fi_eq_cm_entry) std::array<std::byte, 512> entry{};
    std::uint32_t event = 0;
    const ssize_t bytes = fi_eq_read(events_.get(), &event, entry.data(), entry.size(), 0);
    if (bytes == -FI_EAGAIN) return std::nullopt;
    if (bytes == -FI_EAVAIL) {
      fi_eq_err_entry error{};
      fi_eq_readerr(events_.get(), &error, 0);
      return check_connection(-std::max(1, std::abs(error.err))).error();
    }
    KVLANE_TRY(check_connection(static_cast<int>(bytes)));
    if (event != FI_CONNREQ) return event;

    const Info caller(reinterpret_cast<fi_eq_cm_entry*>(entry.data())->info, api_.freeinfo);
    std::uint64_t token = 0;
    std::memcpy(&token, &entry.at(sizeof(fi_eq_cm_entry)), sizeof token);
    const std::uint64_t index = token_ - token;
    if (token_ == 0 || index >= endpoints_.size() || endpoints_[index]) {
      fi_reject(listener_.get(), caller->handle, nullptr, 0);
      return event;
    }
    int code = open_endpoint(endpoints_[index], *copy_info(*caller));
    if (code == 0) code = fi_accept(endpoints_[index].get(), nullptr, 0);
    KVLANE_TRY(check_connection(code));
    return event;
  }

  const Api& api_;
  ParentOnlySockets sockets_;
  // Each outlives those below it.
  Owned<fid_eq> events_;
  Owned<fid_cq> queue_;
  Owned<fid_pep> listener_;
  std::vector<Owned<fid_ep>> endpoints_ =
      std::vector<Owned<fid_ep>>(provider().has_ports() ? 1 : 2);
  std::size_t connections_ = 0;  // Those of them that are established.
  std::string name_;
  std::string peer_name_;  // Of the end that listens.
  std::uint64_t token_ = secure_random() | 1;
};

}  // namespace

Result<std::unique_ptr<Port>> open_connected_port(const PortSetting& setting) {
  auto port = std::make_unique<ConnectedPort>(setting);
  KVLANE_TRY(port->open(setting));
  return port;
}

}  // namespace kvlane::transport::fabric
