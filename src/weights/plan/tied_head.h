// An output head that the config ties to the embedding, so that one matrix serves as both.
#pragma once

#include <span>
#include <string_view>

#include "weights/plan/model.h"

namespace kvlane::weights {

inline constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
inline constexpr std::string_view kHeadName = "lm_head.weight";

// Whether two wide matrices of one shape are equal, once both are rounded to `dtype`.
Result<bool> same_values(const Source& first, const Source& second, DType dtype);

// Whether the tensors have a head that their embedding can't stand for. It compares them whole, so
// that every rank decides alike.
Result<bool> has_own_head(const Model& model, std::span<const Source> tensors);

}  // namespace kvlane::weights
