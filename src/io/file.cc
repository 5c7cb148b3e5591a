#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <ctime>
#include <string_view>
#include <thread>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

constexpr std::string_view kPointerStart = "version https://git-lfs";

std::chrono::duration<long double> since_epoch(const timespec& time) {
  return std::chrono::duration<long double>(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Result<> check_path(const FilePath& path) {
  if (path.native().find('\0') == std::string::npos) return {};
  return invalid("the path {} holds a zero byte", quote(path.native()));
}

bool is_present(const FilePath& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0;
}

bool is_folder(const FilePath& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

Result<File> File::open(const FilePath& path) {
  KVLANE_TRY(check_path(path));
  File file;
  file.label_ = printable(path.native());
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  file.descriptor_ = Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file.descriptor_ || fstat(file.descriptor_.get(), &status) != 0) {
    if (errno != ENOENT || !is_present(path)) return errno_error(file.label_);
    return fail(ErrorKind::io, "{}: it is a link to a file that doesn't exist", file.label_);
  }
  if (!S_ISREG(status.st_mode)) return invalid("{}: it is not a regular file", file.label_);
  file.path_ = path;
  file.opened_ = status;
  KVLANE_ASSIGN(const std::string start,
                file.read_text(0, std::min(file.size(), std::ssize(kPointerStart))));
  if (start == kPointerStart) {
    return fail(ErrorKind::corrupt, "{}: it is a Git LFS pointer, not the file; run git lfs pull",
                file.label_);
  }
  return file;
}

Result<> File::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t got = pread(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return errno_error(label_);
    if (got == 0) return fail(ErrorKind::corrupt, "{}: it was truncated while being read", label_);
    offset += got;
    bytes = bytes.subspan(got);
  }
  return {};
}

Result<std::string> File::read_text(std::int64_t offset, std::int64_t bytes) const {
  std::string text(bytes, '\0');
  KVLANE_TRY(read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

void File::await_next_tick() const {
  using namespace std::chrono_literals;
  // A file server's clock may be far ahead of this one, so the wait is bounded.
  for (int waits = 0; waits < 20; ++waits) {
    timespec now{};
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    if (since_epoch(now) > since_epoch(opened_.st_ctim)) return;
    std::this_thread::sleep_for(1ms);
  }
}

bool File::is_in_place() const {
  struct stat named{};
  return stat(path_.c_str(), &named) == 0 && named.st_dev == opened_.st_dev &&
         named.st_ino == opened_.st_ino;
}

Result<> File::check_unchanged() const {
  struct stat now{};
  if (fstat(descriptor_.get(), &now) != 0) return errno_error(label_);
  // A writer can set the modification time back, but not the change time. A new name, link, mode
  // or owner moves that too.
  const bool explained = now.st_nlink != opened_.st_nlink || now.st_mode != opened_.st_mode ||
                         now.st_uid != opened_.st_uid || now.st_gid != opened_.st_gid ||
                         !is_in_place();
  if (now.st_size == opened_.st_size && since_epoch(now.st_mtim) == since_epoch(opened_.st_mtim) &&
      (explained || since_epoch(now.st_ctim) == since_epoch(opened_.st_ctim))) {
    return {};
  }
  return fail(ErrorKind::corrupt,
              "{}: it was changed while being read; load it again once it is whole", label_);
}

Result<> File::check_in_place() const {
  if (is_in_place()) return check_unchanged();
  return fail(ErrorKind::corrupt, "{}: it was replaced while being read; load it again", label_);
}

}  // namespace kvlane
