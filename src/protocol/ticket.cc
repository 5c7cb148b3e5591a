// docs/protocol.md lists the fields. Numbers are hexadecimal, and text is percent-encoded. Every
// field ends with a slash, so a ticket that was cut short is refused. Later versions may put
// more before the signature.
#include "protocol/ticket.h"

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.h"
#include "core/text.h"
#include "protocol/handshake.h"

namespace kvlane::protocol {
namespace {

constexpr std::string_view kTag = "kv1";
constexpr std::string_view kUnsigned = "0";
constexpr std::string_view kWeights = "weights:";

bool is_plain(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view("-_.:[]").find(c) != std::string_view::npos;
}

std::string escape(std::string_view text) {
  std::string out;
  for (const char c : text) {
    out += is_plain(c) ? std::string(1, c) : fmt::format("%{:02x}", static_cast<std::uint8_t>(c));
  }
  return out;
}

// Takes fields off the front; `ok` stays true while all are well formed.
struct Fields {
  std::string_view next() {
    const std::size_t end = rest.find('/');
    ok = ok && end != std::string_view::npos;
    if (!ok) return {};
    return std::exchange(rest, rest.substr(end + 1)).substr(0, end);
  }

  std::uint64_t number() {
    const auto value = parse_integer<std::uint64_t>(next(), 16);
    ok = ok && value.has_value();
    return value.value_or(0);
  }

  std::int64_t count() {
    const auto value = static_cast<std::int64_t>(number());
    ok = ok && value >= 0;
    return value;
  }

  std::string text() {
    std::string out;
    for (std::string_view field = next(); ok && !field.empty();) {
      if (is_plain(field.front())) {
        out += field.front();
        field.remove_prefix(1);
        continue;
      }
      const auto byte = parse_integer<std::uint8_t>(field.substr(1, 2), 16);
      ok = field.front() == '%' && field.size() >= 3 && byte.has_value();
      out += static_cast<char>(byte.value_or(0));
      field.remove_prefix(std::min<std::size_t>(3, field.size()));
    }
    ok = ok && check_label("", out).has_value();
    return out;
  }

  std::string_view rest;
  bool ok = true;
};

}  // namespace

Result<Ticket> Ticket::parse(std::string_view text, const Secret& secret) {
  if (text.size() > kMaxTicketBytes) {
    return invalid("the ticket has {} bytes; the limit is {}", text.size(), kMaxTicketBytes);
  }
  Fields fields{text};
  const bool tagged = fields.next() == kTag;
  // The members of a braced list are evaluated in order.
  Ticket ticket{.address = fields.text(),
                .incarnation = fields.number(),
                .offer = fields.number(),
                .nonce = {fields.number(), fields.number()},
                .lease = Duration(fields.number()),
                .request_id = fields.text(),
                .terms = {fields.count(), fields.number(), fields.number(), fields.number(),
                          fields.count(), fields.count(), fields.number()}};
  if (fields.rest.starts_with(kWeights)) {
    fields.rest.remove_prefix(kWeights.size());
    ticket.catalog_bytes = fields.count();
  }
  std::string_view signature = fields.next();
  while (fields.ok && !fields.rest.empty()) signature = fields.next();
  const bool signed_or_not = signature == kUnsigned || signature.size() == Secret::kSignatureBytes;
  if (!tagged || !fields.ok || !signed_or_not || ticket.lease <= Duration::zero() ||
      ticket.lease > kMaxDuration) {
    // Only its start, because the rest may be most of a nonce.
    return invalid(
        "the text that starts {} is not a whole ticket; pass an offer's ticket unchanged",
        quote(text.substr(0, 24)));
  }
  if (static_cast<bool>(secret) == (signature == kUnsigned)) return only_one_has_a_secret();
  if (secret && !secret.has_signed(text.substr(0, text.size() - signature.size() - 1), signature)) {
    return fail(ErrorKind::denied,
                "the ticket's signature is wrong: it was altered, or prefill has another secret");
  }
  ticket.key = strong_digest(text);
  return ticket;
}

std::string Ticket::format(const Secret& secret) const {
  std::string body =
      fmt::format("{}/{}/{:x}/{:x}/{:x}/{:x}/{:x}/{}/{:x}/{:x}/{:x}/{:x}/{:x}/{:x}/{:x}/", kTag,
                  escape(address), incarnation, offer, nonce[0], nonce[1], lease.count(),
                  escape(request_id), terms.num_tokens, terms.weights_version, terms.prompt,
                  terms.model, terms.layers, terms.tp_size, terms.scales);
  if (catalog_bytes != 0) body += fmt::format("{}{:x}/", kWeights, catalog_bytes);
  return fmt::format("{}{}/", body, secret ? secret.sign(body) : kUnsigned);
}

}  // namespace kvlane::protocol
