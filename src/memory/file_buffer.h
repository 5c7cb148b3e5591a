#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/descriptor.h"
#include "kvlane/result.h"
#include "memory/host_buffer.h"

namespace kvlane {

// Zeroed memory that is also a nameless file, so that the kernel can send it without a copy. Pages
// that the kernel still has when this is destroyed keep their bytes.
class FileBuffer {
 public:
  static Result<FileBuffer> allocate(std::size_t bytes);

  [[nodiscard]] int file() const { return file_.get(); }
  [[nodiscard]] std::span<std::byte> bytes() const {
    return {data_.get(), data_.get_deleter().bytes};
  }

 private:
  FileBuffer(Descriptor file, std::byte* data, std::size_t bytes)
      : file_(std::move(file)), data_(data, Unmap{bytes}) {}

  Descriptor file_;
  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace kvlane
