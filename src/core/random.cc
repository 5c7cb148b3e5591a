#include "core/random.h"

#include <unistd.h>

#include "core/error.h"

namespace kvlane {

std::uint64_t secure_random() {
  std::uint64_t value = 0;
  const int status = getentropy(&value, sizeof value);
  KVLANE_ASSERT(status == 0);
  return value;
}

}  // namespace kvlane
