#include "tests/simulation/wire.h"

#include <bit>
#include <cstring>

#include "agent/channel/source.h"

namespace kvlane::simulation {

template <class Interface>
class Wire::Link : public Interface {
 public:
  explicit Link(End& end) : end_(end), wire_(end.wire) {}

  [[nodiscard]] std::string address() const override { return "link"; }
  Result<> connect(std::string_view /*address*/) override { return {}; }
  void listen(transport::LinkEvents events) override { end_.events = std::move(events); }
  void start(transport::Loop& /*loop*/) override {}
  void stop() override {}
  [[nodiscard]] const std::string& route() const override { return wire_.route_; }

 protected:
  End& end_;
  Wire& wire_;
};

class Wire::Sender final : public Link<transport::Sender> {
 public:
  using Link::Link;

  std::optional<transport::Slot> take() override {
    if (end_.failed || !wire_.attached_ || wire_.credits_ <= 0) return std::nullopt;
    --wire_.credits_;
    return end_.lend(Bytes(wire_.chunk_bytes_));
  }

  void submit(transport::Slot slot) override {
    Chunk chunk{slot.label, {slot.bytes.begin(), slot.bytes.end()}};
    end_.slots.erase(slot.release());
    if (wire_.strikes(&Rates::repeat)) {
      wire_.has_repeated_ = true;
      wire_.send(chunk);
    }
    wire_.send(std::move(chunk));
  }
};

class Wire::Receiver final : public Link<transport::Receiver> {
 public:
  using Link::Link;

  Result<transport::PeerPool> open_pool() override {
    if (wire_.forbidden_) return Error{ErrorKind::denied, "forbidden"};
    transport::PeerPool pool{.mapped = wire_.mappable_,
                             .route = wire_.mappable_ ? "mapped" : wire_.route_ + " direct",
                             .piece_bytes = static_cast<std::size_t>(wire_.chunk_bytes_)};
    for (const auto& [bytes, owner, shared] : regions_of(wire_.ends_[prefill].host.cache()))
      pool.regions.push_back(
          {std::bit_cast<std::uintptr_t>(bytes.data()), bytes.size(), bytes.data()});
    return pool;
  }

  [[nodiscard]] bool can_read() const override { return !end_.failed && wire_.reads_.size() < 4; }
  void read(transport::Read read) override { wire_.begin_read(std::move(read)); }
};

// The real copier of the host does the work. With a GPU that happens later, in any order, and may
// fail midway.
class Wire::SlowCopier final : public Copier {
 public:
  explicit SlowCopier(End& end) : end_(end), real_(make_host_copier(end.host.cache())) {}

  void start(const Copy& copy, Done done) override {
    Wire& wire = end_.wire;
    Host& host = end_.host;
    host.begin_copy(copy.permit->request);
    auto finish = [&wire, &end = end_, real = real_, copy, done = std::move(done)] {
      const auto landed = [&](const Result<Checksum>& sum) {
        end.host.end_copy(copy.permit->request);
        const bool fails = end.host.has_gpu() && wire.strikes(&Rates::damage);
        done(fails ? Error{ErrorKind::io, "the GPU failed"} : sum);
      };
      const protocol::Permit& permit = *copy.permit;
      if (!permit.parcel) return real->start(copy, landed);
      landed(permit.parcel->move(permit.range.offset, copy.chunk, copy.seed));
    };
    if (!host.has_gpu() && wire.schedule_.percent(50)) return finish();
    const Ms time = wire.schedule_.between(0, wire.strikes(&Rates::delay) ? kLongestDelay : 2);
    wire.schedule_.after(time, [&wire, &end = end_, finish = std::move(finish)]() mutable {
      end.host.run([&wire, &end, finish = std::move(finish)] {
        finish();
        wire.pump(end);
      });
    });
  }

