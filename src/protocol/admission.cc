#include "protocol/admission.h"

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {

Result<SharedSelection> admit_pull(const LocalCache& local, const OfferSpec& offer,
                                   const DecodePeer& peer, const Pull& pull) {
  if (offer.holder) return invalid("the offer is of weights, and not of KV");
  const CacheDescription& cache = local.description;
  const TokenRange tokens{pull.first_token, pull.end_token};
  if (peer.binding.plan == nullptr || tokens.begin < 0 || tokens.size() <= 0) {
    return fail(ErrorKind::corrupt, "the pull has no plan or no tokens");
  }
  if (pull.offered_scales != offer.terms.scales ||
      pull.wire_scales != peer.binding.wire_scales.id) {
    return fail(ErrorKind::corrupt, "the pull expects other scales than prefill would use");
  }
  if (pull.weights_version != offer.weights_version) {
    return fail(ErrorKind::mismatch,
                "weights version is {} in the offer and {} in the pull; compute the prompt again",
                quote(offer.weights_version), quote(pull.weights_version));
  }
  const Plan& plan = *peer.binding.plan;
  KVLANE_TRY(plan.check_offered(cache, offer.terms.num_tokens, tokens));
  if (pull.prompt != 0 && !offer.token_ids.empty() &&
      pull.prompt != digest_of(std::span(offer.token_ids).first(tokens.end))) {
    return fail(ErrorKind::mismatch,
                "the prompt differs: the first {} token ids are not the offer's; check that both "
                "sides tokenize alike",
                tokens.end);
  }
  return std::make_shared<const Selection>(
      peer.binding.plan, local, offer.blocks, tokens,
      convert_on_prefill(plan, {cache, *offer.scales}, peer.binding.wire_scales.scales));
}

Result<SharedParcel> admit_fetch(const OfferSpec& offer, const Fetch& fetch) {
  if (!offer.holder) return invalid("the offer is of KV, and not of weights");
  KVLANE_ASSIGN(SharedParcel parcel, offer.holder->answer(fetch.question));
  if (parcel->bytes() == fetch.bytes && fetch.bytes != 0) return parcel;
  return fail(ErrorKind::corrupt, "the fetch expects {} bytes, and its answer has {}", fetch.bytes,
              parcel->bytes());
}

}  // namespace kvlane::protocol
