// What a library, UCX or libfabric, supplies. All else about links is common to both.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transport/limits.h"
#include "transport/transport.h"

namespace kvlane::transport {

class Backend;
class Endpoint;
struct EndpointSetting;

// A library's record of some memory, which it lets go of when this is destroyed.
class Registration {
 public:
  virtual ~Registration() = default;
};

// Memory that a library reads or writes. It is registered with each when that first needs it,
// on the set-up loop.
class LinkMemory {
 public:
  enum class Kind : std::uint8_t { staging, cache, read_only_cache };

  explicit LinkMemory(std::span<std::byte> bytes, Device device = {}, Kind kind = Kind::staging)
      : bytes_(bytes), device_(device), kind_(kind) {}

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool writable() const { return kind_ != Kind::read_only_cache; }
  [[nodiscard]] bool is_cache() const { return kind_ != Kind::staging; }

  Result<Registration*> registration(Backend& backend);

 private:
  std::span<std::byte> bytes_;
  Device device_;
  Kind kind_;
  // Failures too: they may take seconds, and would only happen again.
  std::map<const Backend*, Result<std::unique_ptr<Registration>>> registrations_;
};

// A library on one card. It outlives its endpoints and registrations.
class Backend {
 public:
  virtual ~Backend() = default;

  // False if the user has told the library what is to carry the bytes between local peers.
  [[nodiscard]] virtual bool allows_shared_memory() const = 0;
  // Whether it has settled on that card of Options::cards, or on Options::home alone.
  [[nodiscard]] virtual bool uses(const std::string& card) const = 0;
  // Whether it has an RDMA card, for which all memory must be pinned.
  [[nodiscard]] virtual bool pins() const = 0;
  // How many further endpoints its card has room for, if it has room for only few.
  [[nodiscard]] virtual std::optional<std::size_t> room() const { return std::nullopt; }
  // A GPU's memory is refused unless a card can reach it without the CPU.
  virtual Result<std::unique_ptr<Registration>> register_memory(const LinkMemory& memory) = 0;
  virtual Result<std::unique_ptr<Endpoint>> open_endpoint(const EndpointSetting& setting) = 0;
};

struct Library {
  std::string name;
  std::function<Result<std::unique_ptr<Backend>>(const Options&)> start;
  // Of the library that is loaded, which may be later than the one that kvlane was built with.
  std::string (*version)() = nullptr;
  Result<std::vector<std::string>> (*devices)() = nullptr;
  std::string (*file)() = nullptr;  // That it was loaded from.
  bool picks_card = false;  // Given several, it finds the one by which a peer can be reached.
};

// For `what`'s failure to register that memory, with the likely cause.
Error cannot_register(const LinkMemory& memory, const Error& what);

// Whether a library's setting for where it logs names a file, and not a standard stream. If not,
// its lines go into kvlane's log, where they can't block the thread that made them.
bool names_log_file(const char* setting);

}  // namespace kvlane::transport
