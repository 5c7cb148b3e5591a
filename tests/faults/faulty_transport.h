// An agent whose real transport and copier pass through a Fault.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "agent/agent_core.h"
#include "core/error.h"
#include "device/work.h"
#include "tests/faults/fault.h"

namespace kvlane::test {

// Its chunks and reads are no longer than those between two CPUs, so that all routes count alike.
class FaultyTransport final : public transport::Transport {
 public:
  FaultyTransport(std::unique_ptr<Transport> real, Fault& fault, Gpu* gpu)
      : real_(std::move(real)), fault_(fault), gpu_(gpu) {}
  FaultyTransport(const FaultyTransport&) = delete;
  FaultyTransport& operator=(const FaultyTransport&) = delete;
  ~FaultyTransport() override { fault_.on_close(); }

  Result<std::unique_ptr<transport::Receiver>> open_receiver(
      const transport::LinkTerms& terms) override {
    auto receiver = real_->open_receiver(terms);
    if (!receiver) return receiver;
    return std::make_unique<Receiver>(std::move(*receiver), fault_, gpu_);
  }

  Result<std::unique_ptr<transport::Sender>> open_sender(
      const transport::LinkTerms& terms) override {
    auto sender = real_->open_sender(terms);
    if (!sender) return sender;
    return std::make_unique<Sender>(std::move(*sender), fault_);
  }

  [[nodiscard]] std::vector<std::string> libraries() const override { return real_->libraries(); }
  [[nodiscard]] const std::string& locality() const override { return real_->locality(); }
  [[nodiscard]] const std::vector<transport::Card>& cards() const override {
    return real_->cards();
  }
  [[nodiscard]] std::size_t slot_bytes() const override { return real_->slot_bytes(); }
  [[nodiscard]] std::size_t window() const override { return real_->window(); }
  [[nodiscard]] std::size_t staging_bytes() const override { return real_->staging_bytes(); }
  transport::Loop& setup_loop() override { return real_->setup_loop(); }

 private:
  static constexpr std::size_t kLabelBytes = sizeof(transport::Label);
  static constexpr std::size_t kDataBytes = transport::kSlotBytes - kLabelBytes;

  template <class Interface>
  class End : public Interface {
   public:
    End(std::unique_ptr<Interface> real, Fault& fault) : real_(std::move(real)), fault_(fault) {}

    [[nodiscard]] std::string address() const override { return real_->address(); }
    Result<> connect(std::string_view peer) override {
      fault_.on_connect();
      fault_.before_connecting();
      return real_->connect(peer);
    }
    void listen(transport::LinkEvents events) override { real_->listen(std::move(events)); }
    void start(transport::Loop& loop) override { real_->start(loop); }
    void stop() override { real_->stop(); }
    [[nodiscard]] const std::string& route() const override { return real_->route(); }

   protected:
    std::unique_ptr<Interface> real_;
    Fault& fault_;
  };

  // Its fault strikes once a chunk has been handed to the transport.
  class Sender final : public End<transport::Sender> {
   public:
    using End::End;

    std::optional<transport::Slot> take() override {
      auto slot = real_->take();
      if (slot) slot->shrink(kDataBytes);
      return slot;
    }
    void submit(transport::Slot slot) override {
      real_->submit(std::move(slot));
      fault_.on_submit();
      fault_.next();
    }
  };

  // A read's fault strikes as it ends. A lost read ends with the link.
  class Receiver final : public End<transport::Receiver> {
   public:
    Receiver(std::unique_ptr<transport::Receiver> real, Fault& fault, Gpu* gpu)
        : End(std::move(real), fault), gpu_(gpu) {}
    Receiver(const Receiver&) = delete;
    Receiver& operator=(const Receiver&) = delete;
    ~Receiver() override {
      for (const Done& done : lost_) done(Error{ErrorKind::peer_lost, "the link was closed"});
    }

    void listen(transport::LinkEvents events) override {
      events_ = events;
      events.on_chunk = [this](transport::Slot slot) { deliver(std::move(slot)); };
      real_->listen(std::move(events));
    }
    void start(transport::Loop& loop) override {
      fault_.fail_link_with(events_.on_failure);
      real_->start(loop);
    }

