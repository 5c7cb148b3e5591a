#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "kvlane/result.h"

namespace kvlane {

struct Unmap {
  std::size_t bytes;
  void operator()(std::byte* data) const;
};

// Zeroed, page-aligned host memory, on huge pages where the system gives them. A page takes up
// memory only once it is touched.
class HostBuffer {
 public:
  static Result<HostBuffer> allocate(std::size_t bytes);

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {data_.get(), data_.get_deleter().bytes};
  }

 private:
  HostBuffer(std::byte* data, std::size_t bytes) : data_(data, Unmap{bytes}) {}

  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace kvlane
