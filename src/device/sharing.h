// A GPU's memory that agents on this host map, be they in this process or in another.
//
// CUDA forbids freeing such memory while another process has it open, and doesn't tell who has. So
// whoever maps it also attaches a page of shared memory, the roll. The kernel counts those who
// have attached it, and strikes off a process that dies.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/gpu.h"
#include "memory/shared_buffer.h"

namespace kvlane {

// Bytes, and what keeps them alive. That is null for a caller's own memory.
struct OwnedBytes {
  std::span<std::byte> bytes{};
  std::shared_ptr<const void> owner{};
};

class Export {
 public:
  struct Address {
    SharedBuffer::Address roll{};
    std::vector<MemoryHandle> pieces{};
  };

  static Result<std::unique_ptr<Export>> create(Gpu& gpu, std::vector<OwnedBytes> pieces);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  // Waits for all imports to be closed, until some seconds after `withdraw`. If one stays open, it
  // warns, and the pieces' owners are kept for good.
  ~Export();

  // Refuses new imports.
  void withdraw();

  [[nodiscard]] const Address& address() const { return address_; }

 private:
  friend class Import;

  Export(Gpu& gpu, std::vector<OwnedBytes> pieces, SharedBuffer roll)
      : gpu_(gpu), pieces_(std::move(pieces)), roll_(std::move(roll)) {}

  Gpu& gpu_;
  std::vector<OwnedBytes> pieces_;
  SharedBuffer roll_;
  Address address_;
  std::chrono::steady_clock::time_point deadline_;
};

// No kernel may use it any more when it is destroyed.
class Import {
 public:
  // For the kernels of `gpu`, which need not be the exporter's.
  static Result<std::unique_ptr<Import>> open(Gpu& gpu, const Export::Address& address);

  [[nodiscard]] const std::vector<OwnedBytes>& pieces() const { return pieces_; }
  [[nodiscard]] bool is_on_another_gpu() const { return on_another_gpu_; }

 private:
  explicit Import(SharedBuffer roll) : roll_(std::move(roll)) {}

  SharedBuffer roll_;  // It outlives the pieces.
  std::vector<OwnedBytes> pieces_;
  bool on_another_gpu_ = false;
};

}  // namespace kvlane
