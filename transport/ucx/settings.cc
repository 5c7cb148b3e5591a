#include "transport/ucx/settings.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

extern "C" {
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
#include <ucs/sys/string.h>
}

#include <fmt/format.h>

#include "core/error.h"
#include "core/log.h"
#include "core/thread.h"
#include "transport/ucx/context.h"

namespace kvlane::transport::ucx {
namespace {

const char* variable(std::string_view name) {
  return std::getenv(fmt::format("UCX_{}", name).c_str());
}

// UCX logs to standard output, which is the host program's and can block.
ucs_log_func_rc_t forward_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                              ucs_log_level_t level, const ucs_log_component_config_t* /*by*/,
                              const char* format, va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 1024> text{};
  std::ignore = std::vsnprintf(text.data(), text.size(), format, arguments);
  // Those are its words for our defaults: for a transport which it doesn't have or use, and for a
  // connection that it may try only once. The link's failure is reported by itself. On another
  // library's thread, the connection isn't ours.
  const std::string_view words = text.data();
  const bool gave_up = words.starts_with("try to increase") ||
                       words.find("number of connection retries") != std::string_view::npos;
  const bool harmless = words.starts_with("invalid configuration") ||
                        words.starts_with("transport 'cuda_ipc' is not available") ||
                        (gave_up && on_own_thread());
  const LogLevel ours =
      harmless || level > UCS_LOG_LEVEL_WARN ? LogLevel::debug : LogLevel::warning;
  // Whoever sets UCX's own level wants those lines, whatever kvlane's is.
  if (log_enabled(ours) || variable("LOG_LEVEL") != nullptr)
    queue_log_line(ours, fmt::format("UCX: {}", text.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

// On being loaded, UCX takes SIGHUP as its switch for debug logging, so that a program would
// outlive its terminal. This runs right after, and gives the signal back.
[[gnu::constructor]] void restore_hangup_signal() {
  struct sigaction current{};
  Dl_info owner{};
  if (std::getenv("UCX_DEBUG_SIGNO") == nullptr && sigaction(SIGHUP, nullptr, &current) == 0 &&
      dladdr(reinterpret_cast<void*>(current.sa_handler), &owner) != 0 &&
      std::string_view(owner.dli_fname).find("libucs") != std::string_view::npos) {
    ucs_debug_disable_signal(SIGHUP);
  }
}

std::uint32_t loaded_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  ucp_get_version(&major, &minor, &patch);
  return major * 1000 + minor;
}

Result<> set(ucp_config_t* config, std::string_view name, const std::string& value) {
  // Before 1.17 this call knows a transport's own settings only without their prefix.
  if (loaded_version() < 1017 && name.starts_with("TCP_")) name.remove_prefix(4);
  return check(ucp_config_modify(config, std::string(name).c_str(), value.c_str()), name);
}

// A setting for a family of transports would also replace what the user has set for one of them.
bool is_set_by_user(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kMembers{
      {{"MM_", "POSIX_"},
       {"MM_", "SYSV_"},
       {"IB_", "RC_"},
       {"IB_", "RC_VERBS_"},
       {"IB_", "RC_MLX5_"},
       {"IB_", "DC_MLX5_"},
       {"IB_", "UD_"},
       {"IB_", "UD_VERBS_"},
       {"IB_", "UD_MLX5_"}}};
  return variable(name) != nullptr || std::ranges::any_of(kMembers, [&](const auto& entry) {
           const auto [family, member] = entry;
           return name.starts_with(family) &&
                  variable(fmt::format("{}{}", member, name.substr(family.size()))) != nullptr;
         });
}

Result<> set_default(ucp_config_t* config, std::string_view name, const std::string& value) {
  return is_set_by_user(name) ? Result<>() : set(config, name, value);
}

// By default each worker pins 75 MiB of buffers for messages, and ours are few and short. A UCX
// that was built without verbs refuses these names.
void shorten_card_queues(ucp_config_t* config) {
  std::ignore = set_default(config, "IB_RX_QUEUE_LEN", "64");
  std::ignore = set_default(config, "IB_RX_BUFS_GROW", "80");  // More would take a huge page.
  std::ignore = set_default(config, "IB_TX_BUFS_GROW", "64");
  std::ignore = set_default(config, "RC_TX_CQ_LEN", "512");
}

Result<> set_devices(ucp_config_t* config, const Options& options,
                     std::span<const std::string> near) {
  if (const auto [first, last] = options.ports; first != 0)
    KVLANE_TRY(set(config, "TCP_PORT_RANGE", fmt::format("{}-{}", first, last)));
  const std::span<const std::string> devices = near.empty() ? options.devices : near;
  if (devices.empty())
    return options.loopback_only ? set_default(config, "NET_DEVICES", "lo") : Result<>();
  return set(config, "NET_DEVICES", fmt::format("{}", fmt::join(devices, ",")));
}

std::optional<std::uint64_t> size_variable(std::string_view name) {
  const char* text = variable(name);
  std::size_t bytes = 0;
  if (text == nullptr || ucs_str_to_memunits(text, &bytes) != UCS_OK) return std::nullopt;
  return bytes;
}

// A chunk is one segment, sent straight from its slot and inserted straight from UCX's buffer.
// UCX won't send larger segments than it can receive, so each default yields to the other setting.
Result<Settings> set_tcp_segments(ucp_config_t* config) {
  constexpr std::uint64_t kWanted = kSlotBytes + 1024;
  const auto receive = size_variable("TCP_RX_SEG_SIZE");
  Settings settings{.version = loaded_version()};
  settings.tcp_send_bytes =
      size_variable("TCP_TX_SEG_SIZE").value_or(std::min(kWanted, receive.value_or(kWanted)));
  settings.tcp_receive_bytes = receive.value_or(std::max(kWanted, settings.tcp_send_bytes));
  KVLANE_TRY(set_default(config, "TCP_TX_SEG_SIZE", std::to_string(settings.tcp_send_bytes)));
  KVLANE_TRY(set_default(config, "TCP_RX_SEG_SIZE", std::to_string(settings.tcp_receive_bytes)));
  return settings;
}

}  // namespace

void take_log() {
  [[maybe_unused]] static const bool forwarding = [] {
    if (names_log_file(variable("LOG_FILE"))) return false;
    ucs_log_push_handler(forward_log);
    return true;
  }();
}

std::vector<std::string> near_devices(std::span<const std::string> found, const Options& options) {
  if (!options.devices.empty() || variable("NET_DEVICES") != nullptr) return {};
  std::vector<std::string> all;
  for (const std::string& device : found) {
    const std::string name = device.substr(device.find('/') + 1);
    // A card's port has a number; shared memory and CUDA are no network's devices.
    const bool is_network = device.starts_with("tcp/") || name.find(':') != std::string::npos;
    if (is_network && std::ranges::count(all, name) == 0) all.push_back(name);
  }
  const auto is_card = [](const std::string& name) { return name.find(':') != std::string::npos; };
  const auto is_near = [&](const auto& name) {
    return is_card(name) && !options.cards.passes_over(name);
  };
  // A container may have been given only cards that are far from its GPU.
  const bool has_near = std::ranges::any_of(all, is_near);
  const bool has_home = std::ranges::count(all, options.home.interface) != 0;
  std::vector<std::string> kept;
  std::ranges::copy_if(all, std::back_inserter(kept), [&](const std::string& name) {
    if (is_card(name)) return options.rdma && (!has_near || is_near(name));
    return !has_home || name == options.home.interface;
  });
  return kept == all ? std::vector<std::string>() : kept;
}

Result<Settings> configure(ucp_config_t* config, const Options& options,
                           std::span<const std::string> near) {
  KVLANE_TRY(set_devices(config, options, near));
  // posix needs the right to trace the peer, and without it UCX fails the link.
  std::string transports = options.shared_memory ? "^posix" : "^sm";
  // It would map a peer's memory behind kvlane's back, and keep it after that peer has closed.
  if (options.gpu != nullptr) transports += ",cuda_ipc";
  KVLANE_TRY(set_default(config, "TLS", transports));
  // Endpoints report errors, and without this UCX then drops shared memory without a word.
  KVLANE_TRY(set_default(config, "MM_ERROR_HANDLING", "y"));
  // The queue's buffers are paid for by every link, and chunks hardly ever use them.
  KVLANE_TRY(set_default(config, "MM_SEG_SIZE", "1K"));
  // A peer that doesn't answer must not block the thread that serves the others.
  KVLANE_TRY(set_default(config, "TCP_CONN_NB", "y"));
  // kvlane replaces a link that fails. UCX's own second try can abort the peer, on an assertion.
  KVLANE_TRY(set_default(config, "TCP_MAX_CONN_RETRIES", "1"));
  // One event can close a socket whose own event comes later in the same batch, and UCX aborts.
  KVLANE_TRY(set_default(config, "TCP_MAX_POLL", "1"));
  // Heartbeats do that job. UCX's check needs a descriptor, and without one fails a healthy link.
  KVLANE_TRY(set_default(config, "KEEPALIVE_INTERVAL", "inf"));
  // Only our own operations then write to our slots, so destroying a worker stops all writes.
  KVLANE_TRY(set_default(config, "RNDV_SCHEME", "get_zcopy"));
  // A read that UCX would have a CPU do then fails, and doesn't crawl.
  if (options.gpu != nullptr && loaded_version() >= 1021)
    KVLANE_TRY(set_default(config, "PROTO_EMULATION_ENABLE", "n"));
  // A link has one card. UCX would name a second, and leave it idle.
  KVLANE_TRY(set_default(config, "MAX_RNDV_RAILS", "1"));
  // Its newer protocols are for cards, and choosing among them doubles a first hand-off over TCP.
  if (list_rdma_ports().empty()) KVLANE_TRY(set_default(config, "PROTO_ENABLE", "n"));
  shorten_card_queues(config);
  return set_tcp_segments(config);
}

}  // namespace kvlane::transport::ucx
