#pragma once

#include <unistd.h>

#include <type_traits>
#include <utility>

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "kvlane/result.h"

namespace kvlane::python {

namespace nb = nanobind;

// A kvlane.Error. Needs the interpreter's lock, as all here does.
inline nb::object to_exception(const Error& error) {
  return nb::module_::import_("kvlane._errors").attr("Error")(name(error.kind), error.message);
}

[[noreturn]] inline void raise(const Error& error) {
  const nb::object exception = to_exception(error);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

template <class T>
T unwrap(Result<T> result) {
  if (!result) raise(result.error());
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

// For a call that waits without the lock. Ctrl-C unwinds through it, so this never returns true.
inline bool check_signals() {
  const nb::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  return false;
}

// Lets other Python threads run during `call`.
template <class Call>
auto unlocked(const Call& call) {
  struct Released {
    PyThreadState* thread = PyEval_SaveThread();
    ~Released() {
      // An interpreter that is exiting ends a daemon thread here, by unwinding its stack. Through
      // C++ frames that would abort the process, so the thread waits for the exit instead.
      try {
        PyEval_RestoreThread(thread);
      } catch (...) {
        while (true) pause();
      }
    }
  };
  const Released released;
  return call();
}

}  // namespace kvlane::python
