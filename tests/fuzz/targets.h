// A target for every parser that the project wrote. Each feeds what it has parsed to the code that
// uses it, and aborts if that breaks a rule.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace kvlane::fuzz {

struct Target {
  std::string_view name;
  bool (*run)(std::string_view input);  // Returns whether the input was taken as good.
  std::vector<std::string> (*seeds)();  // Good inputs.
};

Target messages();
Target tickets();
Target chunks();
Target safetensors();
Target configs();
Target serving();
Target weights();

inline auto targets() {
  return std::array{messages(), tickets(), chunks(), safetensors(),
                    configs(),  serving(), weights()};
}

}  // namespace kvlane::fuzz
