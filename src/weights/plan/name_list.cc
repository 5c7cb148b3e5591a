#include "weights/plan/name_list.h"

#include <fnmatch.h>

#include <array>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::weights {
namespace {

// Enough for any sane pattern on a module's name. One that backtracks further matches nothing.
constexpr std::string_view kStepLimit = "(*LIMIT_MATCH=100000)";

Result<std::shared_ptr<pcre2_code>> compile(std::string_view entry) {
  const std::string pattern = fmt::format("{}{}", kStepLimit, entry.substr(3));
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code != nullptr) return std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  std::array<char, 256> message{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return invalid("{} is no regular expression: {}", quote(entry), message.data());
}

bool matches_pattern(const pcre2_code* code, const std::string& name) {
  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
  const int found = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                                data, nullptr);
  pcre2_match_data_free(data);
  return found >= 0;
}

// The tensor, or any of the modules that it lies in.
bool matches_glob(const std::string& glob, const std::string& tensor) {
  return fnmatch(glob.c_str(), tensor.c_str(), 0) == 0 ||
         fnmatch((glob + ".*").c_str(), tensor.c_str(), 0) == 0;
}

}  // namespace

Result<> NameList::add(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    if (!entries_.insert(entry).second) continue;
    if (entry.starts_with("re:")) {
      KVLANE_ASSIGN(auto code, compile(entry));
      outlines_.add_regex(std::string_view(entry).substr(3), patterns_.size());
      patterns_.push_back({entry, std::move(code)});
    } else if (entry.find_first_of("*?[") != std::string::npos) {
      outlines_.add_glob(entry, patterns_.size());
      patterns_.push_back({entry, nullptr});
    } else if (const auto first = entry.find_first_not_of('.'); first != std::string::npos) {
      components_.emplace(entry.substr(first, entry.find_last_not_of('.') + 1 - first), entry);
    }
  }
  return {};
}

std::vector<std::string_view> NameList::matching(const std::string& module) const {
  std::vector<std::string_view> found;
  if (names_all()) found.emplace_back("Linear");
  add_matching(module, found);
  for (const auto& [theirs, ours] : prefixes_) {
    if (module.starts_with(ours))
      add_matching(std::string(theirs) + module.substr(ours.size()), found);
  }
  return found;
}

void NameList::add_matching(const std::string& module, std::vector<std::string_view>& found) const {
  // Some lists name the tensor instead of its module.
  const std::string tensor = module + ".weight";
  const std::string ended = tensor + '.';
  for (std::size_t begin = 0; begin < module.size(); begin = ended.find('.', begin) + 1) {
    for (auto end = ended.find('.', begin); end != std::string::npos;
         end = ended.find('.', end + 1)) {
      auto [at, last] = components_.equal_range(std::string_view(ended).substr(begin, end - begin));
      for (; at != last; ++at) found.emplace_back(at->second);
    }
  }
  for (const std::size_t number : outlines_.find(tensor)) {
    const auto& [entry, code] = patterns_[number];
    if (code ? matches_pattern(code.get(), module) : matches_glob(entry, tensor))
      found.emplace_back(entry);
  }
}

bool NameList::matches(const std::string& module) const {
  return !empty() && !matching(module).empty();
}

std::optional<NameList::Match> NameList::closest(const std::string& module) const {
  std::optional<Match> best;
  for (const std::string_view entry : matching(module)) {
    const Match match(entry == "Linear" ? 2 : static_cast<int>(entry.starts_with("re:")), entry);
    best = std::min(match, best.value_or(match));
  }
  return best;
}

void NameList::strike(const std::string& module, Entries& entries) const {
  for (const std::string_view entry : matching(module)) {
    if (const auto found = entries.find(entry); found != entries.end()) entries.erase(found);
  }
}

}  // namespace kvlane::weights
