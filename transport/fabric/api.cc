#include "transport/fabric/api.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include <rdma/fi_ext.h>

#include "core/error.h"
#include "core/log.h"
#include "transport/backend.h"

namespace kvlane::transport::fabric {
namespace {

// FI_LOG_LEVEL has chosen these lines, and by default there are none.
void forward_log(const fi_provider* provider, fi_log_level level, fi_log_subsys /*part*/,
                 const char* function, int /*line*/, const char* message) {
  std::string_view text = message;
  if (text.ends_with('\n')) text.remove_suffix(1);
  queue_log_line(level == FI_LOG_WARN ? LogLevel::warning : LogLevel::debug,
                 fmt::format("libfabric: {}: {}: {}", provider->name, function, text));
}

// It fails, and changes nothing, if the host program has taken libfabric's log for itself.
void take_log(decltype(&fi_open) open) {
  static fi_ops_log ops{sizeof ops, nullptr, nullptr, forward_log};
  static fid_logging ours{{FI_CLASS_LOG, nullptr, nullptr}, &ops};
  fid* logging = nullptr;
  if (open(FI_VERSION(1, 17), "logging", nullptr, 0, 0, &logging, nullptr) != 0) return;
  fi_import_fid(logging, &ours.fid, 0);
  fi_close(logging);
}

Result<Api> load_once() {
  const KeepSignals signals;
  void* library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return fail(ErrorKind::unsupported,
                "can't load libfabric, which is in the package libfabric1: {}",
                dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is per thread
  }
  // These are each symbol's latest version. Its structs only ever grow, and it allocates them.
  Api api;
  bool complete = true;
  const auto find = [&]<class F>(F& function, const char* name) {
    function = reinterpret_cast<F>(dlsym(library, name));
    complete = complete && function != nullptr;
  };
  decltype(&fi_open) open = nullptr;
  find(open, "fi_open");
  find(api.version, "fi_version");
  find(api.getinfo, "fi_getinfo");
  find(api.dupinfo, "fi_dupinfo");
  find(api.freeinfo, "fi_freeinfo");
  find(api.fabric, "fi_fabric");
  find(api.strerror, "fi_strerror");
  if (!complete || api.version() < FI_VERSION(1, 17))
    return fail(ErrorKind::unsupported, "the installed libfabric is older than 1.17");
  if (!names_log_file(std::getenv("FI_LOG_LOCATION"))) take_log(open);
  return api;
}

}  // namespace

Result<const Api*> Api::load() {
  static const Result<Api> api = load_once();
  if (!api) return api.error();
  return &*api;
}

Result<> Api::check(ssize_t code, std::string_view what, ErrorKind kind) const {
  if (code >= 0) return {};
  return fail(kind, "libfabric: {}: {}", what, strerror(static_cast<int>(-code)));
}

KeepSignals::KeepSignals() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &before_[i]);
}

// Only theirs, since another thread of the program may have set a handler meanwhile.
KeepSignals::~KeepSignals() {
  constexpr std::array<std::string_view, 3> kTakers{"libfabric", "libinfinipath", "libpsm"};
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction now{};
    Dl_info owner{};
    if (sigaction(kSignals[i], nullptr, &now) != 0 ||
        dladdr(reinterpret_cast<void*>(now.sa_handler), &owner) == 0)
      continue;
    const std::string_view file = owner.dli_fname;
    if (std::ranges::any_of(kTakers, [&](auto name) { return file.find(name) != file.npos; }))
      sigaction(kSignals[i], &before_[i], nullptr);
  }
}

}  // namespace kvlane::transport::fabric
