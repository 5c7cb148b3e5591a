// A GPU for tests. It runs the kernels' own bodies over their whole grids, on the CPU.
//
// The host faults on its memory. And a stream's work runs only when an event behind it is waited
// for, or has been asked about a few times, so whatever lacks a wait sees stale bytes.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "device/gpu.h"

namespace kvlane::test {

class LateGpu final : public Gpu {
 public:
  explicit LateGpu(int index);

  Result<std::shared_ptr<std::byte>> allocate(Memory memory, std::size_t bytes) override;
  Result<bool> holds(Memory memory, Extent extent) override;
  Result<std::unique_ptr<Stream>> make_stream() override;
  Result<std::unique_ptr<Stream>> borrow_stream(void* handle) override;

  // The stream gets no further until `released` is set.
  void hold(Stream& stream, std::shared_ptr<std::atomic<bool>> released);
  // Runs all that was queued and never waited for.
  void finish_all();
  // That many more copies, launches and events succeed, and then one fails.
  void fail_after(std::int64_t calls);
  // While it is set, no event is done.
  void freeze(bool frozen);
  [[nodiscard]] std::int64_t launches() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace kvlane::test
