// Reading files at any offset. Errors name the file.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/descriptor.h"
#include "kvlane/result.h"

namespace kvlane {

using FilePath = std::filesystem::path;

// Also true of a link that leads nowhere, so that opening it reports the link.
bool is_present(const FilePath& path);
bool is_folder(const FilePath& path);

// Read, not mapped: a file that shrinks meanwhile is an error and no crash, and its pages don't
// count towards the process's memory.
class File {
 public:
  static Result<File> open(const FilePath& path);

  [[nodiscard]] const std::string& label() const { return label_; }  // The path, printable.
  [[nodiscard]] std::int64_t size() const { return opened_.st_size; }
  Result<> read(std::int64_t offset, std::span<std::byte> bytes) const;
  Result<std::string> read_text(std::int64_t offset, std::int64_t bytes) const;

  // Times are stamped in ticks. This waits out the tick of the file's last change, so that the
  // checks below see any later change.
  void await_next_tick() const;
  // Fails if the file has been written since it was opened. It may have been renamed or replaced.
  Result<> check_unchanged() const;
  // Also fails if its path now leads to another file.
  Result<> check_in_place() const;
  [[nodiscard]] bool is_in_place() const;
  [[nodiscard]] bool is_replaced() const { return is_present(path_) && !is_in_place(); }

 private:
  Descriptor descriptor_;
  std::string label_;
  FilePath path_;
  struct stat opened_{};
};

// Fails for a path that the system would cut short.
Result<> check_path(const FilePath& path);

}  // namespace kvlane
