// For the interop tier: converts every 16-bit code to every float dtype on each instruction set,
// into FOLDER/<target>-<from>-<to>.

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <hwy/targets.h>

#include "kernels/convert.h"
#include "kernels/copy.h"

int main(int argc, char** argv) {
  using kvlane::DType;
  if (argc != 4) {
    fmt::print(stderr, "usage: convert_tables FOLDER MULTIPLIER DIVISOR\n");
    return 2;
  }
  const kvlane::Scaling scaling{std::strtof(argv[2], nullptr), std::strtof(argv[3], nullptr)};
  std::vector<std::uint16_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    for (const DType from : {DType::float16, DType::bfloat16}) {
      for (const DType to : {DType::float32, DType::float16, DType::bfloat16, DType::float8_e4m3fn,
                             DType::float8_e5m2, DType::float8_e4m3fnuz, DType::float8_e5m2fnuz}) {
        std::string table(codes.size() * element_bytes(to), '\0');
        convert(codes.data(), from, table.data(), to, std::ssize(codes),
                std::vector(codes.size() / 64, scaling), 64);
        std::ofstream(
            fmt::format("{}/{}-{}-{}", argv[1], kvlane::simd_target(), name(from), name(to)),
            std::ios::binary)
            << table;
      }
    }
  }
  return 0;
}