    Result<transport::PeerPool> open_pool() override {
      auto pool = real_->open_pool();
      if (pool) pool->piece_bytes = kDataBytes;
      return pool;
    }

    [[nodiscard]] bool can_read() const override { return real_->can_read(); }
    void read(transport::Read read) override {
      read.done = [this, alive = std::weak_ptr(alive_), done = read.done](const auto& outcome) {
        if (alive.expired() || !outcome) return done(outcome);
        if (strike().name == "lose" || muted_) return lost_.push_back(done);
        done({});
      };
      real_->read(std::move(read));
    }

   private:
    using Done = std::function<void(const Result<>&)>;

    Fault::Kind strike() {
      Fault::Kind kind = fault_.next(events_.on_failure);
      muted_ |= kind.name == "mute" || kind.name == "fail";
      return kind;
    }

    void deliver(transport::Slot slot) {
      const auto [kind, argument, victim] = strike();
      if (muted_ || kind == "lose") return;
      const std::size_t at = argument;
      std::vector<std::byte> damaged;
      if (kind == "cut") slot.bytes = slot.bytes.first(std::max(at, kLabelBytes) - kLabelBytes);
      if (kind == "flip" && at < kLabelBytes) slot.label.at(at) ^= std::byte{0x10};
      if (kind == "flip" && at >= kLabelBytes) flip(slot, at - kLabelBytes, damaged);
      transport::Slot twin;
      std::tie(twin.bytes, twin.memory, twin.label) = std::tie(slot.bytes, slot.memory, slot.label);
      events_.on_chunk(std::move(slot));
      if (kind == "repeat") events_.on_chunk(std::move(twin));
    }

    // The host's ring can't be written from here, so without a GPU a copy stands in for the slot.
    void flip(transport::Slot& slot, std::size_t at, std::vector<std::byte>& copy) const {
      if (gpu_ == nullptr) {
        copy.assign(slot.bytes.begin(), slot.bytes.end());
        copy.at(at) ^= std::byte{0x10};
        slot.bytes = copy;
        return;
      }
      std::byte value{};
      KVLANE_ASSERT(download(*gpu_, &slot.bytes[at], {&value, 1}));
      value ^= std::byte{0x10};
      KVLANE_ASSERT(upload(*gpu_, {&value, 1}, &slot.bytes[at]));
    }

    Gpu* gpu_;
    transport::LinkEvents events_;
    std::shared_ptr<bool> alive_ = std::make_shared<bool>();
    bool muted_ = false;
    std::vector<Done> lost_;
  };

  std::unique_ptr<Transport> real_;
  Fault& fault_;
  Gpu* gpu_;
};

// Its fault strikes as a copy from a mapping ends.
class FaultyCopier final : public Copier {
 public:
  FaultyCopier(std::shared_ptr<Copier> real, Fault& fault)
      : real_(std::move(real)), fault_(fault) {}

  void start(const Copy& copy, Done done) override {
    if (copy.source == nullptr) return real_->start(copy, std::move(done));
    real_->start(copy, [&fault = fault_, done = std::move(done)](const Result<Checksum>& sum) {
      fault.next();
      done(sum);
    });
  }

 private:
  std::shared_ptr<Copier> real_;
  Fault& fault_;
};

inline Result<std::shared_ptr<AgentCore>> make_faulty_agent(LocalCache cache,
                                                            const AgentOptions& options,
                                                            Fault& fault) {
  return AgentCore::create(
      std::make_shared<const LocalCache>(std::move(cache)), options,
      [&](const transport::Options& settings) -> Result<std::unique_ptr<transport::Transport>> {
        KVLANE_ASSIGN(auto real, transport::create(options.transport, settings));
        return std::make_unique<FaultyTransport>(std::move(real), fault, settings.gpu);
      },
      [&fault](std::shared_ptr<Copier> real) {
        return std::make_shared<FaultyCopier>(std::move(real), fault);
      });
}

}  // namespace kvlane::test
