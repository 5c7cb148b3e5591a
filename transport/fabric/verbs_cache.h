// verbs registers memory through a cache that gives every key all rights, whichever were asked for.
// So a peer could write what it is only to read, and read-only memory is refused.
//
// libfabric's only switch is a variable of the whole process, which would also reach NCCL; its flag
// OFI_MR_NOCACHE still adds the rights. But verbs passes the cache by for memory that a domain has
// no monitor for. So kvlane hides the monitor of its own domain while it registers.
#pragma once

#include <rdma/fi_domain.h>

#include "transport/fabric/provider.h"

namespace kvlane::transport::fabric {

// It does nothing on another provider, or on a version whose private layout isn't known. Nothing
// else may register with the domain meanwhile.
class WithoutVerbsCache {
 public:
  WithoutVerbsCache(const Api& api, const Provider& provider, fid_domain& domain,
                    fi_hmem_iface memory);
  WithoutVerbsCache(const WithoutVerbsCache&) = delete;
  WithoutVerbsCache& operator=(const WithoutVerbsCache&) = delete;
  ~WithoutVerbsCache();

 private:
  void** place_ = nullptr;
  void* monitor_ = nullptr;
};

}  // namespace kvlane::transport::fabric
