// An input's first byte says who gets the rest: 'p' prefill or 'd' decode, a message on each line,
// or 'h' a handshake, as raw bytes. For decode, the line "#OFFSET BYTES" is a chunk.
#include <algorithm>
#include <sstream>

#include "agent/channel/copier.h"
#include "agent/channel/source.h"
#include "core/error.h"
#include "protocol/framer.h"
#include "protocol/node.h"
#include "protocol/requests.h"
#include "tests/fuzz/targets.h"

namespace kvlane::fuzz {
namespace {

using namespace protocol;  // NOLINT(google-build-using-namespace)

constexpr std::byte kForeign{0x45};
constexpr std::uintptr_t kPeerAddress = 4096;
constexpr std::int64_t kTokens = 7;
constexpr DirectWish kWish{Path::automatic, true, true, true};

// One layer of full attention and one with a window. The request's tokens are zeros, and all else
// is foreign: no peer may read or write that.
class Side {
 public:
  Side(DType dtype, std::int64_t block_size) {
    const std::int64_t row = element_bytes(dtype) * 2 * 4;
    bytes_.assign(block_size * row * 4 * 4, kForeign);
    std::vector<Layer> layers(2);
    for (std::int64_t plane = 0; plane < 4; ++plane) {
      std::byte* first = &bytes_[plane * 4 * block_size * row];
      layers[plane / 2].push_back({{first, dtype, {}, {4, block_size, 2, 4}}});
      for (std::int64_t token = plane < 2 ? 0 : kTokens - 3; token < kTokens; ++token)
        std::fill_n(
            first + (tables_[0][token / block_size] * block_size + token % block_size) * row, row,
            std::byte{});
    }
    pristine_ = bytes_;
    const CacheOptions options{.scales = {{2, 3}, {}}, .groups = {{{0}}, {{1}, 3}}};
    cache_ = std::make_shared<const LocalCache>(LocalCache::create(layers, options).value());
  }

  [[nodiscard]] Config config(Incarnation incarnation) const {
    return {cache_,        incarnation, "h:1", {"fuzz"}, "here",           Duration(100),
            Duration(100), true,        {},    kWish,    {kPlainSlotBytes}};
  }
  [[nodiscard]] const LocalCache& cache() const { return *cache_; }
  [[nodiscard]] BlockTables tables() const { return tables_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] bool pristine() const { return bytes_ == pristine_; }
  [[nodiscard]] bool foreign_is_intact() const {
    return std::ranges::equal(bytes_, pristine_, [](std::byte now, std::byte was) {
      return was != kForeign || now == was;
    });
  }

