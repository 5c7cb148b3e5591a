// Libfabric providers within the test's process, which stand in for RDMA cards. They ask all
// that the manual pages let a provider ask, and fail the test if they don't get it. Their queues
// are short, they often answer -FI_EAGAIN, and they keep no order.
//
//   "verbs"  FI_CONTEXT2; FI_MR_LOCAL, VIRT_ADDR, ALLOCATED, PROV_KEY and HMEM; two runs a read
//   "cxi"    FI_CONTEXT; FI_MR_LOCAL, ENDPOINT, RAW and HMEM; offsets for addresses
//   "efa"    As "verbs", with kEfaQueuePairs on each device
#pragma once

#include <atomic>
#include <cstring>
#include <memory>

#include "transport/transport.h"

namespace kvlane::test {

inline constexpr std::size_t kEfaQueuePairs = 9;

// `options.provider` names one of them. Each has the devices "strict" and "second".
Result<std::unique_ptr<transport::Transport>> make_strict_transport(transport::Options options);

struct StrictProvider {
  static inline std::atomic<int> reads_to_fail = 0;  // With an error completion.
  static inline std::atomic<int> regions = 0;        // Ever registered.
  static inline std::atomic<int> gpu_regions = 0;    // Those of them that were FI_HMEM_CUDA.
  static inline std::atomic<bool> reaches_gpus = true;
  // What carries out a read.
  static inline void (*copy)(void* dst, const void* src, std::size_t bytes) =
      [](void* dst, const void* src, std::size_t bytes) { std::memcpy(dst, src, bytes); };
  static inline std::atomic<int> open_objects = 0;  // Mapped keys count too.
};

}  // namespace kvlane::test
