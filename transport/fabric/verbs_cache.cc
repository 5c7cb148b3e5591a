#include "transport/fabric/verbs_cache.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

namespace kvlane::transport::fabric {
namespace {

// In every release from 1.17 to 2.6, the handle begins one allocation that also holds the cache.
// The cache begins with the only pointer back to the handle. From 1.20 on the provider follows,
// which the domain has named before, and then comes a monitor for each kind of memory.
void** find_monitor(fid_domain& domain, fi_hmem_iface memory) {
  const std::span words(reinterpret_cast<void**>(&domain),
                        malloc_usable_size(&domain) / sizeof(void*));
  if (std::ranges::count(words, &domain) != 1) return nullptr;
  const auto cache = std::ranges::find(words, &domain);
  if (words.end() - cache <= 2 + memory) return nullptr;
  const bool names_provider =
      cache[1] != nullptr && std::find(words.begin(), cache, cache[1]) != cache;
  return &cache[(names_provider ? 2 : 1) + memory];
}

}  // namespace

WithoutVerbsCache::WithoutVerbsCache(const Api& api, const Provider& provider, fid_domain& domain,
                                     fi_hmem_iface memory) {
  // A layer or a hook above verbs gives out a domain of its own.
  if (provider.name() != "verbs" || !provider.is_connected() || std::getenv("FI_HOOK") != nullptr ||
      api.version() > FI_VERSION(2, 6))
    return;
  place_ = find_monitor(domain, memory);
  if (place_ != nullptr) monitor_ = std::exchange(*place_, nullptr);
}

WithoutVerbsCache::~WithoutVerbsCache() {
  if (place_ != nullptr) *place_ = monitor_;
}

}  // namespace kvlane::transport::fabric
