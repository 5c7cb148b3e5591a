#include "transport/wire.h"

#include <sys/uio.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "transport/transport.h"

namespace kvlane::transport {
namespace {

// For both directions. `resize` runs once the number of regions is known.
void fields(auto& f, auto& m, auto regions, const auto& resize) {
  f(m.endpoint)(m.ring.segment)(m.ring.token)(m.ring_slots);
  f(m.process.pid)(m.process.address)(m.process.word);
  f(m.no_keys)(regions);
  resize(regions);
  for (auto& region : m.pool)
    f(region.address)(region.bytes)(region.shared.segment)(region.shared.token)(region.key);
}

}  // namespace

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
  fields(reader, address, std::uint64_t{0}, [&](std::uint64_t regions) {
    sound = regions <= kMaxRegions;
    address.pool.resize(sound ? regions : 0);
  });
  // So that all arithmetic on them fits a signed word.
  constexpr std::uint64_t kLimit = std::uint64_t{1} << 62;
  std::uint64_t end = 0;
  for (const Region& region : address.pool) {
    sound = sound && region.address >= end && region.address < kLimit && region.bytes < kLimit;
    end = region.address + region.bytes;
  }
  if (sound && address.ring_slots <= kWindowSlots && reader.intact()) return address;
  return fail(ErrorKind::corrupt, "the peer's link address is malformed");
}

std::string LinkDescription::encode() const {
  FieldWriter writer;
  fields(writer, *this, pool.size(), [](std::size_t /*regions*/) {});
  return writer.bytes();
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
