#include "transport/limits.h"

#include <linux/capability.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <optional>
#include <string>

#include "core/descriptor.h"
#include "core/error.h"
#include "core/text.h"
#include "memory/shared_buffer.h"

namespace kvlane::transport {
namespace {

// The first word of that line of /proc/self/status, or 0.
std::uint64_t own_status(std::string_view key, int base) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != key) continue;
  status >> word;
  return parse_integer<std::uint64_t>(word, base).value_or(0);
}

// A capability within a user namespace, as in a rootless container, counts for nothing here.
bool may_pin_any() {
  std::array<std::uint64_t, 3> map{};
  std::ifstream("/proc/self/uid_map") >> map[0] >> map[1] >> map[2];
  return (own_status("CapEff:", 16) >> CAP_IPC_LOCK & 1) != 0 &&
         (map[2] == 0 || map[2] == UINT32_MAX);
}

// `ulimit -l` in bytes. Nothing, if there is no limit or it doesn't bind this process.
std::optional<std::size_t> pin_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY || may_pin_any())
    return std::nullopt;
  return limit.rlim_cur;
}

std::string describe_pin_limit(bool has_cards) {
  const auto limit = pin_limit();
  if (!limit) return "unlimited";
  return format_bytes(static_cast<std::int64_t>(*limit)) +
         (has_cards
              ? "; an RDMA card pins the staging, and with allow_direct the cache, so make it "
                "unlimited"
              : ", which matters only with an RDMA card");
}

std::string describe_use(std::size_t used, std::size_t most, std::string_view unit, bool fits) {
  // The kernel's default is nearly the largest word.
  const std::string limit = most > SIZE_MAX / 2 ? "unlimited" : std::to_string(most);
  return fmt::format("{}, with {} {} in use{}", limit, used, unit,
                     fits ? "" : "; peers on this host will take TCP, so raise it");
}

}  // namespace

Result<> check_spare_descriptors() {
  std::array<Descriptor, 64> spare;
  for (Descriptor& descriptor : spare) {
    descriptor = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!descriptor) return errno_error("a link needs 64 spare descriptors; raise `ulimit -n`");
  }
  return {};
}

Result<> check_can_pin(std::size_t bytes) {
  const auto limit = pin_limit();
  if (!limit) return {};
  const std::size_t needed = (own_status("VmPin:", 10) << 10) + bytes;
  if (needed <= *limit) return {};
  return fail(ErrorKind::unsupported,
              "an RDMA card must pin {}, but `ulimit -l` (RLIMIT_MEMLOCK) allows {}; make it "
              "unlimited, as with Docker's `--ulimit memlock=-1`",
              format_bytes(static_cast<std::int64_t>(needed)),
              format_bytes(static_cast<std::int64_t>(*limit)));
}

std::vector<SystemReport::Limit> describe_limits(bool has_cards) {
  // What the two ends of a link on one host take.
  constexpr std::size_t kSegments = 8;
  constexpr std::size_t kBytes = std::size_t{4} << 20;
  const SharedBuffer::Limits shared = SharedBuffer::limits();
  const std::size_t pages = kBytes / getpagesize();
  return {{"ulimit -l", describe_pin_limit(has_cards)},
          {"kernel.shmmni", describe_use(shared.used_segments, shared.segments, "segments",
                                         shared.used_segments + kSegments <= shared.segments)},
          {"kernel.shmall", describe_use(shared.used_pages, shared.pages, "pages",
                                         shared.used_pages + pages <= shared.pages)},
          {"kernel.shmmax", shared.segment_bytes > SIZE_MAX / 2
                                ? "unlimited"
                                : format_bytes(static_cast<std::int64_t>(shared.segment_bytes)) +
                                      ", which bounds a ring, and an array of kvlane.allocate"}};
}

}  // namespace kvlane::transport
