// A fault that strikes at a chosen chunk, read or copy from a mapping.
#pragma once

#include <chrono>
#include <csignal>
#include <cstdint>
#include <fstream>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "kvlane/result.h"

namespace kvlane::test {

class Fault {
 public:
  // On either side: "signal" sends the signal `argument` to this process, or else to `victim`, and
  // "late_signal" first gives the victim time to fall idle. On the receiver also, though the first
  // three never befall a read, nor "lose" and "mute" a copy from a mapping:
  //   "flip"    a bit of the byte `argument`      "cut"   to `argument` bytes
  //   "repeat", "lose"                            "fail"  the link reports a failure
  //   "mute"    the link loses all from there on  "slow"  each chunk from there on takes so many ms
  struct Kind {
    std::string name;
    std::int64_t argument = 0;
    pid_t victim = 0;
  };

  // Counted from 1, and from now. A signal at a negative one comes before the next link connects.
  void arm(std::int64_t chunk, Kind kind) {
    const std::scoped_lock lock(mutex_);
    strikes_at_ = chunk < 0 ? chunk : chunks_ + chunk;
    kind_ = std::move(kind);
  }

  void before_connecting() {
    const std::scoped_lock lock(mutex_);
    if (strikes_at_ >= 0) return;
    strikes_at_ = 0;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));  // For the other end to connect.
    signal();
  }

  // What befalls the next chunk. It carries out signals and "slow" itself, and "fail" on the
  // chunk's own link if that is known.
  Kind next(const std::function<void(const Error&)>& fail_own_link = nullptr) {
    std::unique_lock lock(mutex_);
    ++chunks_;
    const bool strikes = chunks_ == strikes_at_ || (kind_.name == "slow" && chunks_ > strikes_at_);
    Kind kind = strikes ? kind_ : Kind();
    if (kind.name == "late_signal") std::this_thread::sleep_for(std::chrono::milliseconds(50));
    if (kind.name.ends_with("signal")) signal();
    const auto fail = fail_own_link ? fail_own_link : fail_link_;
    lock.unlock();
    if (kind.name == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(kind.argument));
    if (kind.name == "fail") fail({ErrorKind::peer_lost, "the link was dropped"});
    return kind;
  }

  [[nodiscard]] std::int64_t chunks() {
    const std::scoped_lock lock(mutex_);
    return chunks_;
  }

  // The latest receiver's, for "fail".
  void fail_link_with(std::function<void(const Error&)> fail) {
    const std::scoped_lock lock(mutex_);
    fail_link_ = std::move(fail);
  }

  std::function<void()> on_connect = [] {};
  std::function<void()> on_submit = [] {};
  std::function<void()> on_close = [] {};  // As the transport is destroyed.

 private:
  void signal() const {
    if (kind_.victim == 0) {
      std::raise(static_cast<int>(kind_.argument));
      return;
    }
    kill(kind_.victim, static_cast<int>(kind_.argument));
    // Until it is stopped, dead or gone.
    for (std::string state = "R"; !state.empty() && state != "T" && state != "Z";) {
      std::string pid;
      std::string name;
      state.clear();
      std::ifstream("/proc/" + std::to_string(kind_.victim) + "/stat") >> pid >> name >> state;
    }
  }

  std::mutex mutex_;
  std::int64_t chunks_ = 0;
  std::int64_t strikes_at_ = 0;
  Kind kind_;
  std::function<void(const Error&)> fail_link_;
};

}  // namespace kvlane::test
