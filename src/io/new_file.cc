#include "io/new_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"

namespace kvlane {
namespace {

constexpr std::string_view kPartialPrefix = ".kvlane-";

FilePath parent_of(const FilePath& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

Descriptor open_folder(const FilePath& path) {
  return Descriptor(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

Descriptor open_unnamed(const FilePath& folder) {
  return Descriptor(::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
}

bool give_name(const Descriptor& unnamed, const FilePath& path) {
  const std::string link = fmt::format("/proc/self/fd/{}", unnamed.get());
  return linkat(AT_FDCWD, link.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

}  // namespace

void NewFile::Unlink::operator()(const FilePath* path) const {
  unlink(path->c_str());
  delete path;
}

Error NewFile::failure() const {
  return errno_error(fmt::format("can't write {}", printable(path_.native())));
}

Result<NewFile> NewFile::create(const FilePath& path, std::int64_t bytes) {
  KVLANE_TRY(check_path(path));
  FilePath folder = parent_of(path);
  while (!is_present(folder) && folder != parent_of(folder)) folder = parent_of(folder);
  NewFile file;
  file.path_ = path;
  file.partial_.reset(
      new FilePath(folder / fmt::format("{}{:016x}.partial", kPartialPrefix, secure_random())));
  const FilePath& partial = *file.partial_;
  // Some systems make unnamed files and then refuse to name them, so a spare one is tried first.
  file.unnamed_ = give_name(open_unnamed(folder), partial) && unlink(partial.c_str()) == 0;
  file.descriptor_ =
      file.unnamed_
          ? open_unnamed(folder)
          : Descriptor(::open(partial.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
  if (!file.descriptor_) return file.failure();
  // Not every file system can reserve room.
  if (fallocate(file.descriptor_.get(), 0, 0, bytes) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    return file.failure();
  }
  return file;
}

Result<> NewFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return failure();
    offset += written;
    bytes = bytes.subspan(written);
  }
  return {};
}

void NewFile::start_flush() const {
  sync_file_range(descriptor_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

Result<> NewFile::flush() const { return fsync(descriptor_.get()) == 0 ? Result<>() : failure(); }

Result<> NewFile::publish() const {
  KVLANE_TRY(flush());
  if (unnamed_ && !give_name(descriptor_, *partial_)) return failure();
  if (std::rename(partial_->c_str(), path_.c_str()) != 0) return failure();
  // Makes the new name last. Not every file system can.
  if (const Descriptor parent = open_folder(parent_of(path_))) fsync(parent.get());
  return {};
}

Result<NewFolder> NewFolder::create(const FilePath& path) {
  KVLANE_TRY(check_path(path));
  if (path.empty()) return invalid("the path of the folder to write is empty");
  NewFolder folder;
  // With "..", a path that doesn't exist yet could come to mean a folder that does.
  std::error_code error;
  const bool climbs = std::ranges::find(path, "..") != path.end();
  folder.path_ = climbs ? std::filesystem::weakly_canonical(path, error) : path;
  if (error) return fail(ErrorKind::io, "{}: {}", printable(path.native()), error.message());
  KVLANE_TRY(folder.check_empty());
  return folder;
}

Result<> NewFolder::check_empty() const {
  if (!is_present(path_)) return {};
  const std::string label = printable(path_.native());
  if (!is_folder(path_)) return invalid("{}: it exists, and is not a folder", label);
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path_, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(kPartialPrefix) || name == "lost+found") continue;
    return invalid(
        "{}: it holds {} already, and nothing is overwritten; give a new or empty folder", label,
        quote(name));
  }
  return error ? fail(ErrorKind::io, "{}: {}", label, error.message()) : Result<>();
}

Result<const NewFile*> NewFolder::add(const FilePath& name, std::int64_t bytes) {
  KVLANE_ASSIGN(NewFile file, NewFile::create(path_ / name, bytes));
  return &files_.emplace_back(std::move(file));
}

Result<> NewFolder::publish() const {
  for (const NewFile& file : files_) KVLANE_TRY(file.flush());
  std::error_code ignored;  // Publishing a file names the cause.
  std::filesystem::create_directories(path_, ignored);
  // Of two writers, the second finds the folder taken.
  const Descriptor folder = open_folder(path_);
  flock(folder.get(), LOCK_EX);
  KVLANE_TRY(check_empty());
  for (auto file = files_.begin(); file != files_.end(); ++file) {
    std::filesystem::create_directories(parent_of(file->path()), ignored);
    Result<> published = file->publish();
    if (published) continue;
    while (file != files_.begin()) unlink((--file)->path().c_str());
    return published;
  }
  return {};
}

}  // namespace kvlane
