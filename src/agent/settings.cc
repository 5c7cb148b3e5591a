#include "agent/settings.h"

#include <algorithm>

#include "agent/channel/source.h"
#include "agent/lane_plan.h"
#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "protocol/framer.h"
#include "protocol/requests.h"

namespace kvlane {
namespace {

Result<transport::PortRange> parse_ports(std::string_view text) {
  if (text.empty()) return transport::PortRange{};
  const std::size_t dash = text.find('-');
  const auto first = parse_integer<std::uint16_t>(text.substr(0, dash));
  const auto last = parse_integer<std::uint16_t>(text.substr(dash + 1));
  if (dash != std::string_view::npos && first && last && *first != 0 && *first <= *last)
    return transport::PortRange{*first, *last};
  return invalid(R"(data_ports is {}, but must be a range of ports, such as "7200-7299")",
                 quote(text));
}

// An entry may itself be a list, as the libraries' own variables are.
Result<std::vector<std::string>> parse_devices(const std::vector<std::string>& entries) {
  std::vector<std::string> devices;
  for (std::string_view rest : entries) {
    for (std::size_t comma = 0; comma != std::string_view::npos; rest.remove_prefix(comma + 1)) {
      comma = rest.find(',');
      std::string_view name = rest.substr(0, comma);
      name.remove_prefix(std::min(name.size(), name.find_first_not_of(' ')));
      name = name.substr(0, name.find_last_not_of(' ') + 1);
      KVLANE_TRY(check_label("a device", name));
      if (name.empty()) return invalid("devices: a name is empty");
      if (std::ranges::count(devices, name) == 0) devices.emplace_back(name);
    }
  }
  KVLANE_TRY(check_range("the number of devices", std::ssize(devices), 0, transport::kMaxDevices));
  return devices;
}

Result<> check_description(const CacheDescription& description) {
  constexpr std::size_t kMostBytes = protocol::kMaxMessageBytes / 2;
  if (protocol::encode(protocol::Hello{.cache = description}).size() <= kMostBytes) return {};
  return invalid("the cache's description is over the limit of {} bytes; shorten its packing tags",
                 kMostBytes);
}

}  // namespace

Result<Settings> Settings::from(const std::shared_ptr<const LocalCache>& cache,
                                const AgentOptions& options) {
  protocol::Config config{
      .cache = cache, .incarnation = secure_random(), .allow_lossy = options.allow_lossy};
  KVLANE_ASSIGN(config.lease, protocol::to_duration("lease_seconds", options.lease_seconds));
  KVLANE_ASSIGN(config.peer_timeout,
                protocol::to_duration("peer_timeout_seconds", options.peer_timeout_seconds));
  KVLANE_TRY(check_range("staging_bytes", options.staging_bytes, transport::kMinStagingBytes,
                         std::int64_t{1} << 36));
  if (options.device_staging_bytes != 0) {
    KVLANE_TRY(check_range("device_staging_bytes, unless it is 0,", options.device_staging_bytes,
                           transport::kMinStagingBytes, std::int64_t{1} << 36));
  }
  KVLANE_TRY(check_range("lanes", options.lanes.value_or(1), 1, kMaxLanes));
  KVLANE_TRY(check_description(cache->description));

  transport::Options link{
      .shared_memory = options.shared_memory,
      .staging_bytes = static_cast<std::size_t>(options.staging_bytes),
      .device_staging_bytes = static_cast<std::size_t>(options.device_staging_bytes),
      .provider = options.provider,
      .gpu = cache->gpu,
      .writable = cache->writable.has_value()};
  KVLANE_ASSIGN(link.devices, parse_devices(options.devices));
  KVLANE_ASSIGN(link.ports, parse_ports(options.data_ports));

  protocol::DirectWish& wish = config.direct;
  KVLANE_ASSIGN(wish.path, protocol::parse_path(options.path));
  // An agent without a cache has no use for a peer's.
  if (cache->views.empty()) wish.path = protocol::Path::packed;
  if (wish.path != protocol::Path::packed) link.pool = regions_of(*cache);
  wish.reads = !link.pool.empty() && (options.allow_direct || wish.path == protocol::Path::direct);
  wish.maps = cache->gpu == nullptr;
  (wish.maps ? wish.mappable : wish.exports) = !link.pool.empty() && link.pool[0].owner;
  link.link_reads = wish.reads;
  return Settings{std::move(config), std::move(link)};
}

}  // namespace kvlane