 private:
  Tables tables_{{3, 0, 2}, {3, 0, 2}};
  std::vector<std::byte> bytes_;
  std::vector<std::byte> pristine_;
  std::shared_ptr<const LocalCache> cache_;
};

const Side& prefill() {
  static const Side side(DType::bfloat16, 4);
  return side;
}

const Side& decode_side() {
  static const Side side(DType::float8_e4m3fn, 3);
  return side;
}

std::string offer_on(Node& node) {
  auto spec = make_offer(prefill().cache(), "r", prefill().tables(), kTokens,
                         {.token_ids = std::vector<std::int64_t>(kTokens), .by_id = true}, {});
  return node.offer({}, 1, std::move(spec.value())).value();
}

const std::string& ticket() {
  static const std::string text = [] {
    Node node(prefill().config(1));
    return offer_on(node);
  }();
  return text;
}

void carry_out(const LocalCache& cache, const Copy& copy) {
  make_host_copier(cache)->start(copy, [](const Result<Checksum>& /*sum*/) {});
}

// Decode maps prefill's cache, which is said to be at kPeerAddress. A peer may name any of its own
// bytes, so what is copied is left to the sanitizers, and decode's copy is thrown away.
void open_source(Node& node, const Actions& actions, Result<Source>& source) {
  for (const Action& action : actions) {
    const auto* link = std::get_if<ConnectLink>(&action);
    if (link == nullptr || !link->source) continue;
    const auto bytes = prefill().bytes();
    source = view_source(
        {{{kPeerAddress, bytes.size(), const_cast<std::byte*>(bytes.data())}}, true}, *link);
    node.source_opened({}, link->link, source);
  }
}

void take_permits(Node& node, PeerId peer, Time now, const Result<Source>& source) {
  while (const auto permit = node.take_permit(now, {peer}, 100)) {
    if (permit->kind == Permit::Kind::read) {
      const Side scratch(DType::float8_e4m3fn, 3);
      carry_out(scratch.cache(), {.permit = &*permit, .source = source->cache.get()});
      KVLANE_ASSERT(scratch.foreign_is_intact());
    } else {
      std::vector<std::byte> chunk(permit->range.bytes);
      carry_out(prefill().cache(), {&*permit, chunk});
      KVLANE_ASSERT(std::ranges::count(chunk, std::byte{}) == std::ssize(chunk));
    }
    node.give_back(now, *permit, {}, "");
  }
}

// Returns whether the request succeeded.
bool feed(Node& node, PeerId peer, std::string_view input, const auto& on_chunk_line) {
  std::istringstream lines{std::string(input)};
  Time now;
  Actions actions;
  Result<Source> source;
  bool linked = false;
  for (std::string line; std::getline(lines, line); node.tick(now += Duration(7))) {
    if (line.starts_with('#')) {
      if (linked) on_chunk_line(line.substr(1));
    } else if (auto message = decode(line)) {
      KVLANE_ASSERT(encode(decode(encode(*message)).value()) == encode(*message));
      node.receive(now, peer, std::move(*message));
    }
    Actions latest = node.take_actions();
    open_source(node, latest, source);
    for (Action& action : latest) {
      linked |= std::holds_alternative<OpenLink>(action);
      actions.push_back(std::move(action));
    }
    if (linked) take_permits(node, peer, now, source);
  }
  node.close();
  std::vector<End> ends;
  std::ranges::move(node.take_actions(), std::back_inserter(actions));
  for (Action& action : actions) {
    if (const auto* send = std::get_if<Send>(&action)) encode(send->message);
    if (auto* end = std::get_if<End>(&action)) ends.push_back(std::move(*end));
  }
  KVLANE_ASSERT(ends.size() == 1 && node.requests() == 0);
  return ends[0].outcome.has_value();
}

bool run_prefill(std::string_view input) {
  Node node(prefill().config(1));
  offer_on(node);
  return feed(node, node.accept({}, "caller").value(), input, [](const std::string&) {});
}

bool run_decode(std::string_view input) {
  const Side& side = decode_side();
  Node node(side.config(2));
  auto spec = make_pull(side.cache(), std::array{ticket()}, side.tables(), kTokens, {});
  KVLANE_ASSERT(node.pull({}, 1, std::move(spec.value())));
  return feed(node, 1, input, [&](const std::string& line) {
    ChunkRange range{2, 1};
    std::istringstream(line) >> range.offset >> range.bytes;
    const auto permit = node.take_permit({}, {1}, range);
    if (!permit) return;
    std::vector<std::byte> zeros(range.bytes);
    carry_out(side.cache(), {&*permit, zeros});
    KVLANE_ASSERT(side.pristine());
    node.give_back({}, *permit, {}, "");
  });
}

Framer framer_for(Handshake::Side side) {
  return Framer(Handshake(side, Secret("secret"), {1, static_cast<std::uint64_t>(side)}, 1));
}

bool run_handshake(std::string_view input) {
  Framer framer = framer_for(Handshake::Side::prefill);
  framer.send(Hello{});
  std::string output;
  for (; !input.empty(); input.remove_prefix(std::min<std::size_t>(7, input.size()))) {
    framer.receive(input.substr(0, 7));
    for (auto message = framer.next(); !message || *message; message = framer.next()) {
      if (!message) return false;
      KVLANE_ASSERT(framer.trusted());
    }
    output += framer.take_output();
    KVLANE_ASSERT(framer.trusted() == (output.find("hello") != std::string::npos));
  }
  return framer.trusted();
}

bool run(std::string_view input) {
  if (input.empty()) return false;
  return (input[0] == 'p'   ? run_prefill
          : input[0] == 'd' ? run_decode
                            : run_handshake)(input.substr(1));
}

std::string script(char role, const std::vector<Message>& messages) {
  std::string text(1, role);
  for (const Message& message : messages) text += encode(message) + "\n";
  return text;
}

std::vector<std::string> seeds() {
  const auto hello = [](const Side& side, Incarnation incarnation, bool direct = false) {
    return Hello{.incarnation = incarnation,
                 .peer_timeout_ms = 40,
                 .transports = {"fuzz"},
                 .locality = "here",
                 .cache = side.cache().description,
                 .direct = direct ? kWish : DirectWish()};
  };
  const auto healing = [](Hello later) {
    later.capacity.slot_bytes = kPlainSlotBytes;
    later.lease_ms = 100;
    return later;
  };
  const Ticket parsed = Ticket::parse(ticket()).value();
  const Plan plan = Plan::make(prefill().cache().description, decode_side().cache()).value();
  const PlanScales scales =
      scales_of(plan, {decode_side().cache().description, *decode_side().cache().scales->get()});
  const protocol::Pull pull{1, 1, kTokens, "", parsed.terms.prompt, parsed.terms.scales, 5};
  protocol::Pull direct_pull = pull;
  direct_pull.direct = true;
  const Offered offered{1, 100, parsed.terms, prefill().cache().scales->get()->values};
  Placement placement = placement_of(prefill().cache());
  for (LayerPlacement& layer : placement) {
    for (PlanePlacement& plane : layer.planes)
      plane.address += kPeerAddress - std::bit_cast<std::uintptr_t>(prefill().bytes().data());
  }

  Framer caller = framer_for(Handshake::Side::decode);
  caller.send(Heartbeat{});
  caller.receive(framer_for(Handshake::Side::prefill).take_output());
  std::ignore = caller.next();

  return {
      script('p',
             {hello(decode_side(), 2), Claim{1, 1, parsed.key, true}, UsePlan{plan},
              UseScales{scales, 5}, LinkAddress{"a"}, pull, Renew{1}, Heartbeat{}, Release{1}}),
      script('p', {hello(decode_side(), 2), ClaimById{1, "r", 9}, ClaimById{2, "later", 9},
                   Release{2, Error{ErrorKind::cancelled, "x"}}, Unclaim{3}, ClaimById{4, "r", 9},
                   Fetch{4, {0, 1}, 8}, Release{1, {}, 0, 1}, Goodbye{}}),
      script('d', {hello(prefill(), 1), offered, LinkAddress{"a"}, Heartbeat{2}, Refuse{2}}) +
          "#100 60\n#0 100\n",
      script('p', {hello(decode_side(), 2, true), Claim{1, 1, parsed.key}, UsePlan{plan},
                   UseScales{scales, 5}, direct_pull, Confirm{1, 160}, Release{1}}),
      script('d', {hello(prefill(), 1, true), offered, LinkAddress{"a", placement},
                   Readable{1, Tables{{3, 0}, {3, 0}}, {{100, 60}, {0, 100}}}, Confirmed{1, 160}}),
      script('p', {healing(hello(decode_side(), 2)), Claim{1, 1, parsed.key}, UsePlan{plan},
                   UseScales{scales, 5}, pull, LinkLost{}, Resend{1, 0, {{0, 100}}}, Relink{0, 1},
                   Heartbeat{.received = 1}, Release{1}}),
      script('d', {healing(hello(prefill(), 1)), offered, LinkAddress{"a"}}) + "#100 60\n" +
          script(' ', {Heartbeat{2, {2}, 1}}) + "#0 100\n",
      "h" + caller.take_output()};
}

}  // namespace

Target messages() { return {"messages", run, seeds}; }

}  // namespace kvlane::fuzz
