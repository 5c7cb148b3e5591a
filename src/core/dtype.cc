#include <array>
#include <string>

#include "core/error.h"
#include "core/text.h"
#include "kvlane/tensor.h"

namespace kvlane {
namespace {

struct Traits {
  std::string_view name;
  std::int64_t bytes;
};

constexpr auto kTraits = std::to_array<Traits>({{"float32", 4},
                                                {"float16", 2},
                                                {"bfloat16", 2},
                                                {"float8_e4m3fn", 1},
                                                {"float8_e5m2", 1},
                                                {"float8_e4m3fnuz", 1},
                                                {"float8_e5m2fnuz", 1},
                                                {"uint8", 1},
                                                {"float8_e8m0fnu", 1},
                                                {"int32", 4}});
static_assert(kTraits.size() == static_cast<std::size_t>(DType::int32) + 1);

const Traits& traits(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::string_view name(DType dtype) { return traits(dtype).name; }

std::int64_t element_bytes(DType dtype) { return traits(dtype).bytes; }

Result<DType> parse_dtype(std::string_view text) {
  if (text == "fp8" || text == "fp8_e4m3") return DType::float8_e4m3fn;
  const std::string full =
      text.starts_with("fp8_") ? fmt::format("float8_{}", text.substr(4)) : std::string(text);
  std::string known;
  for (std::size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == full) return static_cast<DType>(i);
    known += fmt::format("{}{}", i == 0 ? "" : ", ", kTraits[i].name);
  }
  return fail(ErrorKind::unsupported, "dtype {} is not supported; use one of {}", quote(text),
              known);
}

}  // namespace kvlane
