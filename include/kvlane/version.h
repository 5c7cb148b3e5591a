#pragma once

#include <string_view>

namespace kvlane {

// Of the library, such as "0.1.0".
std::string_view version();

}  // namespace kvlane
