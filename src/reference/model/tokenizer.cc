#include "reference/model/tokenizer.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::model {
namespace {

// transformers adds the tokens that only the config has. It numbers those without an id itself.
Result<> adopt_added_tokens(const Json& config, Json& added) {
  if (!added.is_array()) added = Json::array();
  std::set<Json> known;
  for (const Json& token : added) known.insert(field(token, "content"));
  for (const auto& [id, token] : field(config, "added_tokens_decoder").items()) {
    if (!token.is_object() || !known.insert(field(token, "content")).second) continue;
    added.push_back(token);
    added.back()["id"] = parse_integer<std::int64_t>(id).value_or(-1);
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : field(config, key)) {
      if (known.contains(token.is_object() ? field(token, "content") : token)) continue;
      return fail(ErrorKind::unsupported, "{} has {}, which is not among the added tokens", key,
                  excerpt(token));
    }
  }
  return {};
}

}  // namespace

void Tokenizer::name(std::int64_t id, std::string bytes) {
  bytes_.resize(std::max<std::size_t>(bytes_.size(), id + 1));
  longest_ = std::max(longest_, bytes.size());
  bytes_[id] = std::move(bytes);
}

Result<> Tokenizer::add_token(const Json& token) {
  AddedTokens::Token added;
  KVLANE_ASSIGN(const std::string text, get_text(token, "content"));
  KVLANE_ASSIGN(added.id, get_integer(token, "id", 0, kMaxTokenId));
  KVLANE_ASSIGN(added.takes_space_before, get_flag(token, "lstrip", false));
  KVLANE_ASSIGN(added.takes_space_after, get_flag(token, "rstrip", false));
  KVLANE_ASSIGN(const bool special, get_flag(token, "special", false));
  KVLANE_ASSIGN(const bool normalized, get_flag(token, "normalized", !special));
  if (field(token, "single_word") == true)
    return fail(ErrorKind::unsupported, "{} has single_word, which is not supported", quote(text));
  if (!special || !splits_special_)
    (normalized ? normalized_ : raw_).add(normalized ? splitter_.normalize(text) : text, added);
  name(added.id, bytes_of_spelling(text));
  if (special) special_.insert(added.id);
  return {};
}

Result<> Tokenizer::add_frame(const Json& processor) {
  KVLANE_ASSIGN(const std::string type, get_text(processor, "type", "ByteLevel"));
  if (type == "ByteLevel") return {};
  if (type == "Sequence") {
    for (const Json& inner : field(processor, "processors")) KVLANE_TRY(add_frame(inner));
    return {};
  }
  if (type != "TemplateProcessing")
    return fail(ErrorKind::unsupported, "the post-processor {} is not supported", quote(type));
  std::vector<std::int64_t>* side = &before_;
  for (const Json& item : field(processor, "single")) {
    if (!field(item, "Sequence").is_null()) {
      side = &after_;
      continue;
    }
    KVLANE_ASSIGN(const std::string token, get_text(field(item, "SpecialToken"), "id"));
    KVLANE_ASSIGN(const auto ids, get_integers(field(field(processor, "special_tokens"), token),
                                               "ids", 0, kMaxTokenId));
    side->insert(side->end(), ids.begin(), ids.end());
  }
  return {};
}

Result<Tokenizer> Tokenizer::parse(const Json& json, bool splits_special) {
  Tokenizer tokenizer;
  tokenizer.splits_special_ = splits_special;
  KVLANE_ASSIGN(tokenizer.bpe_, Bpe::parse(field(json, "model")));
  KVLANE_ASSIGN(tokenizer.splitter_, Splitter::parse(json));
  KVLANE_ASSIGN(const std::string decoder, get_text(field(json, "decoder"), "type", "ByteLevel"));
  if (decoder != "ByteLevel")
    return fail(ErrorKind::unsupported, "the decoder {} is not supported", quote(decoder));
  for (const auto& [bytes, id] : tokenizer.bpe_.vocabulary()) tokenizer.name(id, bytes);
  for (const Json& token : field(json, "added_tokens"))
    KVLANE_TRY(within("an added token", tokenizer.add_token(token)));
  KVLANE_TRY(tokenizer.add_frame(field(json, "post_processor")));
  return tokenizer;
}

Result<Tokenizer> Tokenizer::load(const std::filesystem::path& folder) {
  if (!is_present(folder / "tokenizer.json"))
    return fail(ErrorKind::unsupported, "the model has no tokenizer.json");
  KVLANE_ASSIGN(Json json, read_object(folder / "tokenizer.json"));
  Json config;
  if (is_present(folder / "tokenizer_config.json")) {
    KVLANE_ASSIGN(config, read_object(folder / "tokenizer_config.json"));
  }
  KVLANE_TRY(within("tokenizer_config.json", adopt_added_tokens(config, json["added_tokens"])));
  return within("tokenizer.json", parse(json, field(config, "split_special_tokens") == true));
}

Result<std::vector<std::int64_t>> Tokenizer::encode(std::string_view text, bool framed) const {
  std::vector<std::int64_t> ids = framed ? before_ : std::vector<std::int64_t>();
  for (const auto& outer : raw_.find_in(text)) {
    if (outer.id) {
      ids.push_back(*outer.id);
      continue;
    }
    const std::string normal = splitter_.normalize(outer.text);
    for (const auto& inner : normalized_.find_in(normal)) {
      if (inner.id) {
        ids.push_back(*inner.id);
        continue;
      }
      KVLANE_ASSIGN(const auto words, splitter_.split(inner.text));
      for (const std::string& word : words) bpe_.encode(word, ids);
    }
  }
  if (framed) ids.insert(ids.end(), after_.begin(), after_.end());
  return ids;
}

std::string_view Tokenizer::bytes_of(std::int64_t id) const {
  return id < std::ssize(bytes_) ? bytes_[id] : std::string_view();
}

}  // namespace kvlane::model
