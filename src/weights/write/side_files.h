// The tokenizer's files, and the other small files beside a checkpoint's weights.
#pragma once

#include "io/new_file.h"

namespace kvlane::weights {

// All but config.json, hidden files, and those that hold or describe the wide weights.
Result<> copy_side_files(const FilePath& from, NewFolder& to);

Result<> add_text(NewFolder& folder, const FilePath& name, std::string_view text);

}  // namespace kvlane::weights
