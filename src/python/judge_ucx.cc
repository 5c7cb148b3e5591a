// Exits with 0 if the UCX that the system's loader finds is better than the one in the wheel. This
// is a program, because a process can't get rid of a UCX that it has loaded.
#include <dlfcn.h>

#include <filesystem>

#include <ucp/api/ucp.h>

int main() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  ucp_get_version(&major, &minor, &patch);
  Dl_info library{};
  if (major * 1000 + minor < 1013 ||
      dladdr(reinterpret_cast<void*>(ucs_status_string), &library) == 0)
    return 1;
  // Where UCX itself looks for its modules.
  const auto modules = std::filesystem::path(library.dli_fname).replace_filename("ucx");
  std::error_code ignored;
  const bool knows_more =
      exists(modules / "libuct_ib.so.0", ignored) || exists(modules / "libuct_cuda.so.0", ignored);
  return knows_more ? 0 : 1;
}
