#pragma once

#include <sys/shm.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

namespace kvlane::harness {

// Removes the System V segments that those ended processes have left, and counts the ones that
// held memory. No call both makes a segment and marks it for removal. So a process that is killed
// between the two leaves one, but has not touched it yet.
inline std::int64_t sweep_segments(const std::set<pid_t>& processes) {
  std::int64_t touched = 0;
  std::ifstream segments("/proc/sysvipc/shm");
  for (std::string line; std::getline(segments, line);) {
    std::array<std::int64_t, 15> fields{};
    std::istringstream in(line);
    for (std::int64_t& field : fields) in >> field;
    const std::int64_t id = fields[1];
    const std::int64_t creator = fields[4];
    const std::int64_t resident = fields[14];
    if (!processes.contains(static_cast<pid_t>(creator))) continue;
    touched += resident != 0 ? 1 : 0;
    shmctl(static_cast<int>(id), IPC_RMID, nullptr);
  }
  return touched;
}

}  // namespace kvlane::harness
