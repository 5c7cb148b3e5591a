#include "transport/ucx/context.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include <fmt/format.h>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "transport/ucx/worker.h"

namespace kvlane::transport::ucx {
namespace {

struct Mapped final : Registration {
  Mapped(ucp_context_h in, ucp_mem_h mapped) : context(in), handle(mapped) {}
  Mapped(const Mapped&) = delete;
  Mapped& operator=(const Mapped&) = delete;
  ~Mapped() override { ucp_mem_unmap(context, handle); }

  ucp_context_h context;
  ucp_mem_h handle;
};

bool is_rdma(const std::string& device) {
  return device.starts_with("rc_") || device.starts_with("dc_");
}

Result<std::vector<std::string>> list_devices() {
  KVLANE_ASSIGN(const auto context, Context::create({.loopback_only = false}));
  return context->devices();
}

std::string loaded_file() {
  Dl_info library{};
  return dladdr(ucp_get_version_string(), &library) != 0 ? library.dli_fname : "";
}

// UCX would only warn, and go on with the others.
Result<> check_has_devices(const std::vector<std::string>& found,
                           const std::vector<std::string>& wanted) {
  for (const std::string& name : wanted) {
    const std::string ending = fmt::format("/{}", name);
    if (std::ranges::any_of(found, [&](const auto& one) { return one.ends_with(ending); }))
      continue;
    return invalid("devices: UCX has no {}; `kvlane doctor` lists those that it has", quote(name));
  }
  return {};
}

}  // namespace

Library library() {
  return {"ucx",
          [](const Options& options) -> Result<std::unique_ptr<Backend>> {
            KVLANE_ASSIGN(auto context, Context::create(options));
            // Only a context can tell which devices there are, and it warns of any other name.
            if (const auto near = near_devices(context->devices(), options); !near.empty()) {
              context.reset();
              KVLANE_ASSIGN(context, Context::create(options, near));
            }
            return context;
          },
          [] { return std::string(ucp_get_version_string()); },
          list_devices,
          loaded_file,
          /*picks_card=*/true};
}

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

Result<std::unique_ptr<Context>> Context::create(const Options& options,
                                                 std::span<const std::string> near) {
  take_log();
  // Now, so that "auto" takes another library.
  if (!options.shared_memory || !options.loopback_only) KVLANE_TRY(check_can_use_tcp());
  ucp_config_t* config = nullptr;
  KVLANE_TRY(check(ucp_config_read(nullptr, nullptr, &config), "can't read its UCX_ variables"));
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> owner(config,
                                                                           ucp_config_release);
  KVLANE_ASSIGN(const Settings settings, configure(config, options, near));

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.mt_workers_shared = 1;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  // Over TCP and shared memory this has UCX serve any address that a peer names.
  if (options.link_reads) params.features |= UCP_FEATURE_RMA;
  ucp_context_h handle = nullptr;
  const ucs_status_t started = ucp_init(&params, config, &handle);
  if (started == UCS_ERR_NO_DEVICE) KVLANE_TRY(check_has_devices({}, options.devices));
  KVLANE_TRY(check(started, "can't start; check UCX_TLS and UCX_NET_DEVICES"));
  std::unique_ptr<Context> context(new Context(handle, settings, options, near));
  const std::vector<std::string> devices = context->devices();
  KVLANE_TRY(check_has_devices(devices, options.devices));
  context->pins_ = std::ranges::any_of(devices, is_rdma);
  return context;
}

std::vector<std::pair<std::string, int>> Context::resources() const {
  std::vector<std::pair<std::string, int>> found;
  // "#  resource 1 : md 1 dev 1 flags -- tcp/lo"
  for (const auto& words : printed_words([&](FILE* to) { ucp_context_print_info(context_, to); })) {
    if (words.size() > 6 && words[1] == "resource" && !words.back().starts_with("self/"))
      found.emplace_back(words.back(), parse_integer<int>(words[5]).value_or(0));
  }
  return found;
}

std::vector<std::string> Context::devices() const {
  std::vector<std::string> devices;
  for (const auto& [device, domain] : resources()) devices.push_back(device);
  return devices;
}

bool Context::uses(const std::string& card) const {
  if (std::getenv("UCX_NET_DEVICES") != nullptr) return false;
  if (card == options_.home.interface)
    return !pins_ && std::ranges::count(devices(), "tcp/" + card) != 0;
  return std::ranges::any_of(devices(), [&](const std::string& device) {
    return device.find(fmt::format("/{}:", card)) != std::string::npos;
  });
}

Result<std::string> Context::key_of(ucp_mem_h handle) const {
  void* packed = nullptr;
  std::size_t bytes = 0;
  KVLANE_TRY(check(ucp_rkey_pack(context_, handle, &packed, &bytes), "can't make a key"));
  std::string key(static_cast<const char*>(packed), bytes);
  ucp_rkey_buffer_release(packed);
  return key;
}

// UCX passes over a domain that can't take the memory, and tells only in the key, whose first word
// has a bit for each domain that did. That word is part of UCX's wire format.
Result<std::vector<std::string>> Context::devices_reaching(ucp_mem_h handle) const {
  KVLANE_ASSIGN(const std::string key, key_of(handle));
  std::uint64_t domains = 0;
  FieldReader{key}(domains);
  std::vector<std::string> reaching;
  for (const auto& [device, domain] : resources()) {
    if ((domains >> domain & 1) != 0) reaching.push_back(device);
  }
  return reaching;
}

bool Context::allows_shared_memory() const {
  return std::ranges::any_of(devices(), [](const std::string& device) {
    return device.starts_with("sysv/") || device.starts_with("posix/");
  });
}

bool Context::knows_cuda() const {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return ucp_context_query(context_, &attributes) == UCS_OK &&
         (attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0;
}

Result<std::unique_ptr<Registration>> Context::register_memory(const LinkMemory& memory) {
  const bool cuda = memory.device().kind == DeviceKind::cuda;
  if (cuda && !knows_cuda()) return fail(ErrorKind::unsupported, "this UCX was built without CUDA");
  const Error no_card{
      ErrorKind::unsupported,
      "UCX has no RDMA card that reaches a GPU's memory, by dma-buf or nvidia_peermem"};
  if (cuda && std::ranges::none_of(devices(), is_rdma)) return no_card;
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = memory.bytes().data();
  params.length = memory.bytes().size();
  params.memory_type = cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  ucp_mem_h handle = nullptr;
  const Result<> registered =
      check(ucp_mem_map(context_, &params, &handle),
            fmt::format("can't register {}", format_bytes(std::ssize(memory.bytes()))));
  if (!registered) return cannot_register(memory, registered.error());
  auto mapped = std::make_unique<Mapped>(context_, handle);
  if (!cuda) return mapped;
  KVLANE_ASSIGN(const auto reaching, devices_reaching(handle));
  if (std::ranges::none_of(reaching, is_rdma)) return no_card;
  return mapped;
}

Result<ucp_mem_h> Context::handle_of(LinkMemory& memory) {
  KVLANE_ASSIGN(const Registration* registration, memory.registration(*this));
  return static_cast<const Mapped*>(registration)->handle;
}

Result<std::unique_ptr<Endpoint>> Context::open_endpoint(const EndpointSetting& setting) {
  auto worker = open_worker(*this, setting);
  if (worker || !allows_shared_memory()) return worker;
  // More than a worker's queue takes.
  const auto room = SharedBuffer::allocate(2 * kSlotBytes);
  if (room) return worker;
  if (!network_only_) {
    log(LogLevel::warning, "UCX's links do without shared memory: {}", room.error().message);
    Options options = options_;
    options.shared_memory = false;
    KVLANE_ASSIGN(network_only_, within(room.error().message, create(options, near_)));
  }
  return within(room.error().message, open_worker(*network_only_, setting));
}

}  // namespace kvlane::transport::ucx
