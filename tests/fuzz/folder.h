#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "core/error.h"

namespace kvlane::fuzz {

using std::filesystem::path;

// A temporary one.
class Folder {
 public:
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "kvlane-fuzz-XXXXXX";
    KVLANE_ASSERT(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }

  [[nodiscard]] const path& get() const { return path_; }
  // A new file each time, because some file systems flush one that is truncated.
  path write(const char* name, std::string_view bytes) const {
    remove(path_ / name);
    std::ofstream(path_ / name) << bytes;
    return path_ / name;
  }

 private:
  path path_;
};

}  // namespace kvlane::fuzz
