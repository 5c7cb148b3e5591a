// A real transport, with a fault that strikes at a chosen chunk or read.
#pragma once

#include <chrono>
#include <csignal>
#include <cstdint>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "transport/transport.h"

namespace kvlane::test {

class Fault {
 public:
  // On either side: "signal" sends the signal `argument` to this process, or else to `victim`. On
  // the receiver also, though the first three never befall a read:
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

  // What befalls the next chunk.
  Kind next() {
    const std::scoped_lock lock(mutex_);
    ++chunks_;
    const bool strikes = chunks_ == strikes_at_ || (kind_.name == "slow" && chunks_ > strikes_at_);
    if (strikes && kind_.name == "signal") signal();
    return strikes ? kind_ : Kind();
  }

  [[nodiscard]] std::int64_t chunks() {
    const std::scoped_lock lock(mutex_);
    return chunks_;
  }

  // If set, senders claim to read a GPU's memory, and this sends such a chunk on the real link.
  std::function<bool(transport::Sender&, std::span<const std::byte>,
                     const std::shared_ptr<const void>&)>
      from_device;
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
};

class FaultyTransport final : public transport::Transport {
 public:
  FaultyTransport(std::unique_ptr<Transport> real, Fault& fault)
      : real_(std::move(real)), fault_(fault) {}
  FaultyTransport(const FaultyTransport&) = delete;
  FaultyTransport& operator=(const FaultyTransport&) = delete;
  ~FaultyTransport() override { fault_.on_close(); }

  Result<std::unique_ptr<transport::Receiver>> open_receiver(
      const transport::LinkTerms& terms, const transport::LinkEvents& events) override {
    transport::LinkEvents faulty = events;
    faulty.on_chunk = [this, events, muted = false](std::span<const std::byte> chunk) mutable {
      const auto [kind, argument, victim] = fault_.next();
      muted |= kind == "mute" || kind == "fail";
      if (kind == "fail") events.on_failure({ErrorKind::peer_lost, "the link was dropped"});
      if (muted || kind == "lose") return;
      if (kind == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(argument));
      if (kind == "repeat") events.on_chunk(chunk);
      if (kind != "flip") return events.on_chunk(kind == "cut" ? chunk.first(argument) : chunk);
      std::vector<std::byte> damaged(chunk.begin(), chunk.end());
      damaged.at(argument) ^= std::byte{0x10};
      events.on_chunk(damaged);
    };
    auto receiver = real_->open_receiver(terms, faulty);
    if (!receiver) return receiver;
    return std::make_unique<Receiver>(std::move(*receiver), fault_, events);
  }

  Result<std::unique_ptr<transport::Sender>> open_sender(
      const transport::LinkTerms& terms, const transport::LinkEvents& events) override {
    auto sender = real_->open_sender(terms, events);
    if (!sender) return sender;
    return std::make_unique<Sender>(std::move(*sender), fault_);
  }

  [[nodiscard]] std::vector<std::string> libraries() const override { return real_->libraries(); }
  [[nodiscard]] const std::string& locality() const override { return real_->locality(); }
  void progress(bool may_sleep) override { real_->progress(may_sleep); }
  void wake() override { real_->wake(); }
  [[nodiscard]] std::size_t staging_bytes() const override { return real_->staging_bytes(); }

 private:
  template <class Interface>
  class End : public Interface {
   public:
    End(std::unique_ptr<Interface> real, Fault& fault) : real_(std::move(real)), fault_(fault) {}

    [[nodiscard]] std::string address() const override { return real_->address(); }
    Result<> connect(std::string_view peer) override {
      fault_.before_connecting();
      return real_->connect(peer);
    }
    [[nodiscard]] const std::string& route() const override { return real_->route(); }

   protected:
    std::unique_ptr<Interface> real_;
    Fault& fault_;
  };

  // Its fault strikes once a chunk has been handed to the transport.
  class Sender final : public End<transport::Sender> {
   public:
    using End::End;

    bool try_send(const std::function<std::size_t(const transport::Slot&)>& fill) override {
      const bool sent = real_->try_send(fill);
      if (sent) fault_.next();
      return sent;
    }
    [[nodiscard]] bool reads_device_memory() const override { return !!fault_.from_device; }
    bool try_send_from_device(std::span<const std::byte> chunk,
                              const std::shared_ptr<const void>& keep) override {
      return fault_.from_device(*real_, chunk, keep);
    }
  };

  // Its reads are as long as chunks, and its fault strikes as one ends. A lost read ends with the
  // link.
  class Receiver final : public End<transport::Receiver> {
   public:
    Receiver(std::unique_ptr<transport::Receiver> real, Fault& fault, transport::LinkEvents events)
        : End(std::move(real), fault), events_(std::move(events)) {}
    Receiver(const Receiver&) = delete;
    Receiver& operator=(const Receiver&) = delete;
    ~Receiver() override {
      for (const Done& done : lost_) done(Error{ErrorKind::peer_lost, "the link was closed"});
    }

    Result<transport::PeerPool> open_pool() override { return real_->open_pool(); }

    bool try_read(const std::function<std::optional<transport::Read>(std::size_t)>& next) override {
      return real_->try_read([&](std::size_t /*room*/) {
        auto read = next(transport::kSlotBytes - 64);
        if (!read) return read;
        read->done = [this, alive = std::weak_ptr(alive_), done = read->done](const auto& outcome) {
          alive.expired() || !outcome ? done(outcome) : strike(done);
        };
        return read;
      });
    }

   private:
    using Done = std::function<void(const Result<>&)>;

    void strike(const Done& done) {
      const auto [kind, argument, victim] = fault_.next();
      muted_ |= kind == "mute" || kind == "fail";
      if (kind == "fail") events_.on_failure({ErrorKind::peer_lost, "the link was dropped"});
      if (kind == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(argument));
      muted_ || kind == "lose" ? lost_.push_back(done) : done({});
    }

    transport::LinkEvents events_;
    std::shared_ptr<bool> alive_ = std::make_shared<bool>();
    bool muted_ = false;
    std::vector<Done> lost_;
  };

  std::unique_ptr<Transport> real_;
  Fault& fault_;
};

}  // namespace kvlane::test
