// An agent on a faulty transport, in a process of its own, which obeys lines on standard input.
// peer.h says what they mean. It checks every byte, and reuses a request's blocks once it has
// ended.
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>

#include "bench/harness/soak_network.h"
#include "core/descriptor.h"
#include "core/error.h"
#include "feed/box_reads.h"
#include "kvlane/allocation.h"
#include "protocol/requests.h"
#include "tests/device/stand_in/load.h"
#include "tests/faults/faulty_transport.h"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateBenignRaceSized(const char* file, int line, const volatile void* memory,
                                        std::size_t bytes, const char* reason);
#endif

namespace kvlane::test {
namespace {

// A request fills one of the pool's slots, which makes 17 chunks: more than twice a window.
constexpr std::int64_t kSlots = 3;
constexpr std::int64_t kBlocks = 256;
constexpr std::int64_t kTokens = kBlocks * 16;
constexpr std::int64_t kSlotWords = kTokens * 256;

std::uint64_t word_of(std::uint64_t prompt, std::int64_t index) {
  return prompt == 0 ? 0 : ((prompt << 32) + index) * 0x9E3779B97F4A7C15;
}

class Server {
 public:
  Result<std::string> obey(const std::string& verb, std::istream& in) {
    if (verb == "start") return start(in);
    if (verb == "offer" || verb == "pull") return request(verb == "offer", in);
    if (verb == "offer_weights") return offer_weights(in);
    if (verb == "pull_weights") return pull_weights(in);
    if (verb == "wait") return wait(in);
    if (verb == "chunks") return std::to_string(fault_.chunks());
    if (verb == "route") return route_;
    if (verb == "idle") return idle();
    if (verb == "descriptors") {
      leave_descriptors(read<int>(in));
    } else if (verb == "fault") {
      const auto chunk = read<std::int64_t>(in);
      fault_.arm(chunk, {read<std::string>(in), read<std::int64_t>(in), read<pid_t>(in)});
    } else if (verb == "reset") {
      harness::reset_connections();
    } else if (verb == "cancel") {
      requests_.at(read<int>(in)).handle->cancel();
    } else if (verb == "close") {
      core_->close();
    } else if (verb == "free") {
      agent_.reset();
      core_.reset();
      allocation_ = {};
    } else if (verb == "isolate") {
      // UCX finds devices in /sys, which must be that of the new namespace.
      if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
          mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
          mount("sysfs", "/sys", "sysfs", 0, nullptr) != 0)
        return errno_error("can't make a network namespace");
      unsetenv("FI_TCP_IFACE");
      unsetenv("UCX_NET_DEVICES");
    } else if (std::string rest;
               verb != "run" || !getline(in, rest) ||
               std::system(rest.c_str()) != 0) {  // NOLINT(bugprone-command-processor)
      return invalid("{}{} failed", verb, rest);
    }
    return "ok";
  }

 private:
  struct Request {
    std::uint64_t prompt = 0;
    Result<Handle> handle = Error();
  };

  template <class T>
  static T read(std::istream& in) {
    T value{};
    in >> value;
    return value;
  }

  Result<std::string> start(std::istream& in) {
    AgentOptions options;
    std::string devices;
    bool mapped = false;
    bool on_gpu = false;
    in >> options.transport >> std::quoted(options.provider) >> options.shared_memory >>
        options.path >> mapped >> on_gpu >> options.lanes.emplace() >> options.listen >>
        options.lease_seconds >> options.peer_timeout_seconds >> std::quoted(devices);
    if (!devices.empty()) options.devices = {devices};
    if (on_gpu) options.staging_bytes = options.device_staging_bytes = 24 << 20;
    direct_ = options.path == "direct";
    if (on_gpu) load_driver();
    TensorView array{nullptr,
                     DType::bfloat16,
                     {on_gpu ? DeviceKind::cuda : DeviceKind::cpu},
                     {kSlots * kBlocks, 16, 8, 128}};
    KVLANE_ASSIGN(gpu_, Gpu::open(array.device));
    if (mapped || on_gpu) {
      KVLANE_ASSIGN(allocation_, allocate(array.shape, array.dtype, array.device));
      if (!mapped) options.path = "packed";
    }
    if (!mapped || on_gpu) own_words_.resize(kSlots * kSlotWords);
    array.data = allocation_.owner ? allocation_.array.data : own_words_.data();
    words_ = {on_gpu ? own_words_.data() : static_cast<std::uint64_t*>(array.data),
              kSlots * kSlotWords};
    KVLANE_ASSIGN(LocalCache cache, LocalCache::create({{{array}}}, {}));
    KVLANE_ASSIGN(core_, make_faulty_agent(std::move(cache), options, fault_));
    agent_ = AgentCore::wrap(core_);
    weights_ = {array.data, DType::uint8, array.device, {kSlotWords / 512, 4096}};
    return core_->address();
  }

  // With a GPU, words_ is a copy on the host, which this brings in step.
  void copy_slot(std::int64_t slot, bool to_gpu) {
    if (gpu_ == nullptr) return;
    const auto here = std::as_writable_bytes(words_.subspan(slot * kSlotWords, kSlotWords));
    std::byte* there = static_cast<std::byte*>(allocation_.array.data) + slot * here.size();
    KVLANE_ASSERT(to_gpu ? upload(*gpu_, here, there) : download(*gpu_, there, here));
  }

