// The fixture that holds every library in the build to transport.h, on all that can carry a link.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <mutex>
#include <set>

#include <gmock/gmock.h>

#include "tests/support/results.h"
#include "transport/transport.h"

namespace kvlane::test {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using transport::kSlotBytes;
using transport::kWindowSlots;
using transport::Transport;
using Clock = std::chrono::steady_clock;

struct Carrier {
  std::string name;
  std::string reported;  // A pattern for Link::route.
  std::string library;
  std::string provider{};
  bool shared_memory = true;
  bool ring = false;
  bool sleeps = true;
  bool strict = false;  // One of strict_provider.h.
};

inline std::ostream& operator<<(std::ostream& out, const Carrier& carrier) {
  return out << carrier.name;
}

// Chunk number n holds n, and then bytes that follow from it.
inline void write_chunk(std::uint32_t number, std::span<std::byte> chunk) {
  for (std::size_t i = 0; i < chunk.size(); ++i) {
    chunk[i] = static_cast<std::byte>(i < 4 ? number >> (8 * i) : number * 131UL + i + (i >> 8));
  }
}

// Both ends of a link, and what has passed through it.
struct Pair {
  Pair(Transport& from, Transport& to, const transport::LinkTerms& terms) {
    const auto on_failure = [this](const Error& error) { failures.push_back(error); };
    sender = must(from.open_sender(terms, {.on_failure = on_failure}));
    receiver = must(to.open_receiver(
        terms, {.on_chunk = [this](auto chunk) { check(chunk); }, .on_failure = on_failure}));
  }

  void connect() const {
    must(sender->connect(receiver->address()));
    must(receiver->connect(sender->address()));
  }

  bool try_send(std::size_t bytes) {
    return sender->try_send([&](const transport::Slot& slot) {
      EXPECT_EQ(slot.bytes.size(), kSlotBytes);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(slot.bytes.data()) % 64, 0U);
      write_chunk(static_cast<std::uint32_t>(lengths.size()), slot.bytes.first(bytes));
      const std::scoped_lock lock(mutex);
      lengths.push_back(bytes);
      return bytes;
    });
  }

  void check(std::span<const std::byte> chunk) {
    std::uint32_t number = 0;
    std::memcpy(&number, chunk.data(), sizeof number);
    const std::scoped_lock lock(mutex);
    std::vector<std::byte> expected(lengths.at(number));
    write_chunk(number, expected);
    EXPECT_TRUE(std::ranges::equal(chunk, expected)) << "chunk " << number;
    EXPECT_TRUE(received.insert(number).second) << "chunk " << number << " came twice";
  }

  std::unique_ptr<transport::Sender> sender;
  std::unique_ptr<transport::Receiver> receiver;
  std::mutex mutex;  // For the test whose ends are on two threads.
  std::vector<std::size_t> lengths;
  std::set<std::uint32_t> received;
  std::vector<Error> failures;
};

class Conformance : public testing::TestWithParam<Carrier> {
 protected:
  static transport::LinkTerms terms() { return {GetParam().library, GetParam().ring}; }
  static std::unique_ptr<Transport> make_transport(transport::Options options = {});

  // Runs both transports until `done`.
  [[nodiscard]] bool run_until(const std::function<bool()>& done,
                               Clock::duration limit = 30s) const {
    const auto deadline = Clock::now() + limit;
    while (!done()) {
      if (Clock::now() > deadline) return false;
      a_->progress(false);
      b_->progress(false);
    }
    return true;
  }

  [[nodiscard]] bool deliver(Pair& pair, std::size_t chunks, std::size_t bytes = kSlotBytes) const {
    const std::size_t total = pair.lengths.size() + chunks;
    return run_until([&] {
      if (pair.lengths.size() < total) pair.try_send(bytes);
      return pair.received.size() == total;
    });
  }

  // Sends until nothing more fits, while the receiver's transport stands still.
  void fill_window(Pair& pair) const {
    for (const auto end = Clock::now() + 100ms; Clock::now() < end;) {
      pair.try_send(kSlotBytes);
      a_->progress(false);
    }
  }

  std::unique_ptr<Transport> a_ = make_transport();
  std::unique_ptr<Transport> b_ = make_transport();
};

}  // namespace kvlane::test
