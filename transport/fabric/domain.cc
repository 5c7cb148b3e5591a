#include "transport/fabric/domain.h"

#include <algorithm>

#include <rdma/fi_endpoint.h>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "transport/fabric/fabric_endpoint.h"
#include "transport/wire.h"

namespace kvlane::transport::fabric {
namespace {

constexpr std::size_t kMaxRawKeyBytes = 128;

class FabricBackend final : public Backend {
 public:
  FabricBackend(std::shared_ptr<Domain> domain, const Options& options)
      : domain_(std::move(domain)), ports_(options.ports), named_(provider_is_named(options)) {}

  // Whoever names tcp or shm wants to see it carry the bytes.
  [[nodiscard]] bool allows_shared_memory() const override {
    return !named_ || provider().is_hardware();
  }

  [[nodiscard]] bool uses(const std::string& card) const override { return provider().is_on(card); }

  // The providers themselves try dma-buf, in the versions that have it.
  Result<std::unique_ptr<Registration>> register_memory(const LinkMemory& memory) override {
    const bool on_gpu = memory.device().kind != DeviceKind::cpu;
    if (on_gpu && ((provider().info->caps & FI_HMEM) == 0 || !provider().is_hardware())) {
      return fail(ErrorKind::unsupported, "libfabric: {} can't reach a GPU's memory",
                  provider().route());
    }
    auto registered = std::make_unique<Registered>();
    if (provider().needs(FI_MR_ENDPOINT) || has_own_domains()) return registered;
    KVLANE_ASSIGN(registered->region, domain_->register_memory(memory, nullptr));
    return registered;
  }

  Result<std::unique_ptr<Endpoint>> open_endpoint(const EndpointSetting& setting) override {
    std::shared_ptr<Domain> domain = domain_;
    if (has_own_domains()) {
      const Api& api = domain->api();
      Info info(api.dupinfo(provider().info.get()), api.freeinfo);
      KVLANE_ASSIGN(domain, Domain::open(api, {std::move(info)}));
    }
    return fabric::open_endpoint(*this, std::move(domain), ports_, setting);
  }

 private:
  [[nodiscard]] const Provider& provider() const { return domain_->provider(); }
  // A tcp domain goes on using an endpoint that was closed while a peer was connecting to it.
  [[nodiscard]] bool has_own_domains() const { return provider().core() == "tcp"; }

  std::shared_ptr<Domain> domain_;
  PortRange ports_;
  bool named_;
};

Result<std::unique_ptr<Backend>> start(const Api& api, const Options& options) {
  KVLANE_ASSIGN(Provider provider, choose_provider(api, options));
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
            return start(*api, options);
          },
          version, list_devices};
}

Library library(const Api& api) {
  return {"libfabric", [&api](const Options& options) { return start(api, options); }};
}

Result<std::shared_ptr<Domain>> Domain::open(const Api& api, Provider provider) {
  std::shared_ptr<Domain> self(new Domain(api, std::move(provider)));
  fi_info& info = *self->provider_.info;
  const std::string what = "can't open " + self->provider_.route();
  KVLANE_TRY(api.check(
      open_into(self->fabric_, [&](auto to) { return api.fabric(info.fabric_attr, to, nullptr); }),
      what));
  KVLANE_TRY(
      api.check(open_into(self->domain_,
                          [&](auto to) { return fi_domain(self->fabric(), &info, to, nullptr); }),
                what));
  return self;
}

Result<Owned<fid_mr>> Domain::register_memory(const LinkMemory& memory, fid_ep* endpoint) const {
  const iovec bytes{memory.bytes().data(), memory.bytes().size()};
  fi_mr_attr attributes{};
  attributes.mr_iov = &bytes;
  attributes.iov_count = 1;
  attributes.access = FI_SEND | FI_REMOTE_READ | (memory.writable() ? FI_RECV | FI_READ : 0);
  if (memory.device().kind == DeviceKind::cuda) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = memory.device().index;
  }
  Owned<fid_mr> region;
  int code = -FI_ENOKEY;
  // Where the key is ours to choose it is random, since tcp serves whoever knows it.
  for (int tries = 0; tries < 64 && code == -FI_ENOKEY; ++tries) {
    const std::size_t key_bytes =
        std::clamp<std::size_t>(provider_.info->domain_attr->mr_key_size, 1, 8);
    attributes.requested_key = secure_random() >> (65 - 8 * key_bytes);
    code = open_into(region, [&](auto to) { return fi_mr_regattr(get(), &attributes, 0, to); });
  }
  const bool binds = provider_.needs(FI_MR_ENDPOINT);
  if (code == 0 && binds) code = fi_mr_bind(region.get(), &endpoint->fid, 0);
  if (code == 0 && binds) code = fi_mr_enable(region.get());
  KVLANE_TRY(api_.check(code, fmt::format("can't register {}; check `ulimit -l`",
                                          format_bytes(std::ssize(memory.bytes())))));
  return region;
}

Result<std::string> Domain::export_key(fid_mr& region, const LinkMemory& memory) const {
  std::uint64_t key = 0;
  std::string raw;
  if (provider_.needs(FI_MR_RAW)) {
    raw.resize(kMaxRawKeyBytes);
    std::size_t bytes = raw.size();
    KVLANE_TRY(api_.check(
        fi_mr_raw_attr(&region, &key, reinterpret_cast<std::uint8_t*>(raw.data()), &bytes, 0),
        "can't make a key"));
    raw.resize(bytes);
  } else {
    key = fi_mr_key(&region);
  }
  const auto start = reinterpret_cast<std::uintptr_t>(memory.bytes().data());
  return FieldWriter()(provider_.needs(FI_MR_VIRT_ADDR) ? 0 : start)(key)(raw).bytes();
}

Result<RemoteKey> Domain::import_key(std::string_view bytes) const {
  RemoteKey key;
  std::string raw;
  if (!FieldReader(bytes)(key.origin)(key.key)(raw).intact())
    return fail(ErrorKind::corrupt, "the peer's libfabric key is malformed");
  if (!provider_.needs(FI_MR_RAW)) return key;
  KVLANE_TRY(api_.check(fi_mr_map_raw(get(), key.key, reinterpret_cast<std::uint8_t*>(raw.data()),
                                      raw.size(), &key.key, 0),
                        "can't use the peer's key"));
  return key;
}

void Domain::release_key(const RemoteKey& key) const {
  if (provider_.needs(FI_MR_RAW)) fi_mr_unmap_key(get(), key.key);
}

}  // namespace kvlane::transport::fabric
