// Which of libfabric's providers and devices an agent uses.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "transport/fabric/api.h"
#include "transport/transport.h"

namespace kvlane::transport::fabric {

// One provider on one device.
struct Provider {
  [[nodiscard]] std::string_view name() const { return info->fabric_attr->prov_name; }
  // Without the layers above it: "verbs" for "verbs;ofi_rxm".
  [[nodiscard]] std::string_view core() const;
  // As "efa/rdmap0s6-rdm".
  [[nodiscard]] std::string route() const;
  // False for those that are known to read by CPU, or that aren't known at all.
  [[nodiscard]] bool is_hardware() const;
  [[nodiscard]] bool is_connected() const { return info->ep_attr->type == FI_EP_MSG; }
  // Its endpoints listen on TCP ports of this host.
  [[nodiscard]] bool has_ports() const;
  [[nodiscard]] bool is_on(const std::string& device) const;
  [[nodiscard]] bool needs(int mr_mode) const {
    return (info->domain_attr->mr_mode & mr_mode) != 0;
  }

  Info info;
};

// All that can do what kvlane asks, in libfabric's order.
Result<std::vector<Provider>> list_providers(const Api& api, const Options& options,
                                             bool afresh = false);
// The best that the options and libfabric's variables leave: on the options' device, or else on the
// nearest card if that provider has it. A `plain` peer knows only datagrams.
Result<Provider> choose_provider(const Api& api, const Options& options, bool plain = false);
// Whether either of those names a provider.
bool provider_is_named(const Options& options);

}  // namespace kvlane::transport::fabric
