#include "transport/ucx/context.h"

#include <array>
#include <cstdarg>
#include <cstdlib>
#include <iterator>
#include <mutex>
#include <sstream>

extern "C" {
#include <ucs/debug/log_def.h>
}

#include "core/error.h"
#include "core/log.h"

namespace kvlane::transport::ucx {
namespace {

// UCX logs to standard output, which is the host program's.
ucs_log_func_rc_t forward_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                              ucs_log_level_t /*level*/, const ucs_log_component_config_t* /*by*/,
                              const char* format, va_list arguments) {
  std::array<char, 1024> text{};
  std::ignore = std::vsnprintf(text.data(), text.size(), format, arguments);
  // That is its word for our defaults for a transport that UCX_TLS has left out.
  const bool harmless = std::string_view(text.data()).starts_with("invalid configuration");
  log(harmless ? LogLevel::debug : LogLevel::warning, "UCX: {}", text.data());
  return UCS_LOG_FUNC_RC_STOP;
}

bool in_environment(std::string_view name) {
  return std::getenv(fmt::format("UCX_{}", name).c_str()) != nullptr;
}

// Changes one of UCX's defaults, unless the user has.
Result<> set_default(ucp_config_t* config, std::string_view name, const std::string& value) {
  if (in_environment(name)) return {};
  if (name.starts_with("MM_")) {
    const auto setting = name.substr(3);
    if (in_environment(fmt::format("POSIX_{}", setting))) return {};
    if (in_environment(fmt::format("SYSV_{}", setting))) return {};
  }
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  ucp_get_version(&major, &minor, &patch);
  // Before 1.17 this call knows a transport's own settings only without their prefix.
  if (major == 1 && minor < 17 && name.starts_with("TCP_")) name.remove_prefix(4);
  return check(ucp_config_modify(config, std::string(name).c_str(), value.c_str()), name);
}

Result<> configure(ucp_config_t* config, const Options& options) {
  if (options.loopback_only) KVLANE_TRY(set_default(config, "NET_DEVICES", "lo"));
  if (!options.shared_memory) KVLANE_TRY(set_default(config, "TLS", "^sm"));
  // Endpoints report errors, and without this UCX then drops shared memory without a word.
  KVLANE_TRY(set_default(config, "MM_ERROR_HANDLING", "y"));
  // The queue's buffers are paid for by every link, and chunks hardly ever use them.
  KVLANE_TRY(set_default(config, "MM_SEG_SIZE", "1K"));
  // A chunk is one segment, sent straight from its slot and inserted straight from UCX's buffer.
  const std::string segment = std::to_string(kSlotBytes + 1024);
  KVLANE_TRY(set_default(config, "TCP_TX_SEG_SIZE", segment));
  KVLANE_TRY(set_default(config, "TCP_RX_SEG_SIZE", segment));
  // A peer that doesn't answer must not block the thread that serves the others.
  KVLANE_TRY(set_default(config, "TCP_CONN_NB", "y"));
  // Only our own operations then write to our slots, so destroying a worker stops all writes.
  return set_default(config, "RNDV_SCHEME", "get_zcopy");
}

}  // namespace

Result<> check(ucs_status_t status, std::string_view what, ErrorKind kind) {
  if (status == UCS_OK) return {};
  return fail(kind, "UCX: {}: {}", what, ucs_status_string(status));
}

std::vector<std::vector<std::string>> printed_words(const std::function<void(FILE*)>& print) {
  char* text = nullptr;
  std::size_t size = 0;
  FILE* stream = open_memstream(&text, &size);
  if (stream == nullptr) return {};
  print(stream);
  std::istringstream lines(std::fclose(stream) == 0 ? text : "");
  std::free(text);

  std::vector<std::vector<std::string>> words;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream in(line);
    words.emplace_back(std::istream_iterator<std::string>(in),
                       std::istream_iterator<std::string>());
  }
  return words;
}

Result<std::unique_ptr<Context>> Context::create(const Options& options) {
  static std::once_flag once;
  std::call_once(once, [] {
    if (!in_environment("LOG_LEVEL") && !in_environment("LOG_FILE")) {
      ucs_log_push_handler(forward_log);
    }
  });

  ucp_config_t* config = nullptr;
  KVLANE_TRY(check(ucp_config_read(nullptr, nullptr, &config), "can't read its UCX_ variables"));
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> owner(config,
                                                                           ucp_config_release);
  KVLANE_TRY(configure(config, options));

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  KVLANE_TRY(
      check(ucp_init(&params, config, &context), "can't start; check UCX_TLS and UCX_NET_DEVICES"));
  return std::unique_ptr<Context>(new Context(context, options.staging_bytes));
}

Context::~Context() {
  send_.reset();
  receive_.reset();
  ucp_cleanup(context_);
}

std::vector<std::string> Context::devices() const {
  std::vector<std::string> devices;
  // "#  resource 1 : md 1 dev 1 flags -- tcp/lo"
  for (const auto& words : printed_words([&](FILE* to) { ucp_context_print_info(context_, to); })) {
    if (words.size() > 2 && words[1] == "resource" && !words.back().starts_with("self/")) {
      devices.push_back(words.back());
    }
  }
  return devices;
}

Result<Registration> Context::map(void* address, std::size_t bytes) {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS;
  params.address = address;
  params.length = bytes;
  params.flags = address == nullptr ? UCP_MEM_MAP_ALLOCATE : 0;
  ucp_mem_h memory = nullptr;
  KVLANE_TRY(check(ucp_mem_map(context_, &params, &memory),
                   "can't register staging memory; check `ulimit -l`"));
  return Registration(memory, Unmap{context_});
}

Result<Staging*> Context::staging(Direction direction) {
  std::optional<Staging>& staging = direction == Direction::send ? send_ : receive_;
  if (!staging) {
    const std::size_t bytes = budget_bytes_ / 4 / kSlotBytes * kSlotBytes;
    KVLANE_ASSIGN(HostBuffer memory, HostBuffer::allocate(bytes));
    KVLANE_ASSIGN(Registration registration, map(memory.bytes().data(), bytes));
    SlotPool slots(memory.bytes());
    staging = Staging{std::move(memory), std::move(registration), std::move(slots)};
    pool_bytes_ += bytes;
  }
  return &*staging;
}

bool Context::reserve_ring(std::size_t bytes) {
  if (ring_bytes_ + bytes > budget_bytes_ / 2) return false;
  ring_bytes_ += bytes;
  return true;
}

}  // namespace kvlane::transport::ucx
