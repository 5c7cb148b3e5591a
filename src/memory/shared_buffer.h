// Memory that one process writes and others on its host read: a System V segment, which containers
// share along with their IPC namespace. It has no name, and goes when its last user does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvlane/result.h"

namespace kvlane {

class SharedBuffer {
 public:
  // Zeroed. The user's and the group's processes may read it.
  static Result<SharedBuffer> allocate(std::size_t bytes);
  // For reading only. Ids are reused, so the caller must check what it finds there.
  static Result<SharedBuffer> map(std::int32_t id, std::size_t bytes);

  [[nodiscard]] std::int32_t id() const { return id_; }
  [[nodiscard]] std::byte* data() const { return data_.get(); }

 private:
  struct Detach {
    void operator()(std::byte* data) const;
  };

  static Result<SharedBuffer> attach(std::int32_t id, int flags);

  std::int32_t id_ = -1;
  std::unique_ptr<std::byte, Detach> data_;
};

}  // namespace kvlane
