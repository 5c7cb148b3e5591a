// A chunk's memory, lent by a link.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace kvlane::transport {

// A chunk's header. A link carries it with the chunk, and never reads it.
using Label = std::array<std::byte, 64>;

enum class Memory : std::uint8_t {
  host,
  shared,  // Host memory that the peer or a card reads in place. With a GPU, it is pinned.
  pinned,
  device,
  peer_device,  // Another GPU's.
};

// A movable lease. A sender takes it, fills it at its leisure, and submits it or drops it. A
// receiver keeps it while it reads the chunk, and dropping it returns the credit. It belongs to its
// link's thread, and must be gone before that link is stopped.
class Slot {
 public:
  class Lender {
   public:
    virtual void take_back(std::uint32_t index) = 0;
    virtual void shrink(std::uint32_t /*index*/, std::size_t /*bytes*/) {}

   protected:
    ~Lender() = default;
  };

  Slot() = default;
  Slot(Lender& lender, std::uint32_t index, std::span<std::byte> room, Memory kind)
      : bytes(room), memory(kind), lender_(&lender), index_(index) {}
  Slot(Slot&& other) noexcept { *this = std::move(other); }
  Slot& operator=(Slot&& other) noexcept {
    std::swap(bytes, other.bytes);
    std::swap(memory, other.memory);
    std::swap(label, other.label);
    std::swap(lender_, other.lender_);
    std::swap(index_, other.index_);
    return *this;
  }
  ~Slot() {
    if (lender_ != nullptr) lender_->take_back(index_);
  }

  // To the chunk's length. Other links may then use the rest.
  void shrink(std::size_t length) {
    bytes = bytes.first(length);
    lender_->shrink(index_, length);
  }

  // For the lender: ends the lease without calling it back, and returns the index.
  std::uint32_t release() {
    lender_ = nullptr;
    return index_;
  }

  std::span<std::byte> bytes{};  // Aligned to a cache line, unless they are a library's own.
  Memory memory = Memory::host;
  Label label{};

 private:
  Lender* lender_ = nullptr;
  std::uint32_t index_ = 0;
};

}  // namespace kvlane::transport
