// For libFuzzer: fuzz FOLDER [FLAGS]. The folder's name is the target's, and holds its corpus.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/targets.h"

namespace {

bool (*run)(std::string_view) = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int LLVMFuzzerInitialize(int* argc, char*** argv) {
  // A single input, to reproduce a fault, is a file in such a folder.
  const std::filesystem::path path = *argc > 1 ? (*argv)[1] : "";
  const bool single = is_regular_file(path);
  for (const auto& target : kvlane::fuzz::targets()) {
    if ((single ? path.parent_path() : path).filename() != target.name) continue;
    run = target.run;
    if (single) return 0;
    create_directories(path);
    for (int number = 0; const std::string& seed : target.seeds())
      std::ofstream(path / ("seed-" + std::to_string(number++))) << seed;
    return 0;
  }
  std::fputs("the first argument must be a folder that is named after a target\n", stderr);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  run({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
