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
    std::string file{};  // Where a machine may have several.
  };
  struct Transport {
    std::string name;
    Result<std::vector<std::string>> devices;  // Such as "tcp/eth0", or why there are none.
  };
  struct Card {
    std::string name;  // With its port, as "mlx5_0:1".
    bool up;
  };
  struct Limit {
    std::string name;
    std::string value;  // And what follows from it.
  };

  std::vector<Library> libraries;
  std::vector<Transport> transports;
  std::vector<std::string> devices;  // Where a cache may live.
  std::vector<Card> cards;           // The RDMA cards that the kernel has.
  std::vector<Limit> limits;
};

}  // namespace kvlane
