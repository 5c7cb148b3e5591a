// Turns tokens' bytes into text that may be sent: whole characters, and nothing of a stop string.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvlane::server {

class AnswerText {
 public:
  explicit AnswerText(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  // Both return the text that has become certain. Stray bytes become U+FFFD.
  std::string add(std::string_view bytes);
  std::string flush();
  [[nodiscard]] bool stopped() const { return stopped_; }
  // So far, those that are held back included.
  [[nodiscard]] std::int64_t characters() const { return characters_; }

 private:
  std::string release(bool all);

  std::vector<std::string> stops_;
  std::string bytes_;  // The start of a character.
  std::string text_;   // Perhaps the start of a stop string.
  std::int64_t characters_ = 0;
  bool stopped_ = false;
};

}  // namespace kvlane::server
