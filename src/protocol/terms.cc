#include "protocol/terms.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/error.h"

namespace kvlane::protocol {

Digest digest_of(std::string_view text) {
  return text.empty() ? 0 : XXH3_64bits(text.data(), text.size());
}

Digest digest_of(std::span<const std::int64_t> token_ids) {
  return digest_of({reinterpret_cast<const char*>(token_ids.data()), token_ids.size_bytes()});
}

Result<> Terms::check_same_request(const Terms& other) const {
  if (num_tokens != other.num_tokens) {
    return invalid("the tickets are of different requests, of {} and of {} tokens", num_tokens,
                   other.num_tokens);
  }
  if (prompt != other.prompt) {
    return invalid(
        "the offers' token ids differ; they are of different requests, or some ranks gave none");
  }
  if (model != other.model)
    return fail(ErrorKind::mismatch, "prefill's ranks disagree on the model");
  if (weights_version != other.weights_version) {
    return fail(ErrorKind::mismatch,
                "prefill's ranks disagree on the weights version; compute the prompt again");
  }
  return {};
}

}  // namespace kvlane::protocol
