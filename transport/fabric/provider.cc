#include "transport/fabric/provider.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::transport::fabric {
namespace {

// Those that are chosen without being named, best first. Not shm: in some versions a peer that
// stops while it holds that provider's lock stops this agent too.
constexpr std::array<std::string_view, 4> kPreferred{"efa", "cxi", "verbs", "tcp"};

// Below this, EFA's older cards emulate reads. It has added no field to what we pass.
constexpr std::uint32_t kLeastWantedVersion = FI_VERSION(1, 18);

// FI_RESCAN, from 2.2 on. Without it, verbs knows only the cards that were up at its first use.
constexpr std::uint64_t kRescan = std::uint64_t{1} << 35;

Info make_hints(const Api& api, fi_ep_type type, bool device_memory) {
  Info hints(api.dupinfo(nullptr), api.freeinfo);
  KVLANE_ASSERT(hints != nullptr);
  hints->ep_attr->type = type;
  hints->caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ;
  if (device_memory) hints->caps |= FI_HMEM;
  // All that a provider may ask of us. No order of any kind is asked of it.
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  fi_domain_attr& domain = *hints->domain_attr;
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                   FI_MR_ENDPOINT | FI_MR_HMEM | FI_MR_RAW;
  domain.threading = FI_THREAD_SAFE;
  domain.data_progress = FI_PROGRESS_MANUAL;
  domain.resource_mgmt = FI_RM_ENABLED;
  return hints;
}

// Empty unless it is an IP address.
std::string address_of(const fi_info& info) {
  const bool is_socket = info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
                         info.addr_format == FI_SOCKADDR_IN6;
  return is_socket ? numeric_address(static_cast<const sockaddr*>(info.src_addr)) : "";
}

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0';
}

bool is_allowed(const Provider& provider, const Options& options, const std::string& device) {
  const fi_info& info = *provider.info;
  if (!options.provider.empty()) {
    // A connection does without the layer that is named.
    const bool stands_for_it = provider.is_connected() &&
                               options.provider.starts_with(fmt::format("{};", provider.core()));
    if (options.provider != provider.core() && options.provider != provider.name() &&
        !stands_for_it)
      return false;
  } else if (!provider_is_named(options) && std::ranges::count(kPreferred, provider.core()) == 0) {
    return false;
  }
  if (!options.rdma && provider.is_hardware()) return false;
  if (!device.empty()) return provider.is_on(device);
  return !options.loopback_only || provider.core() == "shm" || is_loopback(address_of(info)) ||
         (provider.core() == "tcp" && is_set("FI_TCP_IFACE"));
}

// Less is better.
auto rank(const Provider& provider, const Options& options) {
  const std::string address = address_of(*provider.info);
  const std::string_view name = provider.name();
  return std::tuple(std::ranges::find(kPreferred, provider.core()) - kPreferred.begin(),
                    !provider.is_connected(), name != provider.core(), name.ends_with("ofi_rxd"),
                    address != options.home.address, is_loopback(address),
                    address.find(':') != std::string::npos);
}

// Whether kvlane can work with it.
bool fits(const Provider& provider) {
  const fi_info& info = *provider.info;
  const bool can_connect = (provider.name() == "tcp" || provider.name() == "verbs") &&
                           !address_of(info).empty() &&
                           !std::string_view(info.domain_attr->name).ends_with("-xrc");
  // No operation is longer than a slot. efa-direct leaves flow control to its user.
  return info.ep_attr->max_msg_size >= kMaxSlotBytes &&
         std::string_view(info.fabric_attr->name) != "efa-direct" &&
         (can_connect || !provider.is_connected());
}

Error no_provider(const Options& options, const std::string& device) {
  const std::string where = !device.empty()         ? fmt::format(" on {}", quote(device))
                            : options.loopback_only ? " on loopback, where the agent listens,"
                                                    : "";
  return fail(ErrorKind::unsupported,
              "libfabric has no provider{}{} with reliable messages and reads of {}; check "
              "FI_PROVIDER, and see those that `kvlane doctor` lists",
              options.provider.empty() ? "" : fmt::format(" {}", quote(options.provider)), where,
              format_bytes(kMaxSlotBytes));
}

