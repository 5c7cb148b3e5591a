// Gpu on CUDA's driver API. Without the driver, or a toolkit at build time, both say so.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/gpu.h"

namespace kvlane {

Result<std::unique_ptr<Gpu>> open_cuda(int index);
Result<std::vector<std::string>> describe_cuda();
Result<std::string> cuda_pci_address(int index);

}  // namespace kvlane
