#include "transport/backend.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "core/descriptor.h"
#include "core/error.h"

namespace kvlane::transport {

Result<Registration*> LinkMemory::registration(Backend& backend) {
  auto found = registrations_.find(&backend);
  if (found == registrations_.end())
    found = registrations_.emplace(&backend, backend.register_memory(*this)).first;
  if (!found->second) return found->second.error();
  return found->second->get();
}

bool names_log_file(const char* setting) {
  constexpr std::array<std::string_view, 5> kStreams{"", "stdout", "stderr", "/dev/stdout",
                                                     "/dev/stderr"};
  const std::string_view name = setting == nullptr ? "" : setting;
  return std::ranges::count(kStreams, name) == 0;
}

Result<> check_spare_descriptors() {
  std::array<Descriptor, 64> spare;
  for (Descriptor& descriptor : spare) {
    descriptor = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!descriptor) return errno_error("a link needs 64 spare descriptors; raise `ulimit -n`");
  }
  return {};
}

}  // namespace kvlane::transport
