// One sequence that the scheduler is asked for, and how it answers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvlane/result.h"
#include "reference/server/sampler.h"

namespace kvlane::server {

using Tokens = std::vector<std::int64_t>;
using Tickets = std::vector<std::string>;  // One for each rank that offers.

struct Finish {
  bool stopped = false;  // Otherwise it reached max_tokens.
  std::int64_t pulled_tokens = 0;
  Tickets tickets{};
};

// Of the tasks of one request. All but `abandoned` come on the scheduler's thread.
class Listener {
 public:
  virtual ~Listener() = default;

  // Its tasks are then dropped, without a further call.
  [[nodiscard]] virtual bool abandoned() const = 0;
  // The last task has finished, and the tickets are on their way.
  [[nodiscard]] virtual bool answered() const = 0;
  // Before any of the next three. All of its tasks run on those weights.
  virtual void on_start(const std::string& weights_version) = 0;
  // Before the first token. `scores` is empty, or has all of the prompt's tokens but the first.
  virtual void on_prompt(std::size_t index, const Tokens& prompt,
                         const std::vector<Scored>& scores) = 0;
  // Returns whether to stop. `ends` says that this is a token that stops it anyway.
  virtual bool on_token(std::size_t index, const Scored& token, bool ends) = 0;
  virtual void on_finish(std::size_t index, const Finish& finish) = 0;
  virtual void on_error(int status, std::string_view code, const std::string& message) = 0;
};

struct Task {
  std::string request_id{};
  std::shared_ptr<Listener> listener{};
  std::size_t index = 0;

  Tokens prompt{};
  std::int64_t max_tokens = 0;
  std::int64_t min_tokens = 0;
  Tokens stop_tokens{};
  Sampling sampling{};
  std::int64_t top_logprobs = 0;
  bool scores_prompt = false;

  bool offers = false;               // The prompt's KV, when it has finished.
  std::optional<Tickets> tickets{};  // To pull that KV with.
};

}  // namespace kvlane::server
