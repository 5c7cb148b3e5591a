// What this build and this machine offer, in words for people.
#pragma once

#include <string>
#include <vector>

#include "kvlane/result.h"

namespace kvlane {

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

}  // namespace kvlane
