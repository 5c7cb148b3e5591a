#include "transport/fabric/domain.h"

#include <algorithm>
#include <mutex>

#include <rdma/fi_endpoint.h>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "transport/wire.h"

namespace kvlane::transport::fabric {
namespace {

constexpr std::size_t kMaxRawKeyBytes = 128;

}  // namespace

Result<std::shared_ptr<Domain>> Domain::open(const Api& api, Provider provider) {
  std::shared_ptr<Domain> self(new Domain(api, std::move(provider)));
  fi_info& info = *self->provider_.info;
  const std::string what = "can't open " + self->provider_.route();
  KVLANE_TRY(api.check(
      open_into(self->fabric_, [&](auto to) { return api.fabric(info.fabric_attr, to, nullptr); }),
      what));
  static std::mutex one_at_a_time;  // For VerbsCache.
  std::unique_lock lock(one_at_a_time, std::defer_lock);
  if (self->provider_.name() == "verbs" && self->provider_.is_connected()) lock.lock();
  KVLANE_TRY(
      api.check(open_into(self->domain_,
                          [&](auto to) { return fi_domain(self->fabric(), &info, to, nullptr); }),
                what));
  if (lock) self->verbs_cache_ = VerbsCache(api, *self->domain_);
  return self;
}

Result<Owned<fid_mr>> Domain::register_memory(const LinkMemory& memory, fid_ep* endpoint) const {
  // Only a cache's key is ever given to a peer.
  if (memory.is_cache() && !verbs_cache_.grants_exactly()) {
    return fail(ErrorKind::unsupported,
                "this build of libfabric would let a peer write the cache through {}; setting "
                "FI_MR_CACHE_MAX_COUNT=0 prevents that",
                provider_.route());
  }
  const iovec bytes{memory.bytes().data(), memory.bytes().size()};
  fi_mr_attr attributes{};
  attributes.mr_iov = &bytes;
  attributes.iov_count = 1;
  attributes.access = FI_SEND | (memory.writable() ? FI_RECV | FI_READ : 0);
  // On a connection chunks are sent, so even a key that is guessed opens no staging.
  if (memory.is_cache() || !provider_.is_connected()) attributes.access |= FI_REMOTE_READ;
  if (memory.device().kind == DeviceKind::cuda) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = memory.device().index;
  }
  Owned<fid_mr> region;
  const auto open = [&](auto to) { return fi_mr_regattr(get(), &attributes, 0, to); };
  int code = -FI_ENOKEY;
  // Where the key is ours to choose it is random, since tcp serves whoever knows it.
  for (int tries = 0; tries < 64 && code == -FI_ENOKEY; ++tries) {
    const std::size_t key_bytes =
        std::clamp<std::size_t>(provider_.info->domain_attr->mr_key_size, 1, 8);
    attributes.requested_key = secure_random() >> (65 - 8 * key_bytes);
    code = verbs_cache_.pass_by([&] { return open_into(region, open); });
  }
  const bool binds = provider_.needs(FI_MR_ENDPOINT);
  if (code == 0 && binds) code = fi_mr_bind(region.get(), &endpoint->fid, 0);
  if (code == 0 && binds) code = fi_mr_enable(region.get());
  if (code == 0) return region;
  const std::string what = fmt::format("can't register {} with {}",
                                       format_bytes(std::ssize(memory.bytes())), provider_.route());
  return cannot_register(memory, api_.check(code, what).error());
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
