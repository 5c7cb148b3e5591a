// The body of a completion or chat request, checked and tokenized.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/model/chat.h"
#include "reference/model/tokenizer.h"
#include "reference/server/task.h"

namespace kvlane::server {

// What requests are checked against.
struct Served {
  std::string name{};
  bool any_name = true;
  std::string role = "both";
  std::int64_t vocabulary = 0;
  std::int64_t context = 0;  // The model's, or the pool's if that is less.
  Tokens end_tokens{};
  // Without them, token ids still work.
  Result<model::Tokenizer> tokenizer = Error();
  Result<model::ChatTemplate> chat = Error();
};

// How the answer is to look.
struct Format {
  bool chat = false;
  bool stream = false;
  bool stream_usage = false;
  bool echo = false;
  bool logprobs = false;
  bool token_ids = false;
  bool ids_as_tokens = false;  // In logprobs.
  bool special_tokens = false;
  std::vector<std::string> stops{};
};

struct Refusal {
  Error error;        // A `mismatch` means that the request is for another model.
  std::string param;  // The field at fault, if it is one.
};

struct Request {
  static tl::expected<Request, Refusal> parse(std::string_view text, bool chat,
                                              const Served& served);

  Format format;
  std::vector<Task> tasks;  // One for each choice, as yet without an id or a listener.
  std::int64_t prompt_tokens = 0;
};

// Those that can be found in a body, however wrong the rest of it is.
std::vector<Tickets> tickets_in(std::string_view text);

}  // namespace kvlane::server
