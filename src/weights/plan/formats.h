// Which modules are FP8, and how: from the files, the config and the caller's request.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "weights/plan/dialects.h"
#include "weights/plan/names.h"
#include "weights/plan/request.h"

namespace kvlane::weights {

struct Format {
  std::optional<Scheme> scheme;  // Unset: the module is wide.
  // With a scale per tensor: whether one covers all members. Otherwise each keeps its own.
  bool shared_scale = false;
  DType wide_dtype = DType::bfloat16;
  DType vector_dtype = DType::bfloat16;
};

struct Formats {
  std::vector<Format> modules;
  bool kv_scales_per_head = false;
  bool kv_scales_announced = false;
};

// What the files say. Where they say nothing, the config decides.
struct Evidence {
  std::span<const Source> tensors{};
  bool wide_dtypes = false;  // Whether wide tensors keep their dtypes, or take the config's.
};

Result<Formats> choose_formats(const Model& model, const std::vector<Module>& modules,
                               const Declared& declared, const Request& request,
                               const Evidence& files);

// The entries of `list` that name no member of any module.
NameList::Entries list_unused(const NameList& list, const std::vector<Module>& modules);

}  // namespace kvlane::weights
