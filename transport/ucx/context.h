// The UCX context, and the staging memory that is registered with it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <ucp/api/ucp.h>

#include "kvlane/result.h"
#include "memory/host_buffer.h"
#include "transport/slot_pool.h"
#include "transport/transport.h"
#include "transport/ucx/settings.h"

namespace kvlane::transport::ucx {

Result<> check(ucs_status_t status, std::string_view what, ErrorKind kind = ErrorKind::io);

// UCX aborts if it runs out of descriptors at some points of setting up.
Result<> check_spare_descriptors();

// The words of each line that `print` writes. UCX 1.13 tells what it chose in no other way.
std::vector<std::vector<std::string>> printed_words(const std::function<void(FILE*)>& print);

struct Unmap {
  ucp_context_h context;
  void operator()(ucp_mem_h memory) const { ucp_mem_unmap(context, memory); }
};
using Registration = std::unique_ptr<ucp_mem, Unmap>;

// Slots for the chunks that UCX itself moves.
struct Staging {
  HostBuffer memory;
  Registration registration;
  SlotPool slots;
};

enum class Direction : std::uint8_t { send, receive };

// Of the staging budget, a quarter is for sending, a quarter for receiving and half for rings.
// Each is allocated when it is first needed.
class Context {
 public:
  static Result<std::unique_ptr<Context>> create(const Options& options);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] ucp_context_h get() const { return context_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  // As "tcp/lo" or "rc_mlx5/mlx5_0:1".
  [[nodiscard]] std::vector<std::string> devices() const;

  // UCX knows CUDA, and the kernel lets RDMA cards reach a GPU's memory.
  [[nodiscard]] bool has_gpu_direct() const;

  Result<Staging*> staging(Direction direction);
  // Outside the budget.
  Result<Staging> allocate(std::size_t bytes);

  [[nodiscard]] bool reserve_ring(std::size_t bytes);
  void release_ring(std::size_t bytes) { ring_bytes_ -= bytes; }
  [[nodiscard]] std::size_t allocated_bytes() const { return pool_bytes_ + ring_bytes_; }

 private:
  Context(ucp_context_h context, const Settings& settings, std::size_t budget_bytes)
      : context_(context), settings_(settings), budget_bytes_(budget_bytes) {}

  ucp_context_h context_;
  Settings settings_;
  std::size_t budget_bytes_;
  std::optional<Staging> send_;
  std::optional<Staging> receive_;
  std::atomic<std::size_t> pool_bytes_ = 0;
  std::atomic<std::size_t> ring_bytes_ = 0;
};

}  // namespace kvlane::transport::ucx
