// The tests of this folder run on the stand-in driver, or with KVLANE_TEST_GPU=1 on the real
// cuda:0. The GPU check leaves out those with "StandIn" in their names, and runs those with
// "Stream" again with other numbers of hardware queues.
#pragma once

#include <cuda.h>

#include <memory>
#include <span>
#include <vector>

#include "device/after.h"
#include "device/work.h"
#include "tests/device/hold.h"
#include "tests/device/stand_in/controls.h"
#include "tests/device/stand_in/load.h"
#include "tests/support/results.h"
#include "tests/support/test_cache.h"

#define NEED_STAND_IN() \
  if (!on_stand_in()) GTEST_SKIP() << "it needs what only the stand-in driver can do"

// A function of the driver's, or a control of the stand-in's. cuda.h renames many by macro.
#define DRIVER(function) \
  reinterpret_cast<decltype(&(function))>(find_in_driver(DRIVER_SYMBOL(function)))
#define DRIVER_SYMBOL(function) #function

namespace kvlane::test {

void* find_in_driver(const char* symbol);
Gpu& gpu();

// Of one function of the stand-in's.
class CallCount {
 public:
  explicit CallCount(const char* function) : function_(function), before_(total()) {}

  [[nodiscard]] std::int64_t since() const { return total() - before_; }

 private:
  [[nodiscard]] std::int64_t total() const { return DRIVER(stand_in_calls)(function_); }

  const char* function_;
  std::int64_t before_;
};

// A copy of some bytes, which begins `shift` bytes into its allocation and ends with it.
class DeviceBytes {
 public:
  explicit DeviceBytes(std::span<const std::byte> bytes, std::size_t shift = 0,
                       MemoryKind memory = MemoryKind::device);

  [[nodiscard]] std::span<std::byte> span() const { return span_; }
  // Neither waits for any other stream.
  void write(std::span<const std::byte> bytes) const;
  [[nodiscard]] Bytes read() const;

 private:
  std::shared_ptr<std::byte> memory_;
  std::span<std::byte> span_;
};

// Memory as PyTorch's expandable segments and vLLM's sleep mode have it: addresses for so many
// granules, of which some are mapped. It is never freed.
struct Reservation {
  Reservation(std::size_t granules, std::initializer_list<int> mapped);

  std::size_t granule = 0;
  std::byte* data = nullptr;
};

// While it lives, that function of the stand-in's fails.
class Forbidden {
 public:
  explicit Forbidden(const char* function) : function_(function) {
    DRIVER(stand_in_forbid)(function_, true);
  }
  Forbidden(const Forbidden&) = delete;
  Forbidden& operator=(const Forbidden&) = delete;
  ~Forbidden() { forbid_(function_, false); }

 private:
  const char* function_;
  decltype(&stand_in_forbid) forbid_ = DRIVER(stand_in_forbid);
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

// An engine's stream, whose work waits behind a kernel that runs until it is released, or at most
// for some seconds. Allocating and freeing may wait for that kernel, so they must come before.
class HeldStream {
 public:
  HeldStream() : HeldStream({}, nullptr) {}
  // Behind the kernel is a copy of the bytes, as they are now.
  HeldStream(std::span<const std::byte> bytes, const DeviceBytes* to);
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  // If the kernel ran into its limit, something has waited for it, and the test fails. With one
  // hardware queue everything does, so then that is only reported.
  ~HeldStream();

  [[nodiscard]] After after(bool as_event);
  [[nodiscard]] bool expired() const;
  void release();
  void finish();

 private:
  std::optional<DeviceBytes> source_;
  Hold::Flags* flags_ = nullptr;
  std::unique_ptr<Stream> stream_;
  SharedEvent event_;
};

CacheShape random_shape(std::mt19937_64& random);

}  // namespace kvlane::test
