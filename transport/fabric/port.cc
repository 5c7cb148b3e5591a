#include "transport/fabric/port.h"

#include <algorithm>

#include <rdma/fi_cm.h>
#include <rdma/fi_eq.h>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "transport/wire.h"

namespace kvlane::transport::fabric {

Info Port::copy_info(const fi_info& info) const {
  Info copy(domain_->api().dupinfo(&info), domain_->api().freeinfo);
  KVLANE_ASSERT(copy != nullptr);
  // shm takes its flow control's sizes from these.
  if (provider().core() == "shm") return copy;
  copy->tx_attr->size = std::min(copy->tx_attr->size, kMostSends);
  copy->rx_attr->size = std::min(copy->rx_attr->size, kMostSends);
  return copy;
}

Result<> Port::take_port(PortRange range, const std::function<int(std::uint16_t)>& open) const {
  const KeepSignals signals;
  if (!provider().has_ports()) range = {};
  // From anywhere in the range, so that a link doesn't try all the ports that others have.
  const std::uint64_t ports = range.last - range.first + 1;
  const std::uint64_t start = secure_random() % ports;
  int code = -FI_EADDRINUSE;
  for (std::uint64_t i = 0; i < ports && code == -FI_EADDRINUSE; ++i)
    code = open(static_cast<std::uint16_t>(range.first + (start + i) % ports));
  if (code == -FI_EADDRINUSE && range.first != 0) {
    return fail(ErrorKind::exhausted, "all of data_ports, {}-{}, are in use; each link takes one",
                range.first, range.last);
  }
  Result<> opened = domain_->api().check(code, "can't open an endpoint on " + provider().route());
  if (opened || provider().core() != "efa") return opened;
  return fail(
      ErrorKind::exhausted,
      "{}; each link takes one of the card's {} queue pairs, and other processes or NCCL may "
      "have taken the rest; give each rank cards of its own in `devices`",
      opened.error().message, provider().info->domain_attr->ep_cnt);
}

int Port::open_queue(Owned<fid_cq>& queue, fi_wait_obj wait) const {
  fi_cq_attr completions{};
  // verbs sets room aside for the whole queue of receives of each of a port's two connections.
  completions.size = 3 * kMostSends;
  completions.format = FI_CQ_FORMAT_MSG;
  completions.wait_obj = wait;
  return open_into(queue,
                   [&](auto to) { return fi_cq_open(domain_->get(), &completions, to, nullptr); });
}

Result<std::string> Port::name_of(fid& object) const {
  std::string name(1024, 0);
  std::size_t bytes = name.size();
  KVLANE_TRY(domain_->api().check(fi_getname(&object, name.data(), &bytes), "no address"));
  name.resize(bytes);
  return name;
}

std::string Port::encode(const std::string& name, std::uint64_t token) const {
  const fi_info& info = *provider().info;
  return FieldWriter()(info.fabric_attr->prov_name)(info.addr_format)(name)(token).bytes();
}

Result<std::pair<std::string, std::uint64_t>> Port::decode(std::string_view address,
                                                           std::size_t name_bytes) const {
  const fi_info& info = *provider().info;
  std::string there;
  std::uint64_t format = 0;
  std::string name;
  std::uint64_t token = 0;
  FieldReader reader(address);
  if (!reader(there)(format)(name).intact())
    return fail(ErrorKind::corrupt, "the peer's libfabric address is malformed");
  reader(token);
  if (there != info.fabric_attr->prov_name || (token != 0) != provider().is_connected()) {
    return fail(ErrorKind::mismatch,
                "libfabric's provider is {} there and {} here; set `provider` alike on both",
                quote(there), quote(info.fabric_attr->prov_name));
  }
  // libfabric takes no length.
  if (format != info.addr_format || (format != FI_ADDR_STR && name.size() != name_bytes)) {
    return fail(ErrorKind::mismatch,
                "the peer's libfabric address is of another kind, as IPv6 is beside IPv4; set "
                "`devices` on both");
  }
  return std::pair(std::move(name), token);
}

bool Port::arm() const {
  fid* waited_on = &queue()->fid;
  return descriptor_ >= 0 && fi_trywait(domain_->fabric(), &waited_on, 1) == FI_SUCCESS;
}

}  // namespace kvlane::transport::fabric
