// A test's handle on an agent in another process, and the fixture that starts them.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <string_view>

#include <gmock/gmock.h>

#include "core/descriptor.h"
#include "kvlane/agent.h"
#include "tests/support/results.h"
#include "tests/support/routes.h"

namespace kvlane::test {

inline constexpr std::int64_t kLastChunk = 17;   // Of every request.
inline constexpr std::int64_t kConnecting = -1;  // A moment before the first chunk.

struct Offered {
  std::uint64_t prompt = 0;
  std::string ticket;
};

// It has room for three requests at once, in the slots 0 to 2. Answers are "ok" or "kind: message".
class Peer {
 public:
  Peer();
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

  // Returns the address.
  std::string start(const Route& route, const AgentOptions& options);
  Offered offer(int slot = 0);
  void pull(const Offered& offered, int slot = 0, double timeout_seconds = 3600);
  // If the request has ended, it checks the bytes and frees the blocks.
  std::string wait(int slot = 0, double seconds = kPatience);
  // Slot 0 as a tensor. The puller answers nothing else until its pull has ended.
  Offered offer_weights(int readers = 1);
  void pull_weights(const Offered& offered);
  std::string wait_for_weights() { return listen("pull_weights"); }
  // That nothing is pinned, and that nothing has written to a free block.
  std::string idle() { return ask("idle"); }
  // See faulty_transport.h.
  void fault(std::int64_t chunk, std::string_view kind, std::int64_t argument = 0,
             pid_t victim = 0);
  // Until that many have passed in all. It throws if they don't come.
  void await_chunks(std::int64_t count);
  // The others: "cancel SLOT", "close", "free" (the cache, after close), "chunks", "route"
  // (of the last pull), "descriptors SPARE", "reset" (its TCP connections), "isolate" (into a
  // network namespace of its own) and "run COMMAND".
  std::string ask(const std::string& line);

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] bool dead() const { return reaped_; }
  void signal(int number);
  // Until it has stopped or died.
  void freeze(bool frozen);
  void await_signal();
  // As a program that just returns. Whether it did so cleanly.
  bool exit();

 private:
  void tell(const std::string& line);
  std::string listen(const std::string& line);  // For the answer to that.

  Descriptor socket_;
  pid_t pid_ = 0;
  bool reaped_ = false;
  int status_ = 0;
};

// On every route. No test may leave shared memory behind.
class Faults : public testing::TestWithParam<Route> {
 protected:
  // So long that they can't be why a request ends.
  static AgentOptions patient() { return {.lease_seconds = 3600, .peer_timeout_seconds = 3600}; }

  Peer& spawn();
  Peer& add(const AgentOptions& options = patient());
  static testing::AssertionResult hands_off(Peer& prefill, Peer& decode, int slot = 0);
  // `seconds`, or more if a slow machine needs that for two agents' first hand-off.
  double enough_to_meet(double seconds, std::int64_t lanes = 1);
  // Prefill gets the signal at that chunk of the next transfer, or with 0 now.
  static void strike(Peer& prefill, Peer& decode, int signal, std::int64_t chunk);

  void SetUp() override;
  void TearDown() override;

 private:
  std::deque<Peer> peers_;
  std::set<std::string> shared_files_;
};

}  // namespace kvlane::test
