// One GPU: its memory, streams and events. Its interface keeps CUDA's headers out of the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/view.h"
#include "kernels/cuda/kernel.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;

  virtual Result<bool> done() = 0;
  virtual Result<> wait() = 0;
  [[nodiscard]] virtual void* handle() = 0;
};

using SharedEvent = std::shared_ptr<Event>;

// Its calls only queue their work, which goes on if the stream is destroyed.
class Stream {
 public:
  virtual ~Stream() = default;

  // Each side is in the GPU's memory, or pinned.
  virtual Result<> copy(std::byte* dst, const std::byte* src, std::size_t bytes) = 0;
  virtual Result<> zero(std::byte* dst, std::size_t bytes) = 0;
  virtual Result<> launch(const cuda::Kernel& kernel, std::uint32_t blocks) = 0;
  virtual Result<> wait_for(void* event) = 0;
  virtual Result<SharedEvent> record() = 0;
  virtual Result<> record(Event& event) = 0;  // One from Gpu::make_event, which it moves here.
  virtual Result<> finish() = 0;              // This one waits, for when no event can be had.
  [[nodiscard]] virtual void* handle() = 0;
};

enum class MemoryKind : std::uint8_t { device, pinned };

// As many bytes of pinned memory as of the GPU's, for one block copy or one band of weights.
struct Scratch {
  std::byte* host = nullptr;
  std::byte* device = nullptr;
  std::size_t bytes = 0;
};

// What another process needs to map some of a GPU's memory.
struct MemoryHandle {
  std::string allocation{};  // CUDA's handle of the whole allocation, all of which it exposes.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

// While it lives, its GPU is this thread's current device, and no call of the driver's on this
// thread can spoil another's graph capture. That covers libraries that call CUDA for us, as UCX
// does. Visits nest, and end on the thread and in the order in which scopes do.
class Visit {
 public:
  virtual ~Visit() = default;
};

// Safe to use from any thread, whose current device it leaves as it was. It is never destroyed.
class Gpu {
 public:
  // Null for the CPU.
  static Result<Gpu*> open(Device device);
  // Null without a GPU.
  static Result<std::unique_ptr<Visit>> visit(Gpu* gpu);
  // A line for each, or one that says why there is none.
  static std::vector<std::string> describe_all();
  // As "0000:3B:00.0". It makes no context.
  static Result<std::string> pci_address(int index);

  explicit Gpu(int index) : index_(index) {}
  virtual ~Gpu() = default;

  [[nodiscard]] Device device() const { return {DeviceKind::cuda, index_}; }

  // Freeing it waits for the whole GPU.
  virtual Result<std::shared_ptr<std::byte>> allocate(MemoryKind memory, std::size_t bytes) = 0;
  // Whether all of the extent is such memory, at the same addresses for this GPU's kernels.
  virtual Result<bool> holds(MemoryKind memory, Extent extent) = 0;
  // Whether this GPU's kernels reach all of the extent, which may be another GPU's.
  virtual Result<bool> reaches(Extent extent) = 0;
  // Lets them reach another GPU's ordinary allocations, if the hardware can.
  virtual Result<> open_peer(Gpu& other) = 0;
  // Makes host memory pinned, for as long as the result lives.
  virtual Result<std::shared_ptr<void>> pin(std::span<std::byte> bytes, bool read_only) = 0;

  // device/sharing.h is the safe way to use these two.
  virtual Result<MemoryHandle> export_memory(std::span<std::byte> bytes) = 0;
  virtual Result<std::shared_ptr<std::byte>> import_memory(const MemoryHandle& handle) = 0;

  // Whether what a network card has written is hidden from running kernels until it is flushed.
  [[nodiscard]] virtual bool needs_flush() const = 0;
  virtual Result<> flush_card_writes() = 0;  // It blocks.

  // For recording many times. A wait for it sleeps, and doesn't spin.
  virtual Result<SharedEvent> make_event() = 0;
  // It waits for no other stream, and its kernels go before theirs.
  Result<std::unique_ptr<Stream>> make_stream() { return create_stream(/*urgent=*/true); }
  // With an engine's priority, for a stream that waits long, and might hold up one of those.
  Result<std::unique_ptr<Stream>> make_ordinary_stream() { return create_stream(/*urgent=*/false); }
  // Refuses one that is being captured into a graph.
  virtual Result<std::unique_ptr<Stream>> borrow_stream(void* handle) = 0;
  // It must stay as it is while the result is in use.
  virtual SharedEvent borrow_event(void* handle) = 0;

  // A kernel that strayed would end every user of the GPU in this process.
  Result<> check_holds(const View& view);
  // Whether `holds` is true of all. Memory that several of them span is asked about once.
  Result<bool> holds_all(MemoryKind memory, std::span<const View> views);

  // Scratch is kept for reuse, because freeing would wait for the whole GPU.
  // With `may_wait`, it stops growing once much of it is held by queued work.
  Result<Scratch> take_scratch(std::size_t bytes, bool may_wait);
  void give_back(const Scratch& scratch, SharedEvent idle_after);

 private:
  virtual Result<std::unique_ptr<Visit>> begin_visit() = 0;
  virtual Result<std::unique_ptr<Stream>> create_stream(bool urgent) = 0;

  int index_;
  std::mutex mutex_;
  std::multimap<std::size_t, std::pair<Scratch, SharedEvent>> spare_;
  std::vector<std::shared_ptr<std::byte>> allocations_;
};

}  // namespace kvlane
