#include "weights/plan/outlines.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <utility>

namespace kvlane::weights {
namespace {

// An outline is written as a glob is. No module's name holds either character.
constexpr char kAny = '?';
constexpr char kRun = '*';

// Whether it may have a "|" outside all groups. Classes, quotes and comments can hide brackets.
bool may_branch(std::string_view regex) {
  const auto has = [&](std::string_view text) { return regex.find(text) != std::string::npos; };
  if (!has("|")) return false;
  if (has("[") || has("\\Q") || has("\\c") || has("#") || has("(*") || has("(?C")) return true;
  int depth = 0;
  for (std::size_t i = 0; i < regex.size(); i += regex[i] == '\\' ? 2 : 1) {
    if (regex[i] == '|' && depth == 0) return true;
    if (regex[i] == '(') ++depth;
    if (regex[i] == ')') --depth;
  }
  return false;
}

std::string outline_of(std::string_view regex) {
  std::string outline;
  if (may_branch(regex)) return outline;
  for (std::size_t i = regex.starts_with('^') ? 1 : 0; i < regex.size(); ++i) {
    const char c = regex[i];
    const std::string_view two = regex.substr(i, 2);
    if (two == "\\." || two == "\\d" || two == "\\w") {
      outline += regex[++i] == '.' ? '.' : kAny;
    } else if (const std::size_t end = regex.find_first_of("[]\\", i + 1);
               c == '[' && end != std::string::npos && regex[end] == ']' && end > i + 1 &&
               two != "[^") {
      outline += kAny;
      i = end;
    } else if (c == '.' || c == '_' || std::isalnum(static_cast<unsigned char>(c)) != 0) {
      outline += c == '.' ? kAny : c;
    } else {
      // What follows may be a quantifier, which takes the last character with it.
      if (!outline.empty()) outline.back() = kRun;
      if (c != '*' && c != '+' && c != '?') break;
    }
  }
  return outline;
}

}  // namespace

void Outlines::add_glob(std::string_view glob, std::size_t number) {
  add(glob.substr(0, glob.find_first_of("[\\")), number);
}

void Outlines::add_regex(std::string_view regex, std::size_t number) {
  add(outline_of(regex), number);
}

void Outlines::add(std::string_view outline, std::size_t number) {
  std::size_t at = 0;
  for (const char c : outline.substr(0, outline.find_last_not_of(kRun) + 1)) {
    if (c == kRun && nodes_[at].repeats) continue;
    at = nodes_[at].next.try_emplace(c, nodes_.size()).first->second;
    if (at == nodes_.size()) nodes_.push_back({.repeats = c == kRun});
  }
  nodes_[at].numbers.push_back(number);
}

std::vector<std::size_t> Outlines::find(std::string_view name) const {
  std::vector<std::size_t> found;
  std::vector<std::size_t> runs;  // Once reached, they are reached at every later character.
  std::vector<std::size_t> reached;
  std::vector<std::size_t> from;
  const auto reach = [&](std::size_t at) {
    const Node& node = nodes_[at];
    reached.push_back(at);
    found.insert(found.end(), node.numbers.begin(), node.numbers.end());
    const auto run = node.next.find(kRun);
    if (run != node.next.end() && std::ranges::count(runs, run->second) == 0)
      runs.push_back(run->second);
  };
  reach(0);
  for (const char c : name) {
    from.swap(reached);
    from.insert(from.end(), runs.begin(), runs.end());
    reached.clear();
    for (const std::size_t at : from) {
      for (const char step : {c, kAny}) {
        const auto next = nodes_[at].next.find(step);
        if (next != nodes_[at].next.end()) reach(next->second);
      }
    }
  }
  return found;
}

}  // namespace kvlane::weights
