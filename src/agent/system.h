#pragma once

#include "core/system_report.h"

namespace kvlane {

SystemReport inspect_system();

}  // namespace kvlane
