// An open device of libfabric's, and the memory that is registered with it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <rdma/fi_domain.h>

#include "transport/backend.h"
#include "transport/fabric/provider.h"
#include "transport/fabric/verbs_cache.h"

namespace kvlane::transport::fabric {

Library library();
// On other functions than the installed library's.
Library library(const Api& api);

// How a read names the peer's memory.
struct RemoteKey {
  std::uint64_t key = 0;
  std::uint64_t origin = 0;  // The address that the provider counts from.
};

class Domain {
 public:
  static Result<std::shared_ptr<Domain>> open(const Api& api, Provider provider);

  [[nodiscard]] const Api& api() const { return api_; }
  [[nodiscard]] const Provider& provider() const { return provider_; }
  [[nodiscard]] fid_fabric* fabric() const { return fabric_.get(); }
  [[nodiscard]] fid_domain* get() const { return domain_.get(); }

  // For all that a link does with it. With FI_MR_ENDPOINT it takes the endpoint, and is only for
  // that one.
  Result<Owned<fid_mr>> register_memory(const LinkMemory& memory, fid_ep* endpoint) const;

  Result<std::string> export_key(fid_mr& region, const LinkMemory& memory) const;
  Result<RemoteKey> import_key(std::string_view bytes) const;
  void release_key(const RemoteKey& key) const;

  std::atomic<std::size_t> ports = 0;  // That are open on it. Each counts itself.

 private:
  Domain(const Api& api, Provider provider) : api_(api), provider_(std::move(provider)) {}

  const Api& api_;
  Provider provider_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  VerbsCache verbs_cache_;
};

// With FI_MR_ENDPOINT, or with tcp, it has no region, and each endpoint
// registers the memory for itself.
struct Registered final : Registration {
  Owned<fid_mr> region;
};

}  // namespace kvlane::transport::fabric
