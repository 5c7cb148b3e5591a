// Messages as JSON objects. Each type lists its fields once, for both directions. A field that is
// absent keeps its default and one that is unknown is ignored, so the two sides can differ in age.
#include <array>
#include <concepts>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "protocol/message.h"

namespace kvlane::protocol {
namespace {

using Json = nlohmann::json;

// In the order of Message's alternatives.
constexpr auto kTypeNames = std::to_array<std::string_view>(
    {"",           "hello",       "heartbeat", "goodbye",   "link_address", "use_plan",
     "claim",      "renew",       "pull",      "release",   "unclaim",      "refuse",
     "use_scales", "claim_by_id", "offered",   "challenge", "proof",        "readable",
     "confirm",    "confirmed",   "link_lost", "relink",    "resend",       "fetch"});
static_assert(kTypeNames.size() == std::variant_size_v<Message>);

constexpr auto names_of(Pairing /*tag*/) {
  return std::to_array<std::string_view>({"none", "twin", "interleaved"});
}
constexpr auto names_of(TileAxis /*tag*/) {
  return std::to_array<std::string_view>({"plane", "token", "head", "dim"});
}
constexpr auto names_of(Role /*tag*/) { return kRoleNames; }
constexpr auto names_of(Path /*tag*/) { return kPathNames; }

// Bytes that aren't text.
struct Hex {
  std::string& bytes;
};

// Marks a field that is left out while it has its type's default.
struct Rare {};
constexpr Rare kRare;

// clang-format off
void fields(auto& f, Error& m) { f("kind", m.kind); f("message", m.message); }
void fields(auto& f, Share& m) { f("rank", m.rank); f("size", m.size); f("interleave", m.interleave); }
void fields(auto& f, PlaneDescription& m) {
  f("dtype", m.dtype); f("packing", m.packing);
  f("total_heads", m.total_heads); f("heads", m.heads); f("head_size", m.head_size);
  f("pairing", m.pairing); f("block_size", m.block_size); f("whole_blocks", m.whole_blocks);
  f("window", m.window);
  f("chunked", m.chunked, kRare); f("dealt", m.dealt, kRare); f("role", m.role, kRare);
}
void fields(auto& f, CacheDescription& m) {
  f("model", m.model); f("tp_rank", m.tp_rank);
  f("tp_size", m.tp_size); f("first_layer", m.first_layer); f("total_layers", m.total_layers);
  f("layers", m.layers); f("cp", m.cp, kRare);
}
void fields(auto& f, Portion& m) {
  f("layer", m.layer); f("first_plane", m.first_plane); f("planes", m.planes);
  f("first_head", m.first_head); f("heads", m.heads); f("dtype", m.dtype);
  f("unit_tokens", m.unit_tokens); f("unit_bytes", m.unit_bytes); f("tile_units", m.tile_units);
  f("window", m.window); f("order", m.order);
  f("chunked", m.chunked, kRare); f("unskipped", m.unskipped, kRare);
  f("from", m.from, kRare); f("to", m.to, kRare);
}
void fields(auto& f, Terms& m) {
  f("num_tokens", m.num_tokens); f("weights_version", m.weights_version); f("prompt", m.prompt);
  f("model", m.model); f("layers", m.layers); f("tp_size", m.tp_size); f("scales", m.scales);
}
void fields(auto& f, PlanePlacement& m) { f("address", m.address); f("strides", m.strides); }
void fields(auto& f, LayerPlacement& m) {
  f("group", m.group); f("blocks", m.blocks); f("planes", m.planes);
}
void fields(auto& f, PayloadRange& m) { f("offset", m.offset); f("bytes", m.bytes); }
void fields(auto& f, DirectWish& m) {
  f("path", m.path); f("reads", m.reads); f("mappable", m.mappable); f("maps", m.maps);
  f("exports", m.exports);
}
void fields(auto& f, Capacity& m) {
  f("slot_bytes", m.slot_bytes); f("window", m.window); f("cards", m.cards);
  f("lanes_per_card", m.lanes_per_card); f("gpu", m.gpu); f("most_links", m.most_links);
}
void fields(auto& f, Resumption& m) {
  f("session", m.session); f("attempt", m.attempt); f("received", m.received); f("probe", m.probe);
}
void fields(auto& f, Hello& m) {
  f("version", m.version); f("oldest_version", m.oldest_version);
  if (!m.speaks_our_version()) return;  // The rest may mean anything.
  f("incarnation", m.incarnation); f("wanted_incarnation", m.wanted_incarnation);
  f("address", m.address); f("peer_timeout_ms", m.peer_timeout_ms);
  f("transports", m.transports); f("locality", m.locality); f("cache", m.cache);
  f("allow_lossy", m.allow_lossy); f("direct", m.direct); f("capacity", m.capacity);
  f("lease_ms", m.lease_ms); f("resumption", m.resumption);
}
void fields(auto& /*f*/, Unknown& /*m*/) {}
void fields(auto& f, Challenge& m) { f("nonce", m.nonce); }
void fields(auto& f, Proof& m) {
  f("wanted_incarnation", m.wanted_incarnation); f("signature", m.signature);
}
void fields(auto& f, Heartbeat& m) {
  f("chunks", m.chunks); f("by_link", m.by_link); f("received", m.received);
}
void fields(auto& f, Goodbye& m) { f("error", m.error); }
void fields(auto& f, LinkAddress& m) {
  Hex hex{m.address};
  f("address", hex); f("placement", m.placement); f("link", m.link); f("epoch", m.epoch);
}
void fields(auto& f, LinkLost& m) { f("link", m.link); f("epoch", m.epoch); f("error", m.error); }
void fields(auto& f, Relink& m) { f("link", m.link); f("epoch", m.epoch); }
void fields(auto& f, Resend& m) { f("claim", m.claim); f("link", m.link); f("except", m.except); }
void fields(auto& f, UsePlan& m) { f("parts", m.plan.portions); }
void fields(auto& f, UseScales& m) { f("scales", m.scales); f("id", m.id); }
void fields(auto& f, Claim& m) {
  f("claim", m.claim); f("offer", m.offer); f("key", m.key); f("send_scales", m.send_scales);
}
void fields(auto& f, ClaimById& m) {
  f("claim", m.claim); f("request_id", m.request_id); f("timeout_ms", m.timeout_ms);
}
void fields(auto& f, Offered& m) {
  f("claim", m.claim); f("lease_ms", m.lease_ms); f("terms", m.terms); f("scales", m.scales);
}
void fields(auto& f, Renew& m) { f("claim", m.claim); }
void fields(auto& f, Pull& m) {
  f("claim", m.claim); f("first_token", m.first_token); f("end_token", m.end_token);
  f("weights_version", m.weights_version); f("prompt", m.prompt);
  f("offered_scales", m.offered_scales); f("wire_scales", m.wire_scales); f("direct", m.direct);
}
void fields(auto& f, Readable& m) {
  f("claim", m.claim); f("blocks", m.blocks); f("ranges", m.ranges);
  f("placed_tokens", m.placed_tokens, kRare);
}
void fields(auto& f, Confirm& m) { f("claim", m.claim); f("bytes", m.bytes); }
void fields(auto& f, Confirmed& m) { f("claim", m.claim); f("bytes", m.bytes); }
void fields(auto& f, Fetch& m) { f("claim", m.claim); f("question", m.question); f("bytes", m.bytes); }
void fields(auto& f, Release& m) {
  f("claim", m.claim); f("error", m.error); f("rank", m.rank, kRare); f("ranks", m.ranks, kRare);
}
void fields(auto& f, Unclaim& m) { f("claim", m.claim); }
void fields(auto& f, Refuse& m) { f("claim", m.claim); f("error", m.error); }
// clang-format on

template <class T>
concept List = std::ranges::range<T> && !std::same_as<T, std::string>;

// Takes values by plain reference only because `fields` serves reading too.
template <class T>
Json write(T& value) {
  if constexpr (std::same_as<T, DType> || std::same_as<T, ErrorKind>) {
    return name(value);
  } else if constexpr (std::is_enum_v<T>) {
    return names_of(value)[static_cast<std::size_t>(value)];
  } else if constexpr (std::is_arithmetic_v<T> || std::same_as<T, std::string>) {
    return value;
  } else if constexpr (std::same_as<T, Hex>) {
    std::string hex;
    for (const char byte : value.bytes)
      hex += fmt::format("{:02x}", static_cast<std::uint8_t>(byte));
    return hex;
  } else if constexpr (std::same_as<T, std::optional<Error>>) {
    return value ? write(*value) : Json();
  } else if constexpr (List<T>) {
    Json list = Json::array();
    for (auto& item : value) list.push_back(write(item));
    return list;
  } else {
    Json object = Json::object();
    auto put = [&]<class F, class... Rare>(const char* key, F& field, Rare... /*rare*/) {
      if constexpr (sizeof...(Rare) != 0) {
        if (field == F()) return;
      }
      object[key] = write(field);
    };
    fields(put, value);
    return object;
  }
}

void require(bool condition, std::string_view problem) {
  if (!condition) throw std::invalid_argument(std::string(problem));
}

const std::string& text_of(const Json& json) {
  require(json.is_string(), "not a string");
  return json.get_ref<const std::string&>();
}

std::string from_hex(std::string_view hex) {
  std::string bytes;
  for (; !hex.empty(); hex.remove_prefix(2)) {
    const auto byte = parse_integer<std::uint8_t>(hex.substr(0, 2), 16);
    require(byte && hex.size() >= 2, "not hexadecimal");
    bytes += static_cast<char>(*byte);
  }
  return bytes;
}

// Throws std::invalid_argument. Its depth is that of T, however deep the JSON.
template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::same_as<T, DType>) {
    const auto dtype = parse_dtype(text_of(json));
    if (!dtype) throw std::invalid_argument(dtype.error().message);
    value = *dtype;
  } else if constexpr (std::same_as<T, ErrorKind>) {
    value = parse_error_kind(text_of(json)).value_or(ErrorKind::io);
  } else if constexpr (std::is_enum_v<T>) {
    constexpr auto kNames = names_of(T());
    const auto found = std::ranges::find(kNames, text_of(json));
    require(found != kNames.end(), "not a known name");
    value = static_cast<T>(found - kNames.begin());
  } else if constexpr (std::same_as<T, bool>) {
    require(json.is_boolean(), "not true or false");
    value = json.get<bool>();
  } else if constexpr (std::integral<T>) {
    require(json.is_number_unsigned() && std::in_range<T>(json.get<std::uint64_t>()),
            "not a whole number in range");
    value = json.get<T>();
  } else if constexpr (std::floating_point<T>) {
    require(json.is_number() && std::abs(json.get<double>()) <= std::numeric_limits<T>::max(),
            "not a number in range");
    value = json.get<T>();
  } else if constexpr (std::same_as<T, std::string>) {
    value = text_of(json);
  } else if constexpr (std::same_as<T, Hex>) {
    value.bytes = from_hex(text_of(json));
  } else if constexpr (std::same_as<T, std::optional<Error>>) {
    if (!json.is_null()) read(json, value.emplace());
  } else if constexpr (List<T>) {
    require(json.is_array(), "not a list");
    if constexpr (requires { value.resize(0); }) value.resize(json.size());
    require(json.size() == value.size(), "a list of the wrong length");
    for (std::size_t i = 0; i < value.size(); ++i) read(json[i], value[i]);
  } else {
    require(json.is_object(), "not an object");
    auto get = [&](const char* key, auto& field, auto... /*rare*/) {
      try {
        if (const auto found = json.find(key); found != json.end()) read(*found, field);
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument(fmt::format("{}: {}", key, error.what()));
      }
    };
    fields(get, value);
  }
}

