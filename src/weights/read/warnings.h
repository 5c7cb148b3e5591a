// What a load has to say of tensors and files that it doesn't take as they are given.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kvlane::weights {

// They are gathered by reason, so that a thousand tensors make one line of the log.
class Warnings {
 public:
  // `reason` is a literal.
  void add(std::string_view reason, std::string_view name);
  void log() const;

 private:
  struct Named {
    std::vector<std::string> first;
    std::int64_t more = 0;
  };

  std::map<std::string_view, Named> reasons_;
};

}  // namespace kvlane::weights
