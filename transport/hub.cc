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

using Names = std::vector<std::string>;

class Hub final : public Transport {
 public:
  Hub(std::vector<Library> libraries, Options options, std::unique_ptr<Loop> setup_loop)
      : libraries_(std::move(libraries)),
        options_(std::move(options)),
        setup_loop_(std::move(setup_loop)) {
    const Device device = options_.gpu != nullptr ? options_.gpu->device() : Device();
    const auto kind =
        options_.writable ? LinkMemory::Kind::cache : LinkMemory::Kind::read_only_cache;
    for (const Region& region : options_.pool)
      pool_.regions.emplace_back(region.bytes, device, kind);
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
    KVLANE_TRY(check_pin_limit());
    // Another library is no way round a setting that is wrong.
    auto started = start_on_cards(libraries_.front().name);
    for (; !started && started.error().kind == ErrorKind::unsupported && libraries_.size() > 1;
         started = start_on_cards(libraries_.front().name)) {
      log(LogLevel::warning, "trying another transport: {}", started.error().message);
      libraries_.erase(libraries_.begin());
    }
    KVLANE_ASSIGN(Backend * first, std::move(started));
    if (first->pins()) KVLANE_TRY(check_can_pin(least_pinned_bytes()));
    for (Card& card : cards_) card.most_links = first->room();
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
  [[nodiscard]] std::size_t least_pinned_bytes() const {
    return staging_.host_pool_bytes() + kPinnedPerLink;
  }

  // Cards that kvlane has chosen by itself are given up, and named ones are an error.
  Result<> check_pin_limit() {
    const bool named =
        std::ranges::any_of(options_.devices, [](auto& d) { return is_rdma_card(d); });
    const bool chosen =
        options_.devices.empty() && options_.provider.empty() && !options_.cards.nearest.empty();
    Result<> allowed = named || chosen ? check_can_pin(least_pinned_bytes()) : Result<>();
    if (allowed || named) return allowed;
    log(LogLevel::warning, "links will take TCP: {}", allowed.error().message);
    options_.cards = {};
    options_.rdma = false;
    return {};
  }

  // The named devices; or those of the nearest cards that the library has; or its own choice.
  // Returns the first that has started.
  Result<Backend*> start_on_cards(const std::string& library) {
    const bool named = !options_.devices.empty();
    Backend* first = nullptr;
    cards_.clear();
    for (const std::string& card : named ? options_.devices : options_.cards.nearest) {
      const Names key = key_of(library, {card});
      const bool was_down = state_of_card(card) == CardState::down;
      auto started = was_down ? card_is_down(card) : start_backend(library, {card});
      // The library gets a card once that is up. It may also have gone down just now.
      if (!started && !was_down && state_of_card(card) != CardState::down) return started.error();
      if (started) {
        if (!named && !(*started)->uses(card)) continue;
        Backend* kept = keep(key, std::move(*started));
        if (first == nullptr) first = kept;
      }
      cards_.push_back(describe_card(card));
      if (state_of_card(card) == CardState::unknown) cards_.back().device.clear();
    }
    if (first != nullptr) return first;
    if (named) return card_is_down(cards_.front().name).within("devices");
    const Cards unused = std::exchange(options_.cards, {});
    cards_ = {options_.loopback_only ? Card() : describe_fastest_card()};
    KVLANE_ASSIGN(Backend * started, backend(library, {""}));
    if (!unused.nearest.empty() && !started->pins() && options_.provider.empty()) {
      log(LogLevel::warning, "links will take TCP: {} has no RDMA card; run `kvlane doctor`",
          library);
    }
    if (started->uses(options_.home.interface)) cards_.front().device = options_.home.interface;
    return started;
  }

  // The name "" stands for the library's own choice.
  Result<std::unique_ptr<Backend>> start_backend(const std::string& name,
                                                 const Names& cards) const {
    KVLANE_TRY(check_spare_descriptors());
    Options options = options_;
    options.cards = options.devices.empty() ? options.cards.narrowed_to(cards.front()) : Cards();
    if (!options.devices.empty()) options.devices = cards;
    return library_named(name).start(options);
  }

  [[nodiscard]] const Library& library_named(const std::string& name) const {
    const auto found = std::ranges::find(libraries_, name, &Library::name);
    KVLANE_ASSERT(found != libraries_.end());
    return *found;
  }

  // A library is started afresh for a card that has been made anew, or has another address.
  static Names key_of(const std::string& library, const Names& cards) {
    Names key{library};
    for (const std::string& card : cards) key.push_back(card + " " + identity_of_card(card));
    return key;
  }

  // Links may be using the one that is there, so that is never replaced.
  Backend* keep(const Names& key, std::unique_ptr<Backend> started) {
    Backend& kept = *backends_.try_emplace(key, std::move(started)).first->second;
    if (options_.link_reads) register_pool(kept);
    return &kept;
  }

  Result<Backend*> backend(const std::string& name, const Names& cards) {
    const Names key = key_of(name, cards);
    if (const auto found = backends_.find(key); found != backends_.end())
      return found->second.get();
    KVLANE_ASSIGN(auto started, start_backend(name, cards));
    return keep(key, std::move(started));
  }

  static bool is_down(const Card& card) {
    return !card.device.empty() && card.device != "lo" &&
           state_of_card(card.device) != CardState::up;
  }

  [[nodiscard]] Names cards_up() const {
    Names up;
    for (const Card& card : cards_) {
      if (!is_down(card)) up.push_back(card.name);
    }
    return up;
  }

  [[nodiscard]] std::string roomiest(const std::string& library, const Names& cards) const {
    return std::ranges::max(cards, {}, [&](const std::string& card) {
      const auto found = backends_.find(key_of(library, {card}));
      return found == backends_.end() ? SIZE_MAX : found->second->room().value_or(SIZE_MAX);
    });
  }

  // A link keeps to its card, as the peer's end does, unless there is no other link to take over.
  [[nodiscard]] Result<Names> cards_for(const LinkTerms& terms) const {
    const Card& own = cards_.at(terms.card);
    const bool picks =
        terms.only_card && options_.devices.size() > 1 && library_named(terms.library).picks_card;
    const bool spreads = terms.only_card && own.most_links;
    if (!picks && !spreads && !is_down(own)) return Names{own.name};
    if (!terms.only_card && !terms.same_host) return card_is_down(own.device);
    if (Names up = cards_up(); !up.empty()) return picks ? up : Names{roomiest(terms.library, up)};
    if (terms.same_host) return Names{own.name};
    const Names& spares = options_.devices.empty() ? options_.cards.spares : Names();
    const auto spare = std::ranges::find(spares, CardState::up,
                                         [](const auto& card) { return state_of_card(card); });
    if (spare == spares.end()) return card_is_down(own.device);
    return Names{*spare};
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
    KVLANE_TRY(check_spare_descriptors());
    KVLANE_ASSIGN(const Names cards, cards_for(terms));
    const auto found = backend(terms.library, cards);
    // A card that has just come up may still lack its address.
    if (!found && terms.library == libraries_.front().name)
      return Error{ErrorKind::io, found.error().message};
    if (!found) return found.error();
    Backend* library = *found;
    // What a link that is closing has pinned will soon be free.
    if (const auto room = library->pins() ? check_can_pin(kPinnedPerLink) : Result<>(); !room)
      return Error{ErrorKind::exhausted, room.error().message};
    KVLANE_ASSIGN(auto endpoint,
                  library->open_endpoint({staging_, *setup_loop_, options_.gpu, terms, use}));
    return LinkResources{options_, staging_, pool_, *setup_loop_, std::move(endpoint)};
  }

  std::vector<Library> libraries_;
  Options options_;
  std::string locality_;
  std::vector<Card> cards_;
  // Each outlives those below it.
  std::map<Names, std::unique_ptr<Backend>> backends_;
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