 private:
  End& end_;
  std::shared_ptr<Copier> real_;
};

transport::Slot Wire::End::lend(Bytes bytes) {
  Bytes& kept = slots[++last_slot] = std::move(bytes);
  return {*this, last_slot, kept, transport::Memory::host};
}

// Whatever reads a slot after this finds that its bytes are gone.
void Wire::End::take_back(std::uint32_t index) {
  slots.erase(index);
  if (host.dead()) return;  // Only the end of the run frees its slots.
  ++wire.credits_;
  End& sender = wire.ends_[prefill];
  if (this != &sender) wire.happen(wire.schedule_.now(), sender, [&] { wire.pump(sender); });
}

Wire::Wire(Schedule& schedule, Weather weather, Host& decode_host, Host& prefill_host)
    : schedule_(schedule),
      weather_(std::move(weather)),
      chunk_bytes_(schedule.between(24, 200)),
      ends_{End(*this, decode_host), End(*this, prefill_host)} {}

void Wire::happen(Ms time, End& end, std::function<void()> event) {
  schedule_.at(time, [&end, event = std::move(event)]() mutable {
    end.host.run([&end, event = std::move(event)] {
      if (!end.gone) event();
    });
  });
}

void Wire::carry_out(Role role, const protocol::OpenLink& command) {
  End& end = ends_.at(role);
  heals_ = command.terms.heals;
  mappable_ = command.terms.map;
  forbidden_ = (command.link.epoch == 0 && schedule_.percent(5)) || strikes(&Rates::damage);
  if (!command.terms.same_host) card_ = command.link.index % command.terms.cards;
  route_ = command.link.index == 0 ? "link first" : "link other";
  happen(schedule_.now() + schedule_.between(0, 2), end, [this, &end, link = command.link] {
    if (strikes(&Rates::damage)) return end.host.link_failed(link, {ErrorKind::peer_lost, "open"});
    if (is_cut()) return end.host.link_failed(link, {ErrorKind::io, "the card is down"});
    end.link = link;
    end.host.step([&](protocol::Node& node, protocol::Time) { node.link_opened(link, "link"); });
  });
}

// Late enough to come after `open`.
void Wire::carry_out(Role role, const protocol::ConnectLink& command) {
  End& end = ends_.at(role);
  happen(schedule_.now() + schedule_.between(2, 4), end, [this, role, &end, command] {
    if (!end.link) return;
    LinkEnd link = std::make_unique<Receiver>(end);
    if (role == prefill) link = std::make_unique<Sender>(end);
    const auto make_meter = [](const std::string& /*route*/, bool /*sender*/) {
      return [](std::int64_t /*bytes*/) {};
    };
    end.channel = open_channel({command.link, end.host.cache(), end.host,
                                std::make_shared<SlowCopier>(end), make_meter},
                               std::move(link), command)
                      .value();
    happen(schedule_.now(), end, [this, &end] { pump(end); });
    if (ends_[decode].channel && ends_[prefill].channel && !loses()) attach();
  });
}

void Wire::attach() {
  attached_ = true;
  happen(weather_.arrival(), ends_[prefill], [this] { pump(ends_[prefill]); });
  happen(weather_.arrival(), ends_[decode], [this] { ends_[decode].events.on_ready(); });
}

// Decode finds a silent loss by counting chunks, which a repeated chunk would make up for. No real
// link both repeats and falls silent, so one that has repeated reports its end.
void Wire::sever() {
  severed_ = true;
  for (End& end : ends_) {
    if (has_repeated_ || schedule_.percent(50)) fail(end);
  }
}

void Wire::report_lasting_silence() {
  if (!heals_ && (severed_ || !attached_)) fail(ends_[decode]);
}

void Wire::wake(Role role) {
  End& end = ends_.at(role);
  happen(schedule_.now(), end, [this, &end] {
    if (end.channel) end.channel->wake();
    pump(end);
  });
}

// As a lane does.
void Wire::pump(End& end) {
  while (end.channel && end.channel->has_work() && end.channel->take_turn()) continue;
  if (!end.gone || !end.channel || end.channel->busy()) return;
  end.channel.reset();
  if (&end != &ends_[decode]) return;
  for (const auto& [id, read] : reads_)
    end_read(id, schedule_.now() + schedule_.between(0, 20), Error{ErrorKind::peer_lost, "closed"});
}

// A lane hears of it a little later, and meanwhile goes on.
void Wire::carry_out(Role role, const protocol::CloseLink& /*command*/) {
  End& end = ends_.at(role);
  happen(schedule_.now() + schedule_.between(0, 2), end, [this, &end] {
    end.gone = true;
    if (end.channel) end.channel->close();
    pump(end);
  });
  if (schedule_.percent(50)) fail(ends_.at(1 - role));
}

// It may overtake the control connection's last messages.
void Wire::fail(End& end) {
  happen(weather_.arrival(), end, [&end] {
    if (end.channel && !std::exchange(end.failed, true))
      end.events.on_failure({ErrorKind::peer_lost, "link"});
  });
}

bool Wire::loses() const { return severed_ || is_cut() || strikes(&Rates::lose); }

void Wire::send(Chunk chunk) {
  if (loses()) return;
  if (strikes(&Rates::damage)) {
    std::byte& hit =
        schedule_.percent(50) ? schedule_.pick(chunk.label) : schedule_.pick(chunk.bytes);
    hit ^= std::byte{1} << schedule_.between(0, 7);
  }
  if (strikes(&Rates::damage))
    chunk.bytes.resize(schedule_.between(0, std::ssize(chunk.bytes) - 1));
  const Ms most = strikes(&Rates::delay) ? kLongestDelay : strikes(&Rates::reorder) ? 10 : 0;
  End& end = ends_[decode];
  happen(weather_.arrival() + schedule_.between(0, most), end, [&end, chunk = std::move(chunk)] {
    if (end.failed) return;
    transport::Slot slot = end.lend(chunk.bytes);
    slot.label = chunk.label;
    end.events.on_chunk(std::move(slot));
  });
}

// As a card's do, reads go on while prefill is frozen or dead.
void Wire::begin_read(transport::Read read) {
  Host& host = ends_[decode].host;
  host.begin_copy(host.last_permitted());
  reads_.emplace(++last_read_, Read{std::move(read), host.last_permitted()});
  if (loses()) return;
  const Ms most = strikes(&Rates::delay) ? kLongestDelay : 0;
  end_read(last_read_, weather_.arrival() + schedule_.between(0, most),
           strikes(&Rates::damage) ? Error{ErrorKind::peer_lost, "read"} : Result<>());
}

// It copies what prefill's blocks hold by then. One that fails still writes some of that.
void Wire::end_read(std::int64_t id, Ms time, const Result<>& outcome) {
  End& end = ends_[decode];
  const auto finish = [this, &end, id, outcome] {
    const auto entry = reads_.extract(id);
    if (entry.empty()) return;
    const auto& [read, request] = entry.mapped();
    for (const auto& [here, there, bytes] : read.runs)
      std::memcpy(here, std::bit_cast<std::byte*>(there), outcome ? bytes : bytes / 2);
    end.host.end_copy(request);
    read.done(outcome);
    pump(end);
  };
  schedule_.at(time, [&end, finish] { end.host.run(finish); });
}

}  // namespace kvlane::simulation
