#include "transport/ucx/context.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include "core/descriptor.h"
#include "core/error.h"

namespace kvlane::transport::ucx {

Result<> check(ucs_status_t status, std::string_view what, ErrorKind kind) {
  if (status == UCS_OK) return {};
  return fail(kind, "UCX: {}: {}", what, ucs_status_string(status));
}

Result<> check_spare_descriptors() {
  std::array<Descriptor, 64> spare;
  for (Descriptor& descriptor : spare) {
    descriptor = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!descriptor) return errno_error("UCX needs 64 spare descriptors; raise `ulimit -n`");
  }
  return {};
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
  KVLANE_TRY(check_spare_descriptors());
  ucp_config_t* config = nullptr;
  KVLANE_TRY(check(ucp_config_read(nullptr, nullptr, &config), "can't read its UCX_ variables"));
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> owner(config,
                                                                           ucp_config_release);
  KVLANE_ASSIGN(const Settings settings, configure(config, options));

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  KVLANE_TRY(
      check(ucp_init(&params, config, &context), "can't start; check UCX_TLS and UCX_NET_DEVICES"));
  return std::unique_ptr<Context>(new Context(context, settings, options.staging_bytes));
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

bool Context::has_gpu_direct() const {
  static const bool peer_memory = access("/sys/module/nvidia_peermem", F_OK) == 0;
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  return peer_memory && ucp_context_query(context_, &attributes) == UCS_OK &&
         (attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1) != 0;
}

Result<Staging> Context::allocate(std::size_t bytes) {
  KVLANE_ASSIGN(HostBuffer memory, HostBuffer::allocate(bytes));
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = memory.bytes().data();
  params.length = bytes;
  ucp_mem_h registration = nullptr;
  KVLANE_TRY(check(ucp_mem_map(context_, &params, &registration),
                   "can't register staging memory; check `ulimit -l`"));
  SlotPool slots(memory.bytes());
  return Staging{std::move(memory), Registration(registration, Unmap{context_}), std::move(slots)};
}

Result<Staging*> Context::staging(Direction direction) {
  std::optional<Staging>& staging = direction == Direction::send ? send_ : receive_;
  if (!staging) {
    const std::size_t bytes = budget_bytes_ / 4 / kSlotBytes * kSlotBytes;
    KVLANE_ASSIGN(staging, allocate(bytes));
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
