#include "transport/wire.h"

#include <sys/uio.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/random.h"

namespace kvlane::transport {
namespace {

// These serve both directions. `resize` runs once the length of a list is known.

void list(auto& f, auto& items, const auto& resize) {
  std::uint64_t count = items.size();
  f(count);
  resize(items, count);
}

void first_fields(auto& f, auto& m, const auto& resize) {
  f(m.endpoint)(m.ring.memory.segment)(m.ring.memory.token)(m.ring.slots);
  f(m.process.pid)(m.process.address)(m.process.word)(m.no_keys);
  list(f, m.pool, resize);
  for (auto& region : m.pool)
    f(region.address)(region.bytes)(region.shared.segment)(region.shared.token)(region.key);
}

// An agent that states no capacity leaves them out.
void later_fields(auto& f, auto& m, std::uint64_t& on_gpu, const auto& resize) {
  f(m.ring.slot_bytes)(on_gpu);
  for (auto* offer : {&m.device_ring, &m.device_pool}) {
    f(offer->why_not)(offer->address.roll.segment)(offer->address.roll.token);
    list(f, offer->address.pieces, resize);
    for (auto& piece : offer->address.pieces) f(piece.allocation)(piece.offset)(piece.bytes);
  }
}

}  // namespace

std::optional<Signal> Signal::read(std::span<const std::byte> message) {
  Signal signal;
  // The first round reads the type, on which the length depends.
  for (int round = 0; round < 2; ++round) {
    const std::size_t length = signal.bytes().size();
    if (message.size() < length) return std::nullopt;
    std::memcpy(&signal, message.data(), length);
  }
  return signal;
}

ProcessProbe ProcessProbe::of_this_process() {
  static const std::uint64_t word = secure_random();
  return {static_cast<std::uint64_t>(getpid()), reinterpret_cast<std::uintptr_t>(&word), word};
}

Result<> ProcessProbe::check_readable() const {
  std::uint64_t found = 0;
  const iovec here{&found, sizeof found};
  const iovec there{std::bit_cast<void*>(address), sizeof found};
  constexpr std::string_view kWhat = "can't read the peer's memory by cma";
  if (process_vm_readv(static_cast<pid_t>(pid), &here, 1, &there, 1, 0) < 0)
    return errno_error(kWhat);
  if (found != word) return fail(ErrorKind::io, "{}: it is in another PID namespace", kWhat);
  return {};
}

Result<LinkDescription> LinkDescription::decode(std::string_view bytes) {
  LinkDescription address;
  FieldReader reader(bytes);
  bool sound = true;
  const auto resize = [&](auto& items, std::uint64_t count) {
    sound = sound && count <= kMaxRegions;
    items.resize(sound ? count : 0);
  };
  first_fields(reader, address, resize);
  std::uint64_t on_gpu = 0;
  if (!reader.at_end()) later_fields(reader, address, on_gpu, resize);
  if (!reader.at_end()) reader(address.bypass_token);
  address.pool_on_gpu = on_gpu != 0;
  const RingAddress& ring = address.ring;
  sound = sound && ring.slots <= kWindowSlots && ring.slot_bytes <= kMaxSlotBytes &&
          ring.slot_bytes % kSlotBytes == 0 && ring.slot_bytes != 0;
  // So that all arithmetic on them fits a signed word.
  constexpr std::uint64_t kLimit = std::uint64_t{1} << 62;
  std::uint64_t end = 0;
  for (const Region& region : address.pool) {
    sound = sound && region.address >= end && region.address < kLimit && region.bytes < kLimit;
    end = region.address + region.bytes;
  }
  if (sound && reader.intact()) return address;
  return fail(ErrorKind::corrupt, "the peer's link address is malformed");
}

std::string LinkDescription::encode() const {
  FieldWriter writer;
  const auto keep = [](const auto& /*items*/, std::uint64_t /*count*/) {};
  std::uint64_t on_gpu = pool_on_gpu ? 1 : 0;
  first_fields(writer, *this, keep);
  later_fields(writer, *this, on_gpu, keep);
  return writer(bypass_token).bytes();
}

FieldWriter& FieldWriter::operator()(std::uint64_t word) {
  bytes_.append(reinterpret_cast<const char*>(&word), sizeof word);
  return *this;
}

FieldWriter& FieldWriter::operator()(std::string_view text) {
  (*this)(text.size()).bytes_ += text;
  return *this;
}

std::string_view FieldReader::take(std::uint64_t bytes) {
  intact_ = intact_ && bytes <= rest_.size();
  const std::string_view taken = rest_.substr(0, intact_ ? bytes : 0);
  rest_.remove_prefix(taken.size());
  return taken;
}

FieldReader& FieldReader::operator()(std::uint64_t& word) {
  word = 0;
  take(sizeof word).copy(reinterpret_cast<char*>(&word), sizeof word);
  return *this;
}

FieldReader& FieldReader::operator()(std::string& text) {
  std::uint64_t length = 0;
  text = (*this)(length).take(length);
  return *this;
}

}  // namespace kvlane::transport
