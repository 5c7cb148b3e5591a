#include "weights/name_list.h"

#include <fnmatch.h>

#include <algorithm>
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

}  // namespace

Result<> NameList::add(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    if (entry == "Linear") {
      all_ = true;
    } else if (entry.starts_with("re:")) {
      KVLANE_ASSIGN(auto pattern, compile(entry));
      patterns_.push_back(std::move(pattern));
    } else if (entry.find_first_of("*?[") != std::string::npos) {
      globs_.insert(globs_.end(), {entry, entry + ".*"});
    } else if (const auto first = entry.find_first_not_of('.'); first != std::string::npos) {
      components_.insert(entry.substr(first, entry.find_last_not_of('.') + 1 - first));
    }
  }
  return {};
}

bool NameList::empty() const {
  return !all_ && components_.empty() && globs_.empty() && patterns_.empty();
}

bool NameList::matches(const std::string& module) const {
  if (all_) return true;
  // Some lists name the tensor instead of its module.
  const std::string tensor = module + ".weight";
  const std::string ended = tensor + '.';
  for (std::size_t begin = 0; begin < module.size(); begin = ended.find('.', begin) + 1) {
    for (auto end = ended.find('.', begin); end != std::string::npos;
         end = ended.find('.', end + 1)) {
      if (components_.contains(std::string_view(ended).substr(begin, end - begin))) return true;
    }
  }
  const auto by_glob = [&](const std::string& glob) {
    return fnmatch(glob.c_str(), module.c_str(), 0) == 0 ||
           fnmatch(glob.c_str(), tensor.c_str(), 0) == 0;
  };
  const auto by_pattern = [&](const auto& code) { return matches_pattern(code.get(), module); };
  return std::ranges::any_of(globs_, by_glob) || std::ranges::any_of(patterns_, by_pattern);
}

}  // namespace kvlane::weights
