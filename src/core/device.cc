#include "core/error.h"
#include "core/text.h"
#include "kvlane/tensor.h"

namespace kvlane {

std::string name(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

Result<Device> parse_device(std::string_view text) {
  constexpr std::string_view kPrefix = "cuda:";
  if (text == "cpu") return Device{};
  if (text == "cuda") return Device{DeviceKind::cuda};
  if (text.starts_with(kPrefix)) {
    if (const auto index = parse_integer<std::uint16_t>(text.substr(kPrefix.size())))
      return Device{DeviceKind::cuda, *index};
  }
  return fail(ErrorKind::unsupported, "device {} is not supported; use cpu, cuda or cuda:N",
              quote(text));
}

}  // namespace kvlane
