#pragma once

#include "core/system_report.h"
#include "transport/cards.h"

namespace kvlane {

SystemReport inspect_system();

// By its index among CUDA's devices.
transport::Cards cards_of_gpu(int index);

}  // namespace kvlane
