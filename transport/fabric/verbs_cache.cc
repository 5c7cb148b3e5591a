#include "transport/fabric/verbs_cache.h"

#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>
#include <utility>

namespace kvlane::transport::fabric {
namespace {

// The start of the program or library that has that address. Null for the heap.
void* image_of(const void* address) {
  Dl_info found{};
  return dladdr(address, &found) == 0 ? nullptr : found.dli_fbase;
}

// In every release from 1.17 to 2.6, the handle begins one allocation that also holds the cache.
// The cache begins with the only pointer back to the handle, and the monitors of host and CUDA
// memory are among its next three words. A monitor is a static object of the provider's library.
// It keeps a list of caches, whose newest entry points back to it from further on in that cache.
// Whatever differs from all this is left alone.
std::vector<void**> find_monitors(const Api& api, fid_domain& domain) {
  // A hook gives out a domain of its own.
  if (api.version() > FI_VERSION(2, 6) || std::getenv("FI_HOOK") != nullptr) return {};
  const std::span words(reinterpret_cast<void**>(&domain),
                        malloc_usable_size(&domain) / sizeof(void*));
  const auto cache = std::ranges::find(words, &domain);
  if (std::ranges::count(words, &domain) != 1 || words.end() - cache < 4) return {};
  const std::span candidates(cache + 1, 3);
  const std::span rest(cache + 4, words.end());
  const void* library = image_of(domain.fid.ops);
  std::vector<void**> monitors;
  for (void*& word : candidates) {
    if (library != nullptr && image_of(word) == library && std::ranges::count(rest, word) != 0)
      monitors.push_back(&word);
  }
  return monitors;
}

}  // namespace

VerbsCache::VerbsCache(const Api& api, fid_domain& domain)
    : monitors_(find_monitors(api, domain)), grants_exactly_(try_rights(domain)) {}

int VerbsCache::pass_by(const std::function<int()>& registers) const {
  std::vector<void*> hidden(monitors_.size());
  const auto exchange = [&] {
    for (std::size_t i = 0; i < hidden.size(); ++i) std::swap(*monitors_[i], hidden[i]);
  };
  exchange();
  const int code = registers();
  exchange();
  return code;
}

// The kernel gives nobody the right to write a constant. With paging on demand it doesn't look, but
// the cache then gives itself away by answering twice with the same key.
bool VerbsCache::try_rights(fid_domain& domain) const {
  static constexpr char kConstant = 1;
  std::array<Owned<fid_mr>, 2> regions;
  for (Owned<fid_mr>& region : regions) {
    const auto open = [&](auto to) {
      return fi_mr_reg(&domain, &kConstant, 1, FI_REMOTE_READ, 0, 0, 0, to, nullptr);
    };
    if (pass_by([&] { return open_into(region, open); }) != 0) return false;
  }
  return fi_mr_key(regions[0].get()) != fi_mr_key(regions[1].get());
}

}  // namespace kvlane::transport::fabric
