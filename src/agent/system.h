#pragma once

#include <filesystem>

#include "core/system_report.h"
#include "transport/cards.h"

namespace kvlane {

SystemReport inspect_system(const std::filesystem::path& sysfs = "/sys");

// By its index among CUDA's devices.
transport::Cards cards_of_gpu(int index, const std::filesystem::path& sysfs = "/sys");

}  // namespace kvlane
