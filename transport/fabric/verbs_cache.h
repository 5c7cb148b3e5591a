// verbs registers memory through a cache that gives every key all rights, whichever were asked for.
// So a peer could write what it is only to read, and read-only memory is refused.
//
// No public interface turns that off for one domain. The variables, and a monitor that is imported
// with fi_import, hold for the whole process and would reach NCCL; FI_MR_DMABUF takes no ordinary
// memory. But verbs passes the cache by for memory that a domain has no monitor for. So kvlane
// hides the monitors of its own domain while it registers, if it recognizes them beyond doubt.
#pragma once

#include <functional>
#include <vector>

#include <rdma/fi_domain.h>

#include "transport/fabric/provider.h"

namespace kvlane::transport::fabric {

class VerbsCache {
 public:
  // One that changes nothing, for other providers.
  VerbsCache() = default;
  // Of a domain that has just been opened. No other may have been opened since.
  VerbsCache(const Api& api, fid_domain& domain);

  // Calls `registers`, and returns its code. Nothing else may register with the domain meanwhile.
  int pass_by(const std::function<int()>& registers) const;
  // Whether a key gets only the rights that are asked for. A trial has shown that, and no guess.
  [[nodiscard]] bool grants_exactly() const { return grants_exactly_; }

 private:
  [[nodiscard]] bool try_rights(fid_domain& domain) const;

  std::vector<void**> monitors_;
  bool grants_exactly_ = true;
};

}  // namespace kvlane::transport::fabric
