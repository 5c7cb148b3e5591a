// One simulated link, with the real channel of each end on it, and a simulated copier for each.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "tests/simulation/host.h"

namespace kvlane::simulation {

inline constexpr Ms kLongestDelay = 150;

// In percent of messages or chunks. Each run has its own, and many are 0.
struct Rates {
  std::int64_t delay, reorder, repeat, lose, damage;
};

// What its connection decides for a wire.
struct Weather {
  Rates rates;
  std::function<bool(std::int64_t rate)> strikes;
  std::function<Ms()> arrival;  // Of what is sent now.
  std::function<bool(std::int64_t card)> is_cut;
};

class Wire {
 public:
  enum Role : std::uint8_t { decode, prefill };

  Wire(Schedule& schedule, Weather weather, Host& decode_host, Host& prefill_host);

  // The node's actions, at that end.
  void carry_out(Role role, const protocol::OpenLink& command);
  void carry_out(Role role, const protocol::ConnectLink& command);
  void carry_out(Role role, const protocol::CloseLink& command);
  void wake(Role role);

  [[nodiscard]] bool is_in_use() const { return !ends_[decode].gone && !ends_[prefill].gone; }
  // Nothing passes any more. Each end notices, or doesn't.
  void sever();
  // If it is dead and an agent of the first release is at one end, since none of those probes an
  // idle link or replaces one.
  void report_lasting_silence();

 private:
  class Sender;
  class Receiver;
  class SlowCopier;
  template <class Interface>
  class Link;

  struct Chunk {
    transport::Label label;
    Bytes bytes;
  };

  // It lends the slots of its end, and outlives them.
  struct End final : transport::Slot::Lender {
    End(Wire& owner, Host& on) : wire(owner), host(on) {}

    transport::Slot lend(Bytes bytes);
    void take_back(std::uint32_t index) override;

    Wire& wire;
    Host& host;
    std::optional<protocol::LinkId> link;  // Once it is open.
    bool gone = false;
    bool failed = false;
    transport::LinkEvents events;
    std::map<std::uint32_t, Bytes> slots;
    std::uint32_t last_slot = 0;
    std::unique_ptr<Channel> channel;
  };

  struct Read {
    transport::Read read;
    protocol::Serial request;
  };

  // On that end's host, unless the end is gone by then.
  void happen(Ms time, End& end, std::function<void()> event);
  void attach();
  void pump(End& end);
  void fail(End& end);
  void send(Chunk chunk);
  void begin_read(transport::Read read);
  void end_read(std::int64_t id, Ms time, const Result<>& outcome);
  [[nodiscard]] bool is_cut() const { return card_ && weather_.is_cut(*card_); }
  [[nodiscard]] bool loses() const;
  bool strikes(std::int64_t Rates::* rate) const { return weather_.strikes(weather_.rates.*rate); }

  Schedule& schedule_;
  Weather weather_;
  std::int64_t chunk_bytes_;
  int credits_ = 4;
  bool heals_ = false;
  bool mappable_ = false;
  bool forbidden_ = false;
  bool severed_ = false;
  bool has_repeated_ = false;
  bool attached_ = false;
  std::optional<std::int64_t> card_;  // Unless both ends are on one host.
  std::string route_;
  std::map<std::int64_t, Read> reads_;  // In flight.
  std::int64_t last_read_ = 0;
  std::array<End, 2> ends_;
};

}  // namespace kvlane::simulation
