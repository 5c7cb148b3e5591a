// What the two ends of a link tell each other. docs/protocol.md describes it.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/transport.h"

namespace kvlane::transport {

// The header of every message. An unknown type is ignored.
struct Signal {
  enum class Type : std::uint32_t {  // NOLINT(performance-enum-size): its size on the wire
    none = 0,
    attach = 1,  // To the sender: start. `value` has the bits below.
    ring = 2,    // To the receiver: the ring's slot `slot` holds `value` bytes.
    chunk = 3,   // To the receiver: `value` bytes, which take up the window's slot `slot`.
    credit = 4,  // To the sender: slots are free again. See `credited`.
    ask = 5,     // To the sender: `value` bytes of its pool, from the address that follows.
    answer = 6,  // To the receiver: the bytes for the ask with the same `slot`.
    // To the receiver, as ring and chunk, but with the label here and not before the data.
    labelled_ring = 7,
    labelled_chunk = 8,
    device_ring = 9,  // Likewise: `value` bytes lie at `offset_kib` in the ring on the GPU.
    ready = 10,       // To the receiver: the answer to attach.
    fetch = 11,       // To the sender: send the chunk that was announced for `slot`.
    bypass = 12,      // To the receiver: call the IPv4 address `slot`, at the port `value`.
  };
  static constexpr std::uint32_t kSlotsPerCredit = 32;
  static constexpr std::uint32_t kMappedRing = 1;
  static constexpr std::uint32_t kCannotFetch = 2;
  static constexpr std::uint32_t kMappedDeviceRing = 4;

  // From the start of a message. Nothing if that is too short.
  static std::optional<Signal> read(std::span<const std::byte> message);

  [[nodiscard]] bool is_labelled() const {
    return type >= Type::labelled_ring && type <= Type::device_ring;
  }
  // Whether the library carries a chunk with it.
  [[nodiscard]] bool has_chunk() const {
    return type == Type::chunk || type == Type::labelled_chunk;
  }
  // Of a credit: calls `visit` with each slot. Bit 0 of `value` is slot 32 times `slot`.
  void credited(const auto& visit) const {
    for (std::uint32_t bits = value; bits != 0; bits &= bits - 1)
      visit(std::size_t{slot} * kSlotsPerCredit + std::countr_zero(bits));
  }
  // As it travels: without the last two fields, unless it is labelled.
  [[nodiscard]] std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(this, 1)).first(is_labelled() ? sizeof(Signal) : 12);
  }

  Type type{};
  std::uint32_t slot = 0;
  std::uint32_t value = 0;
  std::uint32_t offset_kib = 0;
  Label label{};
};
static_assert(sizeof(Signal) == 80);

// A word that shows whether the kernel lets another process read this one's memory (cma).
struct ProcessProbe {
  static ProcessProbe of_this_process();
  Result<> check_readable() const;

  std::uint64_t pid = 0;
  std::uint64_t address = 0;
  std::uint64_t word = 0;
};

struct RingAddress {
  [[nodiscard]] std::size_t bytes() const { return slots * slot_bytes; }

  SharedBuffer::Address memory{};
  std::uint64_t slots = 0;  // 0 without a ring.
  std::uint64_t slot_bytes = kSlotBytes;
};

// A GPU's memory that the sender offers, or why it can't.
struct DeviceOffer {
  Export::Address address{};
  std::string why_not{};
};

struct LinkDescription {
  struct Region {
    std::uint64_t address = 0;
    std::uint64_t bytes = 0;
    SharedBuffer::Address shared{};
    std::string key{};
  };

  static Result<LinkDescription> decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;

  std::string endpoint{};  // The library's own.
  RingAddress ring{};
  ProcessProbe process{};
  std::vector<Region> pool{};
  std::string no_keys{};  // Why the regions lack the keys that were agreed on.
  bool pool_on_gpu = false;
  DeviceOffer device_ring{};
  DeviceOffer device_pool{};       // It has a piece for each region.
  std::uint64_t bypass_token = 0;  // A receiver's. 0: it takes no bypass.
};

// Addresses and keys are sequences of fields: 64-bit little-endian words, and strings after their
// length. A reader ignores what follows the fields that it knows.
class FieldWriter {
 public:
  FieldWriter& operator()(std::uint64_t word);
  FieldWriter& operator()(std::string_view text);

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class FieldReader {
 public:
  explicit FieldReader(std::string_view bytes) : rest_(bytes) {}

  FieldReader& operator()(std::uint64_t& word);
  FieldReader& operator()(std::string& text);

  // Whether every field so far was there.
  [[nodiscard]] bool intact() const { return intact_; }
  [[nodiscard]] bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(std::uint64_t bytes);

  std::string_view rest_;
  bool intact_ = true;
};

}  // namespace kvlane::transport
