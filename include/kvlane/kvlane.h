// The whole public API. docs/api.md and docs/weights.md are its manual.
#pragma once

#include "kvlane/agent.h"
#include "kvlane/allocation.h"
#include "kvlane/blocks.h"
#include "kvlane/cache.h"
#include "kvlane/handles.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "kvlane/version.h"
#include "kvlane/weights.h"
