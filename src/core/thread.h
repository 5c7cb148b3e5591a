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

// The cores that this process may run on.
int available_cores();

// Narrows the calling thread's cores to those among `cpus`, unless that leaves none.
void keep_to_cpus(std::span<const int> cpus);

}  // namespace kvlane
