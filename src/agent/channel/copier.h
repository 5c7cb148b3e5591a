// What touches a cache's bytes: the CPU, or the cache's GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "cache/local_cache.h"
#include "kernels/checksum.h"
#include "protocol/actions.h"
#include "transport/loop.h"
#include "transport/slot.h"

namespace kvlane {

// What a permit allows. All that it points to must last until it is done.
struct Copy {
  const protocol::Permit* permit = nullptr;
  std::span<std::byte> chunk{};                        // Of a gather or an insert.
  transport::Memory memory = transport::Memory::host;  // Of the chunk, or of the source.
  std::uint64_t seed = 0;                              // Of the chunk's checksum.
  // Of a read: prefill's cache, if it is mapped. Otherwise a card has written the range already,
  // and it only has to be made visible.
  const LocalCache* source = nullptr;
};

// It belongs to one lane, and never makes that wait.
class Copier {
 public:
  // On the lane, perhaps within the call, once nothing touches the cache or the chunk any more. It
  // gets the checksum of the chunk, if there is one.
  using Done = std::function<void(const Result<Checksum>&)>;

  virtual ~Copier() = default;
  virtual void start(const Copy& copy, Done done) = 0;
};

// It does each copy at once, and learns what suits its link.
std::shared_ptr<Copier> make_host_copier(const LocalCache& cache);
// It takes all of its memory, streams and events now. It must be idle when it is destroyed.
Result<std::shared_ptr<Copier>> make_gpu_copier(const LocalCache& cache, transport::Loop& lane);

}  // namespace kvlane
