// libfabric on one card: which domain and which kind of endpoint a link gets.
#include <algorithm>
#include <cstdlib>
#include <map>

#include "core/error.h"
#include "transport/endpoint.h"
#include "transport/fabric/domain.h"
#include "transport/fabric/fabric_endpoint.h"

namespace kvlane::transport::fabric {
namespace {

// A later tcp takes 17 MiB for each domain, and wakes all of a domain's links for any one's event.
constexpr std::size_t kLinksPerTcpDomain = 16;

Result<std::unique_ptr<Backend>> start(const Api& api, const Options& options, bool plain);

class FabricBackend final : public Backend {
 public:
  FabricBackend(std::shared_ptr<Domain> domain, Options options)
      : domain_(std::move(domain)), options_(std::move(options)) {}

  // Whoever names tcp or shm wants to see it carry the bytes.
  [[nodiscard]] bool allows_shared_memory() const override {
    return !provider_is_named(options_) || provider().is_hardware();
  }

  [[nodiscard]] bool uses(const std::string& card) const override { return provider().is_on(card); }
  [[nodiscard]] bool pins() const override { return provider().is_hardware(); }

  // An endpoint is one of an EFA card's few queue pairs. An eighth of them is left to NCCL.
  [[nodiscard]] std::optional<std::size_t> room() const override {
    const std::size_t all = provider().info->domain_attr->ep_cnt;
    if (provider().core() != "efa" || all == 0) return std::nullopt;
    return all - all / 8 - domain_->ports;
  }

  // The providers themselves try dma-buf, in the versions that have it.
  Result<std::unique_ptr<Registration>> register_memory(const LinkMemory& memory) override {
    const bool on_gpu = memory.device().kind != DeviceKind::cpu;
    if (on_gpu && ((provider().info->caps & FI_HMEM) == 0 || !provider().is_hardware())) {
      return fail(ErrorKind::unsupported, "libfabric: {} can't reach a GPU's memory",
                  provider().route());
    }
    auto registered = std::make_unique<Registered>();
    if (provider().needs(FI_MR_ENDPOINT) || provider().core() == "tcp") return registered;
    KVLANE_ASSIGN(registered->region, domain_->register_memory(memory, nullptr));
    return registered;
  }

  Result<std::unique_ptr<Endpoint>> open_endpoint(const EndpointSetting& setting) override {
    if (setting.terms.plain && provider().is_connected()) {
      if (!plain_) {
        KVLANE_ASSIGN(plain_, start(domain_->api(), options_, /*plain=*/true));
      }
      return plain_->open_endpoint(setting);
    }
    if (room() == 0U) {
      return fail(ErrorKind::exhausted,
                  "{} has {} links, the most that an agent takes of a card's {} queue pairs; name "
                  "more cards in `devices`, or give this agent fewer peers",
                  provider().route(), domain_->ports.load(), provider().info->domain_attr->ep_cnt);
    }
    KVLANE_ASSIGN(auto domain, domain_for(setting.terms.lane));
    return fabric::open_endpoint(*this, std::move(domain), options_.ports, setting);
  }

 private:
  [[nodiscard]] const Provider& provider() const { return domain_->provider(); }

  // A tcp domain does its endpoints' work under one lock. With datagrams, it also goes on using an
  // endpoint that was closed while a peer was connecting to it.
  Result<std::shared_ptr<Domain>> domain_for(std::size_t lane) {
    if (provider().core() != "tcp") return domain_;
    std::erase_if(by_lane_, [](const auto& entry) { return entry.second.expired(); });
    for (auto [next, end] = by_lane_.equal_range(lane); next != end; ++next) {
      if (auto domain = next->second.lock(); domain && domain->ports < kLinksPerTcpDomain)
        return domain;
    }
    const Api& api = domain_->api();
    KVLANE_ASSIGN(auto domain,
                  Domain::open(api, {Info(api.dupinfo(provider().info.get()), api.freeinfo)}));
    if (provider().is_connected()) by_lane_.emplace(lane, domain);
    return domain;
  }

  std::shared_ptr<Domain> domain_;
  Options options_;
  std::multimap<std::size_t, std::weak_ptr<Domain>> by_lane_;
  std::unique_ptr<Backend> plain_;
};

// Up to 2.6, rxm uses freed memory when a peer leaves, unless its receives are shared.
Result<> check_safe(const Api& api, const Provider& provider, bool plain) {
  const char* shares = std::getenv("FI_OFI_RXM_USE_SRX");
  if (provider.name() != "verbs;ofi_rxm" || api.version() > FI_VERSION(2, 6) ||
      (shares != nullptr && std::string_view(shares) == "1"))
    return {};
  return fail(ErrorKind::unsupported,
              "{} needs libfabric's verbs;ofi_rxm, in which a peer that leaves can crash this "
              "process; {}, take UCX, or set FI_OFI_RXM_USE_SRX=1 on both sides",
              plain ? "a peer of kvlane's first release" : "a card without an IP address",
              plain ? "upgrade that peer" : "give it one");
}

Result<std::unique_ptr<Backend>> start(const Api& api, const Options& options, bool plain) {
  KVLANE_ASSIGN(Provider provider, choose_provider(api, options, plain));
  KVLANE_TRY(check_safe(api, provider, plain));
  KVLANE_ASSIGN(auto domain, Domain::open(api, std::move(provider)));
  return std::make_unique<FabricBackend>(std::move(domain), options);
}

std::string version() {
  const auto api = Api::load();
  if (!api) return "not installed";
  return fmt::format("{}.{}", FI_MAJOR((*api)->version()), FI_MINOR((*api)->version()));
}

Result<std::vector<std::string>> list_devices() {
  KVLANE_ASSIGN(const Api* api, Api::load());
  KVLANE_ASSIGN(const auto providers, list_providers(*api, {}));
  std::vector<std::string> routes;
  for (const Provider& provider : providers) {
    if (std::ranges::count(routes, provider.route()) == 0) routes.push_back(provider.route());
  }
  return routes;
}

}  // namespace

Library library() {
  return {"libfabric",
          [](const Options& options) -> Result<std::unique_ptr<Backend>> {
            KVLANE_ASSIGN(const Api* api, Api::load());
            return start(*api, options, /*plain=*/false);
          },
          version, list_devices};
}

Library library(const Api& api) {
  return {"libfabric",
          [&api](const Options& options) { return start(api, options, /*plain=*/false); }};
}

}  // namespace kvlane::transport::fabric
