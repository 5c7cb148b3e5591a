// A libcuda for tests, with two devices. It is no GPU: it runs the kernels' own bodies over their
// whole grids, on the CPU, and is as strict as cuda.h allows.
//
// - A call needs a current context, and handles of that context.
// - The host faults on device memory, and work aborts on memory that isn't mapped for its device.
// - A stream's work runs only when something behind it is waited for, or has been asked about a few
//   times. So whatever lacks a wait sees stale bytes.
// - An unsafe call spoils a capture, unless its thread's capture mode allows the call.
// - Allocating and freeing wait while a hold runs, since they may wait for the whole GPU.
// - Processes share memory by handles. None can open its own, memory that is mapped piece by piece
//   has none, and freeing what another process has open aborts.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <cuda.h>

namespace kvlane::test::stand_in {

inline constexpr int kDevices = 2;
inline constexpr std::size_t kDeviceBytes = std::size_t{8} << 30;  // No allocation is longer.

// An operation returns false while it can't end.
struct Queue {
  bool run_to(std::uint64_t position);
  [[nodiscard]] std::uint64_t end() const { return ran + operations.size(); }

  std::deque<std::function<bool()>> operations;
  std::uint64_t ran = 0;
};

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool spoiled = false;
};

struct Stream {
  int device = 0;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::shared_ptr<Capture> capture{};
};

struct Event {
  int device = 0;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::uint64_t position = 0;
  std::int64_t asked = 0;
  std::shared_ptr<Capture> capture{};  // In which it was last recorded.
};

struct Range {
  CUdeviceptr begin = 0;
  CUdeviceptr end = 0;
};

// Memory that is there: an allocation, or what was mapped into a reservation.
struct Mapping {
  Range mapped;
  Range reserved;
  std::optional<int> device;  // Unset: it is pinned.
  bool accessible = true;
  bool piecewise = false;  // From cuMemMap, and so out of the reach of peers and of handles.
  bool borrowed = false;   // Registered or imported, and so not for freeing.
  int file = -1;           // That holds it, once it has been exported or imported.
  int opens = 0;           // Of an import.
};

// The contexts that this thread has pushed, by device, and its capture mode.
struct Caller {
  static Caller& get();

  std::vector<int> contexts;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

// All but `get` and `mutex` need the mutex.
struct Machine {
  static Machine& get();

  // Spoils the captures that forbid this thread a potentially unsafe call, and then fails.
  CUresult allow_unsafe_call();
  // Lets other threads call meanwhile.
  void wait_until(const std::function<bool()>& done);
  void wait_for_holds();
  // The only time at which device memory can be touched.
  bool run_to(Queue& queue, std::uint64_t position);
  void open_memory(bool open) const;
  // For a range that has just been mapped without any access.
  void guard(Range range) const;
  // Null for a handle that isn't one. The special ones all name the current legacy stream.
  Stream* find(CUstream handle);
  // Queues an operation, unless the stream is being captured.
  CUresult submit(CUstream handle, std::function<bool()> operation);
  CUresult plant_fault();
  // With a gap behind them. Unset if there is no room.
  std::optional<Range> take_addresses(std::size_t bytes, std::int64_t alignment);
  // Of a device's memory.
  void discard(std::map<CUdeviceptr, Mapping>::iterator mapping);
  [[nodiscard]] const Mapping* find(CUdeviceptr address) const;
  [[nodiscard]] bool reaches(int device, CUdeviceptr address, std::size_t bytes) const;

  std::mutex mutex;
  std::atomic<pid_t> started_in = 0;
  std::map<std::string, std::int64_t, std::less<>> calls;
  std::set<std::string, std::less<>> forbidden;
  std::atomic<std::int64_t> cpu_ns = 0;
  std::int64_t calls_to_fault = -1;
  bool frozen = false;

  std::array<Stream, kDevices> legacy_streams{Stream{0}, Stream{1}};
  std::map<CUstream, std::unique_ptr<Stream>> streams;
  std::map<CUevent, std::unique_ptr<Event>> events;
  std::set<std::shared_ptr<Queue>> used_queues;
  std::set<std::shared_ptr<Capture>> captures;
  std::vector<std::function<bool()>> holds;  // Each says whether it has ended.

  // Where the processor has such keys, a thread opens the memory for itself, and at no cost.
  int protection_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  Range arena;  // What has been handed out of it. No address is used twice.
  std::map<CUdeviceptr, Mapping> mappings;
  std::set<std::pair<int, int>> peers;  // The first device reaches the second.
};

enum class Needs : std::uint8_t { nothing, init, context, safety };

// Every function of the driver's is one of these. Each need includes those before it.
CUresult call(std::string_view function, Needs needs,
              const std::function<CUresult(Machine&, int device)>& body);

}  // namespace kvlane::test::stand_in
