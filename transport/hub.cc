// Owns the libraries, one instance for each card, and the memory that links share.
#include "transport/hub.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/thread.h"
#include "transport/links.h"

namespace kvlane::transport {
namespace {

class Hub final : public Transport {
 public:
  Hub(std::vector<Library> libraries, Options options, std::unique_ptr<Loop> setup_loop)
      : libraries_(std::move(libraries)),
        options_(std::move(options)),
        setup_loop_(std::move(setup_loop)) {
    const Device device = options_.gpu != nullptr ? options_.gpu->device() : Device();
    for (const Region& region : options_.pool)
      pool_.regions.emplace_back(region.bytes, device, options_.writable);
  }
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub() override {
    setup_loop_->finish();
    // Both at once, so that a frozen peer is waited for only once.
    staging_.withdraw();
    if (pool_.exported) (*pool_.exported)->withdraw();
  }

  Result<> start() {
    // Another library is no way round a setting that is wrong.
    auto started = start_on_cards(libraries_.front().name);
    for (; !started && started.error().kind == ErrorKind::unsupported && libraries_.size() > 1;
         started = start_on_cards(libraries_.front().name)) {
      log(LogLevel::warning, "trying another transport: {}", started.error().message);
      libraries_.erase(libraries_.begin());
    }
    KVLANE_TRY(std::move(started));
    KVLANE_ASSIGN(Backend * first, backend(libraries_.front().name, cards_.front().name));
    // The running kernel's id. Containers share it without always sharing memory, so a link still
    // has to try.
    if (options_.shared_memory && first->allows_shared_memory())
      std::ifstream("/proc/sys/kernel/random/boot_id") >> locality_;
    if (options_.gpu != nullptr && !locality_.empty()) export_pool();
    const KeptToCpus near(cards_.front().cpus);  // Pinned memory then lies near the card.
    return staging_.start(*first, !locality_.empty());
  }

  [[nodiscard]] std::vector<std::string> libraries() const override {
    std::vector<std::string> names(libraries_.size());
    std::ranges::transform(libraries_, names.begin(), &Library::name);
    return names;
  }
  [[nodiscard]] const std::string& locality() const override { return locality_; }
  [[nodiscard]] const std::vector<Card>& cards() const override { return cards_; }
  [[nodiscard]] std::size_t slot_bytes() const override { return staging_.slot_bytes(); }
  [[nodiscard]] std::size_t window() const override { return staging_.window(); }
  [[nodiscard]] std::size_t staging_bytes() const override { return staging_.allocated_bytes(); }
  Loop& setup_loop() override { return *setup_loop_; }

  Result<std::unique_ptr<Sender>> open_sender(const LinkTerms& terms) override {
    KVLANE_ASSIGN(LinkResources resources, open_endpoint(terms, SlotUse::send));
    return make_sender(std::move(resources), terms);
  }

  Result<std::unique_ptr<Receiver>> open_receiver(const LinkTerms& terms) override {
    KVLANE_ASSIGN(LinkResources resources, open_endpoint(terms, SlotUse::receive));
    return make_receiver(std::move(resources), terms);
  }

 private:
  // The named devices; or those of the GPU's nearest cards that the library has; or its own choice.
  Result<> start_on_cards(const std::string& library) {
    const bool named = !options_.devices.empty();
    cards_.clear();
    for (const std::string& card : named ? options_.devices : options_.cards.nearest) {
      KVLANE_ASSIGN(auto started, start_backend(library, card));
      if (!named && !started->uses(card)) continue;
      keep(library, card, std::move(started));
      cards_.push_back(describe_card(card));
    }
    if (!cards_.empty()) return {};
    cards_ = {options_.loopback_only ? Card() : describe_fastest_card()};
    KVLANE_TRY(backend(library, ""));
    return {};
  }

  // Without a card: on all of the named devices, or else on the library's own choice.
  Result<std::unique_ptr<Backend>> start_backend(const std::string& name,
                                                 const std::string& card) const {
    const auto library = std::ranges::find(libraries_, name, &Library::name);
    KVLANE_ASSERT(library != libraries_.end());
    KVLANE_TRY(check_spare_descriptors());
    Options options = options_;
    options.cards = options.devices.empty() ? options.cards.narrowed_to(card) : Cards();
    if (!options.devices.empty() && !card.empty()) options.devices = {card};
    return library->start(options);
  }

  Backend* keep(const std::string& name, const std::string& card,
                std::unique_ptr<Backend> started) {
    if (options_.link_reads) register_pool(*started);
    return (backends_[{name, card}] = std::move(started)).get();
  }

  Result<Backend*> backend(const std::string& name, const std::string& card) {
    if (const auto found = backends_.find({name, card}); found != backends_.end())
      return found->second.get();
    KVLANE_ASSIGN(auto started, start_backend(name, card));
    return keep(name, card, std::move(started));
  }

  // Now, since pinning a pool can take seconds. On one host, a GPU's is mapped and needs no card.
  void register_pool(Backend& backend) {
    const bool matters = options_.gpu == nullptr || !options_.loopback_only;
    for (LinkMemory& memory : pool_.regions) {
      if (const auto registered = memory.registration(backend); !registered) {
        return log(matters ? LogLevel::warning : LogLevel::debug,
                   "unless a peer maps the cache, hand-offs will be packed, and not direct: {}",
                   registered.error().message);
      }
    }
  }

  void export_pool() {
    std::vector<OwnedBytes> pieces;
    for (const Region& region : options_.pool) {
      if (!options_.link_reads && !region.owner) return;
      pieces.push_back({region.bytes, region.owner});
    }
    if (!pieces.empty()) pool_.exported = Export::create(*options_.gpu, std::move(pieces));
  }

  Result<LinkResources> open_endpoint(const LinkTerms& terms, SlotUse use) {
    // A peer with one card may be reached by any of the named devices, and UCX finds out by which.
    const bool any = terms.only_card && options_.devices.size() > 1 && terms.library == "ucx";
    KVLANE_ASSIGN(Backend * library, backend(terms.library, any ? "" : cards_.at(terms.card).name));
    KVLANE_TRY(check_spare_descriptors());
    KVLANE_ASSIGN(auto endpoint,
                  library->open_endpoint({staging_, *setup_loop_, options_.gpu, terms, use}));
    return LinkResources{options_, staging_, pool_, *setup_loop_, std::move(endpoint)};
  }

  std::vector<Library> libraries_;
  Options options_;
  std::string locality_;
  std::vector<Card> cards_;
  // Each outlives those below it.
  std::map<std::pair<std::string, std::string>, std::unique_ptr<Backend>> backends_;
  Staging staging_{options_};
  CachePool pool_;
  std::unique_ptr<Loop> setup_loop_;
};

}  // namespace

Result<std::unique_ptr<Transport>> make_hub(std::vector<Library> libraries,
                                            const Options& options) {
  KVLANE_ASSERT(options.staging_bytes >= kMinStagingBytes && options.pool.size() <= kMaxRegions);
  KVLANE_ASSIGN(auto setup_loop, Loop::create());
  auto hub = std::make_unique<Hub>(std::move(libraries), options, std::move(setup_loop));
  KVLANE_TRY(hub->start());
  return hub;
}

}  // namespace kvlane::transport
