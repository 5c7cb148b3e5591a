// libfabric's few exported functions. All else in its API is inline, and goes through the tables in
// its objects.
//
// It is loaded on first use, so that a program runs without it. Debian's also brings libraries that
// take a third of a second to load, and take over the program's signals.
#pragma once

#include <array>
#include <csignal>
#include <memory>
#include <string_view>

#include <rdma/fabric.h>

#include "kvlane/result.h"

namespace kvlane::transport::fabric {

struct Api {
  static Result<const Api*> load();

  // For what libfabric returns: not negative, or an error's negated code.
  Result<> check(ssize_t code, std::string_view what, ErrorKind kind = ErrorKind::io) const;

  decltype(&fi_version) version = nullptr;
  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_dupinfo) dupinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  decltype(&fi_strerror) strerror = nullptr;
};

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

struct Close {
  void operator()(auto* object) const { fi_close(&object->fid); }
};
template <class T>
using Owned = std::unique_ptr<T, Close>;

// Calls `open` with the place for a new object, which `owner` then gets.
template <class T>
int open_into(Owned<T>& owner, const auto& open) {
  T* object = nullptr;
  const int code = open(&object);
  if (code == 0) owner.reset(object);
  return code;
}

// Gives the program back the signals that libfabric or its providers take while this lives.
class KeepSignals {
 public:
  KeepSignals();
  KeepSignals(const KeepSignals&) = delete;
  KeepSignals& operator=(const KeepSignals&) = delete;
  ~KeepSignals();

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGABRT, SIGBUS, SIGILL, SIGSEGV};

  std::array<struct sigaction, kSignals.size()> before_{};
};

}  // namespace kvlane::transport::fabric
