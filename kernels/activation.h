// The decoder's exponentials. Values must be finite.
#pragma once

#include <span>

namespace kvlane {

// In place. Returns the logarithm of the sum of the values' exponentials.
float softmax(std::span<float> values);

// out = silu(gate) * up.
void gate_with_silu(const float* gate, const float* up, std::span<float> out);

}  // namespace kvlane