template <std::size_t... kIndex>
Message message_named(std::string_view type, std::index_sequence<kIndex...> /*indices*/) {
  const std::array makers{+[] { return Message(std::in_place_index<kIndex>); }...};
  const auto* const found = std::ranges::find(kTypeNames, type);
  return found == kTypeNames.end() ? Message() : makers[found - kTypeNames.begin()]();
}

}  // namespace

std::string encode(const Message& message) {
  Json json = std::visit([](auto copy) { return write(copy); }, message);
  json["type"] = kTypeNames[message.index()];
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Result<Message> decode(std::string_view text) {
  const Json json = Json::parse(text, nullptr, false);
  try {
    require(json.is_object() && json.contains("type"), "not a JSON object with a type");
    Message message =
        message_named(text_of(json["type"]), std::make_index_sequence<kTypeNames.size()>());
    std::visit([&](auto& alternative) { read(json, alternative); }, message);
    return message;
  } catch (const std::invalid_argument& error) {
    return fail(ErrorKind::corrupt, "malformed message: {}", error.what());
  }
}

std::string json_version() {
  return fmt::format("{}.{}.{}", NLOHMANN_JSON_VERSION_MAJOR, NLOHMANN_JSON_VERSION_MINOR,
                     NLOHMANN_JSON_VERSION_PATCH);
}

}  // namespace kvlane::protocol