  void fill(std::int64_t slot, std::uint64_t prompt) {
    for (std::int64_t i = 0; i < kSlotWords; ++i)
      words_[slot * kSlotWords + i] = word_of(prompt, i);
    copy_slot(slot, /*to_gpu=*/true);
  }

  [[nodiscard]] bool holds(std::int64_t slot, std::uint64_t prompt) {
    copy_slot(slot, /*to_gpu=*/false);
    for (std::int64_t i = 0; i < kSlotWords; ++i) {
      if (words_[slot * kSlotWords + i] != word_of(prompt, i)) return false;
    }
    return true;
  }

  Result<std::string> request(bool offer, std::istream& in) {
    const auto slot = read<std::int64_t>(in);
    Request& request = requests_.at(slot);
    request.prompt = read<std::uint64_t>(in);
    std::vector<std::int64_t> blocks(kBlocks);
    std::iota(blocks.rbegin(), blocks.rend(), slot * kBlocks);
    const LocalCache& cache = core_->cache();
    if (offer) {
#ifdef __SANITIZE_THREAD__
      if (direct_) {
        AnnotateBenignRaceSized(__FILE__, __LINE__, &words_[slot * kSlotWords], kSlotWords * 8,
                                "the link may serve a read after its offer, which fails the pull");
      }
#endif
      fill(slot, request.prompt);
      request.handle = core_->offer(
          protocol::make_offer(cache, "r", blocks, kTokens, {}, {1, request.prompt}).value());
      return request.handle.value().as<Offer>().value().ticket();
    }
    const PullOptions options{.timeout_seconds = read<double>(in)};
    auto spec = protocol::make_pull(cache, std::array{read<std::string>(in)}, blocks, kTokens,
                                    options, core_->trust().secret());
    request.handle = spec ? core_->pull(std::move(*spec)) : spec.error();
    return "";  // A fault may stop the process before it could answer.
  }

  Result<std::string> offer_weights(std::istream& in) {
    Request& request = requests_[0];
    fill(0, request.prompt = read<std::uint64_t>(in));
    KVLANE_ASSIGN(const Offer offer,
                  agent_.value().offer_weights("v", {{"w", {weights_}}}, {read<std::int64_t>(in)}));
    request.handle = offer;
    return offer.ticket();
  }

  Result<std::string> pull_weights(std::istream& in) {
    const auto prompt = read<std::uint64_t>(in);
    KVLANE_ASSIGN(const auto reader,
                  feed::Reader::open(agent_.value(), "v", std::array{read<std::string>(in)}, {}));
    const std::array box{feed::BoxRead{"w", {0, 0}, weights_, "", {}}};
    const Result<Pull> pull = reader->close(read_boxes(*reader, box, {}));
    const bool right = holds(0, prompt);
    fill(0, 0);
    if (!pull) return pull.error();
    return right ? "ok" : "wrong bytes";
  }

  Result<std::string> wait(std::istream& in) {
    const auto slot = read<std::int64_t>(in);
    const auto& [prompt, handle] = requests_.at(slot);
    const Result<> outcome = handle ? handle->wait(read<double>(in)) : handle.error();
    if (!outcome && outcome.error().kind == ErrorKind::still_running) return outcome.error();
    if (outcome && handle->kind() == RequestKind::pull) route_ = handle->as<Pull>()->transport();
    const bool wrong = outcome && !holds(slot, prompt);
    fill(slot, 0);
    KVLANE_TRY(Result<>(outcome));
    return wrong ? "wrong bytes" : "ok";
  }

  Result<std::string> idle() {
    for (std::int64_t slot = 0; slot < kSlots; ++slot) {
      if (!holds(slot, 0)) return "a free block was written";
    }
    const AgentStats stats = core_->stats();
    return stats.requests == 0 && stats.pinned_blocks == 0 ? "ok" : "blocks are pinned";
  }

  // Negative: gives them all back.
  void leave_descriptors(int spare) {
    hoard_.clear();
    if (spare < 0) return;
    const rlimit limit{512, 512};
    setrlimit(RLIMIT_NOFILE, &limit);
    while (hoard_.emplace_back(eventfd(0, 0))) continue;
    hoard_.resize(hoard_.size() - 1 - spare);
  }

  std::string route_ = "none";
  bool direct_ = false;
  Gpu* gpu_ = nullptr;
  Allocation allocation_;
  std::vector<std::uint64_t> own_words_;
  std::span<std::uint64_t> words_;  // One of those two.
  std::array<Request, kSlots> requests_;
  std::vector<Descriptor> hoard_;
  Fault fault_;
  std::shared_ptr<AgentCore> core_;
  std::optional<Agent> agent_;  // Of that core, which it closes.
  TensorView weights_;
};

}  // namespace
}  // namespace kvlane::test

int main() {  // NOLINT(bugprone-exception-escape)
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setenv("KVLANE_SECRET", "a secret for the fault tests", 1);
  kvlane::test::Server server;
  for (std::string line, verb; std::getline(std::cin, line);) {
    std::istringstream in(line);
    in >> verb;
    const auto reply = server.obey(verb, in);
    if (!reply) std::cout << name(reply.error().kind) << ": " << reply.error().message << '\n';
    if (reply && !reply->empty()) std::cout << *reply << '\n';
    std::cout.flush();
  }
}
