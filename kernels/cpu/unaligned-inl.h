// Loads and stores at any address. Highway includes this once for each instruction set.
#if defined(KVLANE_UNALIGNED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVLANE_UNALIGNED_INL_H
#undef KVLANE_UNALIGNED_INL_H
#else
#define KVLANE_UNALIGNED_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvlane::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Tag>
HWY_INLINE hn::Vec<Tag> load(Tag tag, const std::byte* from) {
#if HWY_TARGET == HWY_SCALAR
  hn::TFromD<Tag> lane{};
  std::memcpy(&lane, from, sizeof lane);
  return hn::Set(tag, lane);
#else
  const hn::Repartition<std::uint8_t, Tag> bytes;
  return hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
#endif
}

template <class Tag>
HWY_INLINE void store(hn::Vec<Tag> lanes, Tag /*tag*/, std::byte* to) {
#if HWY_TARGET == HWY_SCALAR
  const hn::TFromD<Tag> lane = hn::GetLane(lanes);
  std::memcpy(to, &lane, sizeof lane);
#else
  const hn::Repartition<std::uint8_t, Tag> bytes;
  hn::StoreU(hn::BitCast(bytes, lanes), bytes, reinterpret_cast<std::uint8_t*>(to));
#endif
}

}  // namespace kvlane::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
