// Files and folders that get their names only once they are whole, and on disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>

#include "io/file.h"

namespace kvlane {

// Where the file system has unnamed files, even a killed process leaves nothing behind. Elsewhere
// it leaves a hidden ".partial" file.
class NewFile {
 public:
  // It takes its room at once, in the nearest folder above `path` that exists.
  static Result<NewFile> create(const FilePath& path, std::int64_t bytes);

  // Threads may write at once.
  Result<> write(std::int64_t offset, std::span<const std::byte> bytes) const;
  // Has the disk start on what is written, so that `flush` waits less.
  void start_flush() const;
  Result<> flush() const;
  // Flushes it, and replaces whatever has its path.
  Result<> publish() const;

  [[nodiscard]] const FilePath& path() const { return path_; }

 private:
  struct Unlink {
    void operator()(const FilePath* path) const;
  };

  [[nodiscard]] Error failure() const;

  FilePath path_;
  std::unique_ptr<const FilePath, Unlink> partial_;
  Descriptor descriptor_;
  bool unnamed_ = false;
};

// Its path must be free, or an empty folder. Nothing is there before `publish`.
class NewFolder {
 public:
  static Result<NewFolder> create(const FilePath& path);

  // The file lives as long as the folder does. `name` may lead through subfolders.
  Result<const NewFile*> add(const FilePath& name, std::int64_t bytes);
  // The files appear in the order of `add`. After a failure, none is left.
  Result<> publish() const;

 private:
  [[nodiscard]] Result<> check_empty() const;

  FilePath path_;
  std::deque<NewFile> files_;
};

}  // namespace kvlane
