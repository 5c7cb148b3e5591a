// The libraries in this build, and which of them "auto" prefers.
#include "transport/transport.h"

#include <algorithm>
#include <filesystem>

#include <fmt/format.h>

#include "core/error.h"
#include "core/text.h"
#include "transport/hub.h"

namespace kvlane::transport {

namespace ucx {
Library library();
}  // namespace ucx
namespace fabric {
Library library();
}  // namespace fabric

namespace {

const std::vector<Library>& built_in() {
  static const std::vector<Library> libraries{
#ifdef KVLANE_HAS_UCX
      ucx::library(),
#endif
#ifdef KVLANE_HAS_LIBFABRIC
      fabric::library(),
#endif
  };
  return libraries;
}

// From the kernel's lists, since only to load libfabric takes a third of a second.
bool has_efa_or_slingshot() {
  std::error_code ignored;
  const auto any_in = [&](const char* folder, const auto& counts) {
    return std::ranges::any_of(std::filesystem::directory_iterator(folder, ignored), counts);
  };
  return any_in("/sys/class/cxi", [](const auto& /*card*/) { return true; }) ||
         any_in("/sys/class/infiniband", [&](const auto& card) {
           return read_symlink(card.path() / "device/driver", ignored).filename() == "efa";
         });
}

}  // namespace

Result<std::unique_ptr<Transport>> create(std::string_view name, const Options& options) {
  if (name != "auto" && name != "ucx" && name != "libfabric")
    return invalid(R"(transport is {}, but must be "auto", "ucx" or "libfabric")", quote(name));
  if (!options.provider.empty()) {
    if (name == "ucx") return invalid(R"(provider is for libfabric, but transport is "ucx")");
    name = "libfabric";
  }
  std::vector<Library> libraries = built_in();
  if (name != "auto") {
    std::erase_if(libraries, [&](const Library& library) { return library.name != name; });
  } else if (!options.loopback_only && has_efa_or_slingshot()) {
    std::ranges::reverse(libraries);
  }
  if (libraries.empty()) {
    return fail(ErrorKind::unsupported, "this build has no transport {}, only {}", quote(name),
                fmt::join(names(), " and "));
  }
  return make_hub(std::move(libraries), options);
}

std::vector<std::string_view> names() {
  std::vector<std::string_view> all(built_in().size());
  std::ranges::transform(built_in(), all.begin(), &Library::name);
  return all;
}

void describe(SystemReport& report) {
  for (const Library& library : built_in()) {
    report.libraries.push_back(
        {library.name, library.version(), library.file != nullptr ? library.file() : ""});
    report.transports.push_back({library.name, library.devices()});
  }
  for (const std::string& name : list_rdma_ports())
    report.cards.push_back({name, state_of_card(name) != CardState::down});
  report.limits = describe_limits(/*has_cards=*/!report.cards.empty());
}

}  // namespace kvlane::transport
