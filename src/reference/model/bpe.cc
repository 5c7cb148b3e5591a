#include "reference/model/bpe.h"

#include <functional>
#include <queue>
#include <tuple>

#include "core/error.h"
#include "core/text.h"
#include "io/json.h"

namespace kvlane::model {
namespace {

// Printable bytes spell themselves, and the others take the code points from 256 on, in order.
std::optional<std::string> unspell(std::string_view spelling) {
  static const auto byte_of = [] {
    std::unordered_map<std::string, char> table;
    for (char32_t byte = 0, next = 256; byte < 256; ++byte) {
      std::string character;
      append_utf8(character,
                  (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : next++);
      table[character] = static_cast<char>(byte);
    }
    return table;
  }();
  std::string bytes;
  while (!spelling.empty()) {
    const auto found =
        byte_of.find(std::string(spelling.substr(0, (spelling[0] & 0x80) == 0 ? 1 : 2)));
    if (found == byte_of.end()) return std::nullopt;
    bytes += found->second;
    spelling.remove_prefix(found->first.size());
  }
  return bytes;
}

}  // namespace

std::string bytes_of_spelling(std::string_view spelling) {
  return unspell(spelling).value_or(std::string(spelling));
}

Result<> Bpe::add_merge(const Json& merge, std::int32_t rank) {
  std::array<std::string, 2> pair;
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    pair = {merge[0], merge[1]};
  } else if (const auto* text = merge.get_ptr<const std::string*>()) {
    pair = {text->substr(0, text->find(' ')), text->substr(text->find(' ') + 1)};
  }
  const auto id_of = [&](const std::string& spelling) {
    return ids_.find(bytes_of_spelling(spelling));
  };
  const auto [left, right, both] =
      std::tuple(id_of(pair[0]), id_of(pair[1]), id_of(pair[0] + pair[1]));
  if (left == ids_.end() || right == ids_.end() || both == ids_.end())
    return invalid("the merge {} is not of two tokens into a third", excerpt(merge));
  merges_[key(left->second, right->second)] = {rank, both->second};
  return {};
}

Result<Bpe> Bpe::parse(const Json& model) {
  KVLANE_ASSIGN(const std::string type, get_text(model, "type", "BPE"));
  if (type != "BPE")
    return fail(ErrorKind::unsupported, "its model is {}; only byte-level BPE is supported",
                quote(type));
  for (const char* option :
       {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = field(model, option);
    if (!value.is_null() && value != false && value != Json("") && value != 0)
      return fail(ErrorKind::unsupported, "its BPE has {}; only byte-level BPE is supported",
                  option);
  }
  Bpe bpe;
  if (!field(model, "vocab").is_object()) return invalid("vocab must be an object");
  for (const auto& [spelling, id] : model["vocab"].items()) {
    KVLANE_ASSIGN(const std::int64_t number, to_integer(id, "a token's id", 0, kMaxTokenId));
    // One that isn't spelled in bytes is an added token, which BPE never makes.
    if (const auto bytes = unspell(spelling)) bpe.ids_[*bytes] = static_cast<std::int32_t>(number);
    if (field(model, "unk_token") == spelling) bpe.unknown_ = static_cast<std::int32_t>(number);
  }
  for (std::int32_t rank = 0; const Json& merge : field(model, "merges"))
    KVLANE_TRY(bpe.add_merge(merge, rank++));
  KVLANE_ASSIGN(bpe.fuses_unknown_, get_flag(model, "fuse_unk", false));
  KVLANE_ASSIGN(bpe.prefers_whole_words_, get_flag(model, "ignore_merges", false));
  return bpe;
}

std::vector<std::int32_t> Bpe::symbols_of(const std::string& word) const {
  std::vector<std::int32_t> symbols;
  bool after_unknown = false;
  for (const char byte : word) {
    const auto found = ids_.find(std::string(1, byte));
    if (found != ids_.end()) {
      symbols.push_back(found->second);
    } else if (unknown_ && !(fuses_unknown_ && after_unknown)) {
      symbols.push_back(*unknown_);
    }
    after_unknown = found == ids_.end();
  }
  return symbols;
}

// A linked list and a heap, so that a long word takes no longer than its length suggests.
void Bpe::encode(const std::string& word, std::vector<std::int64_t>& ids) const {
  if (prefers_whole_words_ && ids_.contains(word)) return ids.push_back(ids_.at(word));
  constexpr std::int32_t kGone = -1;
  std::vector<std::int32_t> symbols = symbols_of(word);
  const std::int64_t count = std::ssize(symbols);
  std::vector<std::int64_t> next(count);
  std::vector<std::int64_t> previous(count);
  const auto merge_at = [&](std::int64_t at) -> const Merge* {
    if (at < 0 || symbols[at] == kGone || next[at] == count) return nullptr;
    const auto found = merges_.find(key(symbols[at], symbols[next[at]]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<std::int32_t, std::int64_t>;  // Rank, then place.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](std::int64_t at) {
    if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
  };
  for (std::int64_t at = 0; at < count; ++at) {
    next[at] = at + 1;
    previous[at] = at - 1;
    consider(at);
  }
  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;
    symbols[at] = merge->id;
    symbols[next[at]] = kGone;
    next[at] = next[next[at]];
    if (next[at] < count) previous[next[at]] = at;
    consider(previous[at]);
    consider(at);
  }
  for (std::int64_t at = 0; at < count; at = next[at]) ids.push_back(symbols[at]);
}

}  // namespace kvlane::model
