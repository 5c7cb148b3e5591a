// The fixture that holds every library in the build to transport.h, on all that can carry a link.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <mutex>
#include <set>

#include <gmock/gmock.h>

#include "core/error.h"
#include "tests/support/results.h"
#include "tests/support/routes.h"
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
  bool plain = false;
  std::string device{};  // An RDMA card.
  bool keyless = false;  // Its receiver gets no key to the slots.
};

inline std::ostream& operator<<(std::ostream& out, const Carrier& carrier) {
  return out << carrier.name;
}

// Bytes that follow from the number.
inline void write_chunk(std::uint32_t number, std::span<std::byte> chunk) {
  for (std::size_t i = 0; i < chunk.size(); ++i)
    chunk[i] = static_cast<std::byte>(number * 131UL + i + (i >> 8));
}

inline void progress(Transport& transport) { transport.setup_loop().progress(/*may_sleep=*/false); }

// Both ends of a link, and what has passed through it. Each end joins its set-up loop.
struct Pair {
  Pair(Transport& from, Transport& to, const transport::LinkTerms& terms)
      : sender(must(from.open_sender(terms))),
        receiver(must(to.open_receiver(terms))),
        loops{&from.setup_loop(), &to.setup_loop()} {
    const auto on_failure = [this](const Error& error) { failures.push_back(error); };
    sender->listen({.on_failure = on_failure});
    receiver->listen({.on_chunk = [this](auto slot) { check(slot); },
                      .on_ready = [this] { ++readies; },
                      .on_failure = on_failure});
  }

  Result<> connect_sender(std::string_view address) const {
    KVLANE_TRY(sender->connect(address));
    sender->start(*loops[0]);
    return {};
  }
  Result<> connect_receiver(std::string_view address) const {
    KVLANE_TRY(receiver->connect(address));
    receiver->start(*loops[1]);
    return {};
  }
  void connect() const {
    must(connect_sender(receiver->address()));
    must(connect_receiver(sender->address()));
  }

  // At most so many bytes. The label holds the chunk's number.
  void submit(transport::Slot slot, std::size_t bytes) {
    EXPECT_GE(slot.bytes.size(), kSlotBytes - sizeof slot.label);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(slot.bytes.data()) % 64, 0U);
    slot.shrink(std::min(bytes, slot.bytes.size()));
    const auto number = static_cast<std::uint32_t>(lengths.size());
    std::memcpy(slot.label.data(), &number, sizeof number);
    write_chunk(number, slot.bytes);
    {
      const std::scoped_lock lock(mutex);
      lengths.push_back(slot.bytes.size());
    }
    sender->submit(std::move(slot));
  }

  bool try_send(std::size_t bytes) {
    auto slot = sender->take();
    if (slot) submit(std::move(*slot), bytes);
    return slot.has_value();
  }

  void check(const transport::Slot& slot) {
    std::uint32_t number = 0;
    std::memcpy(&number, slot.label.data(), sizeof number);
    const std::scoped_lock lock(mutex);
    std::vector<std::byte> expected(lengths.at(number));
    write_chunk(number, expected);
    EXPECT_TRUE(std::ranges::equal(slot.bytes, expected)) << "chunk " << number;
    EXPECT_TRUE(received.insert(number).second) << "chunk " << number << " came twice";
  }

  std::unique_ptr<transport::Sender> sender;
  std::unique_ptr<transport::Receiver> receiver;
  std::array<transport::Loop*, 2> loops;
  std::mutex mutex;  // For the test whose ends are on two threads.
  std::vector<std::size_t> lengths;
  std::set<std::uint32_t> received;
  std::vector<Error> failures;
  int readies = 0;
};

class Conformance : public testing::TestWithParam<Carrier> {
 protected:
  static transport::LinkTerms terms() {
    return {.library = GetParam().library, .same_host = GetParam().ring, .plain = GetParam().plain};
  }
  static std::unique_ptr<Transport> make_transport(
      transport::Options options = {.staging_bytes = transport::kMinStagingBytes});

  // Runs both transports until `done`.
  [[nodiscard]] bool run_until(const std::function<bool()>& done,
                               Clock::duration limit = 30s) const {
    const auto deadline = Clock::now() + limit * slowdown();
    while (!done()) {
      if (Clock::now() > deadline) return false;
      progress(*a_);
      progress(*b_);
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
      progress(*a_);
    }
  }

  std::unique_ptr<Transport> a_ = make_transport();
  std::unique_ptr<Transport> b_ = make_transport();
};

}  // namespace kvlane::test