// Null if none is allowed on that device.
const Provider* best_on(const std::string& device, std::span<const Provider> all,
                        const Options& options) {
  const Provider* best = nullptr;
  for (const Provider& one : all) {
    if (is_allowed(one, options, device) &&
        (best == nullptr || rank(one, options) < rank(*best, options)))
      best = &one;
  }
  return best;
}

}  // namespace

std::string_view Provider::core() const { return name().substr(0, name().find(';')); }

std::string Provider::route() const {
  return fmt::format("{}/{}", core(), info->domain_attr->name);
}

bool Provider::is_hardware() const {
  return core() != "tcp" && std::ranges::count(kPreferred, core()) != 0;
}

bool Provider::is_on(const std::string& device) const {
  // UCX's name for a card has its port.
  const std::string card = device.substr(0, device.find(':'));
  return info->domain_attr->name == card || info->domain_attr->name == card + "-rdm";
}

bool Provider::has_ports() const { return !is_hardware() && !address_of(*info).empty(); }

bool provider_is_named(const Options& options) {
  return !options.provider.empty() || is_set("FI_PROVIDER");
}

Result<std::vector<Provider>> list_providers(const Api& api, const Options& options, bool afresh) {
  const KeepSignals signals;
  const std::uint32_t version = std::min<std::uint32_t>(
      api.version(),
      std::max<std::uint32_t>(kLeastWantedVersion, FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)));
  std::uint64_t flags = afresh && api.version() >= FI_VERSION(2, 2) ? kRescan : 0;
  std::vector<Provider> providers;
  // Those that can reach the cache's GPU come first, and so win among equals.
  for (const auto& [type, device_memory] :
       {std::pair{FI_EP_MSG, true}, {FI_EP_RDM, true}, {FI_EP_MSG, false}, {FI_EP_RDM, false}}) {
    if (device_memory && options.gpu == nullptr) continue;
    fi_info* found = nullptr;
    const int code = api.getinfo(version, nullptr, nullptr, std::exchange(flags, 0),
                                 make_hints(api, type, device_memory).get(), &found);
    if (code == -FI_ENODATA) continue;
    KVLANE_TRY(api.check(code, "can't list its providers"));
    const Info all(found, api.freeinfo);
    for (const fi_info* info = found; info != nullptr; info = info->next) {
      Provider provider{Info(api.dupinfo(info), api.freeinfo)};
      // EFA then leaves out its shared memory, beside which its queues have no descriptor.
      if (provider.core() == "efa")
        provider.info->caps = (provider.info->caps | FI_REMOTE_COMM) & ~FI_LOCAL_COMM;
      if (fits(provider)) providers.push_back(std::move(provider));
    }
  }
  return providers;
}

Result<Provider> choose_provider(const Api& api, const Options& options, bool plain) {
  KVLANE_ASSIGN(std::vector<Provider> all, list_providers(api, options));
  const std::string device = options.devices.empty() ? "" : options.devices.front();
  if (is_rdma_card(device) && best_on(device, all, options) == nullptr) {
    KVLANE_ASSIGN(all, list_providers(api, options, /*afresh=*/true));
  }
  if (plain) std::erase_if(all, std::mem_fn(&Provider::is_connected));
  const Provider* best = best_on(device, all, options);
  if (best == nullptr) return no_provider(options, device);
  if (device.empty() && !options.cards.nearest.empty()) {
    Options same = options;
    same.provider = best->info->fabric_attr->prov_name;
    if (const Provider* near = best_on(options.cards.nearest.front(), all, same)) best = near;
  }
  return Provider{Info(api.dupinfo(best->info.get()), api.freeinfo)};
}

}  // namespace kvlane::transport::fabric
