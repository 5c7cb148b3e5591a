// Operations in one stream, with the scratch that they need until they have run.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "core/numbers.h"
#include "device/gpu.h"
#include "kernels/cuda/moves.h"

namespace kvlane {

class Work {
 public:
  // The stream must outlive it.
  Work(Gpu& gpu, Stream& stream) : gpu_(gpu), stream_(stream) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  // Once it is sealed, this doesn't wait. Otherwise something has failed, and it does.
  ~Work();

  // For work that will be left in a caller's stream, which may be far behind.
  void throttle() { throttled_ = true; }
  Result<Scratch> scratch(std::size_t bytes);
  Result<> copy(std::byte* dst, const std::byte* src, std::size_t bytes) {
    return stream_.copy(dst, src, bytes);
  }
  Result<> zero(std::byte* dst, std::size_t bytes) { return stream_.zero(dst, bytes); }
  // One launch. Moves that cross PCIe would only idle on more of the GPU than they are given.
  Result<> run(const cuda::Moves& moves, bool crosses_pcie = false);
  template <class Kernel>
  Result<> launch(const Kernel& kernel) {
    const auto blocks = static_cast<std::uint32_t>(divide_up(kernel.threads(), cuda::kThreads));
    return blocks == 0 ? Result<>() : stream_.launch(kernel, blocks);
  }

  // After the last operation.
  Result<> seal();
  // Sealed or not.
  Result<> wait();

 private:
  Gpu& gpu_;
  Stream& stream_;
  std::vector<Scratch> taken_;
  SharedEvent sealed_;
  bool idle_ = false;
  bool throttled_ = false;
};

// Takes `steps` steps, with one under way in each of `streams`, which may repeat. `begin` queues a
// step's work, and returns what the CPU does once that has run. Steps finish in order, and none
// does after a failure. Either way, no work is left behind.
using FinishStep = std::function<Result<>()>;
using BeginStep = std::function<Result<FinishStep>(Work&, std::int64_t step)>;
Result<> overlap(Gpu& gpu, std::span<Stream* const> streams, std::int64_t steps,
                 const BeginStep& begin);

// Gathers walks in the GPU's memory into walks in any host memory, or scatters them back, and
// returns when that is done. The CPU works on one piece while the GPU works on another.
Result<> copy_through_scratch(Gpu& gpu, Stream& stream, Direction direction,
                              std::span<const Walk> on_gpu, std::span<const Walk> on_host,
                              std::int64_t bytes, int threads);

// The same for contiguous bytes, on a stream of their own.
Result<> upload(Gpu& gpu, std::span<const std::byte> from, std::byte* to);
Result<> download(Gpu& gpu, const std::byte* from, std::span<std::byte> to);

}  // namespace kvlane
