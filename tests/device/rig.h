// The tests of this folder run on a LateGpu, or with KVLANE_TEST_GPU=1 on the real cuda:0.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "device/work.h"
#include "tests/device/late_gpu.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

#define NEED_LATE_GPU() \
  if (late_gpu() == nullptr) GTEST_SKIP() << "it needs what only the tests' own device can do"

namespace kvlane::test {

Gpu& gpu();
LateGpu* late_gpu();  // Null on a real one.

using Bytes = std::vector<std::byte>;

// A copy of some bytes, which begins `shift` bytes into its allocation and ends with it.
class DeviceBytes {
 public:
  explicit DeviceBytes(std::span<const std::byte> bytes, std::size_t shift = 0,
                       Memory memory = Memory::device);

  [[nodiscard]] std::span<std::byte> span() const { return span_; }
  // Neither waits for any other stream.
  void write(std::span<const std::byte> bytes) const;
  [[nodiscard]] Bytes read() const;

 private:
  std::shared_ptr<std::byte> memory_;
  std::span<std::byte> span_;
};

enum class Place : std::uint8_t { device, pinned, pageable };

// A TestCache at any place. Tests work on `host`, which upload and download keep in step.
class PlacedCache {
 public:
  // With `aligned`, its first element begins a Vector.
  explicit PlacedCache(const CacheShape& shape, Place place = Place::device, bool aligned = true);

  [[nodiscard]] std::vector<Layer> layers();
  [[nodiscard]] Cache cache() { return must(Cache::create(layers(), host.options())); }
  [[nodiscard]] const DeviceBytes& placed() const { return *placed_; }
  void upload();
  TestCache& download();

  TestCache host;

 private:
  Place place_;
  std::optional<DeviceBytes> placed_;
};

// An engine's stream, whose work waits until it is released.
class HeldStream {
 public:
  HeldStream();
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream();

  // Queues a copy of the bytes, as they are now.
  void write(std::span<const std::byte> bytes, const DeviceBytes& to);
  [[nodiscard]] After after(bool as_event);
  void release() { *released_ = true; }
  void finish();

 private:
  std::vector<DeviceBytes> sources_;
  std::unique_ptr<Stream> stream_;
  SharedEvent event_;
  std::shared_ptr<std::atomic<bool>> released_ = std::make_shared<std::atomic<bool>>();
};

CacheShape random_shape(std::mt19937_64& random);

}  // namespace kvlane::test
