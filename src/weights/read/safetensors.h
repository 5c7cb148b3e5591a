// The safetensors format: a length, a JSON header, and the tensors' bytes with no gap between them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kvlane/result.h"
#include "kvlane/tensor.h"
#include "weights/read/source.h"

namespace kvlane::weights {

using Metadata = std::map<std::string, std::string, std::less<>>;

struct Safetensors {
  // Reads and checks the header only.
  static Result<Safetensors> open(const FilePath& path);

  std::shared_ptr<const File> file;
  std::vector<Source> tensors;  // In the order of their bytes.
  Metadata metadata;
};

// The start of a file with those tensors, and the places of their bytes.
struct Header {
  Header(std::vector<Form> tensors, const Metadata& metadata);

  std::string text;  // With its length before it.
  std::map<std::string, std::int64_t> offsets;
  std::int64_t file_bytes = 0;
};

// Of dense tensors, atomically.
Result<> write_safetensors(const FilePath& path, const std::map<std::string, TensorView>& tensors,
                           const Metadata& metadata);

}  // namespace kvlane::weights
