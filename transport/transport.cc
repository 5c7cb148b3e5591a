// The list of transports.
#include "transport/transport.h"

#include <array>

#include "core/error.h"
#include "core/text.h"
#include "transport/ucx/ucx_transport.h"

namespace kvlane::transport {
namespace {

struct Backend {
  std::string_view name;
  Result<std::unique_ptr<Transport>> (*create)(const Options&);
  std::string (*version)();
  Result<std::vector<std::string>> (*devices)();
};

constexpr std::array kBackends{Backend{"ucx", ucx::create, ucx::version, ucx::devices}};

}  // namespace

Result<std::unique_ptr<Transport>> create(std::string_view name, const Options& options) {
  KVLANE_ASSERT(options.staging_bytes >= kMinStagingBytes);
  for (const Backend& backend : kBackends) {
    if (name == backend.name || name == "auto") return backend.create(options);
  }
  return fail(name == "libfabric" ? ErrorKind::unsupported : ErrorKind::invalid_argument,
              R"(this build has no transport {}; use "auto" or "ucx")", quote(name));
}

std::vector<std::string_view> names() {
  std::vector<std::string_view> all;
  all.reserve(kBackends.size());
  for (const Backend& backend : kBackends) all.push_back(backend.name);
  return all;
}

void describe(SystemReport& report) {
  for (const Backend& backend : kBackends) {
    report.libraries.push_back({std::string(backend.name), backend.version()});
    report.transports.push_back({std::string(backend.name), backend.devices()});
  }
}

}  // namespace kvlane::transport
