#pragma once

#include <functional>
#include <span>
#include <string>
#include <thread>

#include "kvlane/result.h"

namespace kvlane {

// Starts a named thread (15 characters at most) that leaves signals to the host program's threads.
Result<std::thread> start_thread(const std::string& name, std::function<void()> body);

// Whether start_thread started the calling thread.
bool on_own_thread();

// The cores that this thread may run on, or could before it was KeptToCpus.
int available_cores();

// While it lives, it narrows its thread's cores to those among `cpus`, unless that leaves none.
// Threads that start_thread starts meanwhile are not narrowed. It doesn't nest.
class KeptToCpus {
 public:
  explicit KeptToCpus(std::span<const int> cpus);
  KeptToCpus(const KeptToCpus&) = delete;
  KeptToCpus& operator=(const KeptToCpus&) = delete;
  ~KeptToCpus();
};

}  // namespace kvlane
