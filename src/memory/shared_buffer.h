// Memory that one process writes and others on its host read: a System V segment, which containers
// share along with their IPC namespace. It has no name, and goes when its last user does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kvlane/result.h"

namespace kvlane {

class SharedBuffer {
 public:
  // Ids are reused, and in another container name other memory. So a segment ends with a token.
  struct Address {
    std::uint64_t segment = 0;
    std::uint64_t token = 0;  // 0: there is no segment.
  };

  // Of this IPC namespace.
  struct Limits {
    std::size_t segments = 0;  // kernel.shmmni
    std::size_t used_segments = 0;
    std::size_t pages = 0;  // kernel.shmall
    std::size_t used_pages = 0;
    std::size_t segment_bytes = 0;  // kernel.shmmax
  };

  static Limits limits();
  // Zeroed. The user's and the group's processes may read it.
  static Result<SharedBuffer> allocate(std::size_t bytes);
  // For reading only.
  static Result<SharedBuffer> map(const Address& address, std::size_t bytes);

  // Takes all of its memory now, as huge pages where the kernel has them.
  Result<> commit() const;
  // A forked child then doesn't get it, and must not destroy this.
  void hide_from_children() const;
  // In all processes together, with this one.
  [[nodiscard]] std::size_t mappings() const;

  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_.get(), bytes_}; }

 private:
  struct Detach {
    void operator()(std::byte* data) const;
  };

  static Result<SharedBuffer> attach(int id, std::size_t bytes, int flags);

  Address address_;
  std::size_t bytes_ = 0;
  std::unique_ptr<std::byte, Detach> data_;
};

}  // namespace kvlane
