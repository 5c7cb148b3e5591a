#include "transport/backend.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace kvlane::transport {

Result<Registration*> LinkMemory::registration(Backend& backend) {
  auto found = registrations_.find(&backend);
  if (found == registrations_.end()) {
    if (backend.pins() && device_.kind == DeviceKind::cpu) KVLANE_TRY(check_can_pin(bytes_.size()));
    found = registrations_.emplace(&backend, backend.register_memory(*this)).first;
  }
  if (!found->second) return found->second.error();
  return found->second->get();
}

Error cannot_register(const LinkMemory& memory, const Error& what) {
  if (memory.writable()) return what;
  return fail(ErrorKind::unsupported,
              "{}; the cache is read-only, and this card's driver takes only writable memory",
              what.message);
}

bool names_log_file(const char* setting) {
  constexpr std::array<std::string_view, 5> kStreams{"", "stdout", "stderr", "/dev/stdout",
                                                     "/dev/stderr"};
  const std::string_view name = setting == nullptr ? "" : setting;
  return std::ranges::count(kStreams, name) == 0;
}

}  // namespace kvlane::transport
