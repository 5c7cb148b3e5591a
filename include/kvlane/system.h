// What this build and this machine offer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"

namespace kvlane {

std::string_view version();

// The strings are for people to read; their wording may change.
struct SystemReport {
  struct Library {
    std::string name;
    std::string version;
  };
  struct Transport {
    std::string name;
    Result<std::vector<std::string>> devices;  // Such as "tcp/eth0", or why there are none.
  };

  std::vector<Library> libraries;
  std::vector<Transport> transports;
  std::vector<std::string> devices;  // Where a cache may live.
};

SystemReport inspect_system();

}  // namespace kvlane
