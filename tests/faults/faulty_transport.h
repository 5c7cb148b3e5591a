// A real transport, with a fault that strikes at a chosen chunk.
#pragma once

#include <chrono>
#include <csignal>
#include <cstdint>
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
  // On either side: "signal" raises the signal `argument`. On the receiver also:
  //   "flip"    a bit of the byte `argument`      "cut"   to `argument` bytes
  //   "repeat", "lose"                            "fail"  the link reports a failure
  //   "mute"    the link loses all from there on  "slow"  each chunk from there on takes so many ms
  struct Kind {
    std::string name;
    std::int64_t argument = 0;
  };

  // Counted from 1, and from now.
  void arm(std::int64_t chunk, Kind kind) {
    const std::scoped_lock lock(mutex_);
    strikes_at_ = chunks_ + chunk;
    kind_ = std::move(kind);
  }

  // What befalls the next chunk.
  Kind next() {
    const std::scoped_lock lock(mutex_);
    ++chunks_;
    const bool strikes = chunks_ == strikes_at_ || (kind_.name == "slow" && chunks_ > strikes_at_);
    if (strikes && kind_.name == "signal") std::raise(static_cast<int>(kind_.argument));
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

 private:
  std::mutex mutex_;
  std::int64_t chunks_ = 0;
  std::int64_t strikes_at_ = 0;
  Kind kind_;
};

class FaultyTransport final : public transport::Transport {
 public:
  FaultyTransport(std::unique_ptr<Transport> real, Fault& fault)
      : real_(std::move(real)), fault_(fault) {}

  Result<std::unique_ptr<transport::Link>> open_receiver(
      const transport::LinkEvents& events) override {
    transport::LinkEvents faulty = events;
    faulty.on_chunk = [this, events, muted = false](std::span<const std::byte> chunk) mutable {
      const auto [kind, argument] = fault_.next();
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
    return real_->open_receiver(faulty);
  }

  Result<std::unique_ptr<transport::Sender>> open_sender(
      std::string_view locality, const transport::LinkEvents& events) override {
    auto sender = real_->open_sender(locality, events);
    if (!sender) return sender;
    return std::make_unique<Sender>(std::move(*sender), fault_);
  }

  [[nodiscard]] std::string_view name() const override { return real_->name(); }
  [[nodiscard]] const std::string& locality() const override { return real_->locality(); }
  void progress(bool may_sleep) override { real_->progress(may_sleep); }
  void wake() override { real_->wake(); }
  [[nodiscard]] std::size_t staging_bytes() const override { return real_->staging_bytes(); }

 private:
  // Its fault strikes once a chunk has been handed to the transport.
  class Sender final : public transport::Sender {
   public:
    Sender(std::unique_ptr<transport::Sender> real, Fault& fault)
        : real_(std::move(real)), fault_(fault) {}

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
    [[nodiscard]] std::string address() const override { return real_->address(); }
    Result<> connect(std::string_view peer) override { return real_->connect(peer); }
    [[nodiscard]] const std::string& route() const override { return real_->route(); }

   private:
    std::unique_ptr<transport::Sender> real_;
    Fault& fault_;
  };

  std::unique_ptr<Transport> real_;
  Fault& fault_;
};

}  // namespace kvlane::test
