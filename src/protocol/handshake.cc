#include "protocol/handshake.h"

#include "core/error.h"
#include "core/text.h"

namespace kvlane::protocol {

Error only_one_has_a_secret() {
  return fail(ErrorKind::denied,
              "one side has a secret and the other has none; set KVLANE_SECRET_FILE on both");
}

Error another_agent_has_the_port() {
  return fail(ErrorKind::expired, "the agent that made the ticket is gone; another has its port");
}

// The prover keeps a proof from being sent back to its maker, the nonces from being used again, and
// the incarnation from being passed on to another agent.
std::string Handshake::statement(Side prover, Incarnation wanted) const {
  const Nonce& decode = side_ == Side::decode ? nonce_ : *peer_nonce_;
  const Nonce& prefill = side_ == Side::decode ? *peer_nonce_ : nonce_;
  return fmt::format("{}/{:x}/{:x}/{:x}/{:x}/{:x}/", prover == Side::decode ? "decode" : "prefill",
                     decode[0], decode[1], prefill[0], prefill[1], wanted);
}

Proof Handshake::prove(Incarnation wanted) const {
  return {wanted, secret_.sign(statement(side_, wanted))};
}

Result<std::optional<Proof>> Handshake::receive(const Message& message) {
  if (const auto* goodbye = std::get_if<Goodbye>(&message)) {
    if (side_ == Side::prefill)
      return only_one_has_a_secret();  // A stranger's words aren't logged.
    return Error{goodbye->error.kind, printable(goodbye->error.message)};
  }
  if (!peer_nonce_) {
    const auto* challenge = std::get_if<Challenge>(&message);
    if (challenge == nullptr) return only_one_has_a_secret();
    peer_nonce_ = challenge->nonce;
    return side_ == Side::decode ? std::optional(prove(incarnation_)) : std::nullopt;
  }
  if (const auto* proof = std::get_if<Proof>(&message)) return check(*proof);
  return fail(ErrorKind::denied, "a message came before the proof of the secret");
}

Result<std::optional<Proof>> Handshake::check(const Proof& proof) {
  const bool decode = side_ == Side::decode;
  const Incarnation wanted = decode ? incarnation_ : proof.wanted_incarnation;
  if (!secret_.has_signed(statement(decode ? Side::prefill : Side::decode, wanted),
                          proof.signature)) {
    return fail(ErrorKind::denied, "the two sides have different secrets");
  }
  if (wanted != 0 && wanted != incarnation_) return another_agent_has_the_port();
  done_ = true;
  return decode ? std::nullopt : std::optional(prove(wanted));
}

}  // namespace kvlane::protocol
