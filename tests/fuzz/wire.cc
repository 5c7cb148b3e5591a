// Tickets with their addresses; and what arrives for a link: its address, and chunks' headers.
#include <cstring>

#include "agent/chunk.h"
#include "core/error.h"
#include "core/text.h"
#include "io/address.h"
#include "protocol/requests.h"
#include "tests/fuzz/targets.h"
#include "transport/wire.h"

namespace kvlane::fuzz {
namespace {

using protocol::Secret;
using protocol::Ticket;

const Secret& secret() {
  static const Secret value("secret");
  return value;
}

std::vector<std::string> ticket_seeds() {
  Ticket ticket{"[::1]:7100",         1, 2, {3, 4}, protocol::Duration(5), "a/\xC3\xA9",
                {6, 7, 8, 9, 1, 1, 0}};
  const std::string signed_ticket = ticket.format(secret());
  ticket.address = "127.0.0.1:80";
  return {signed_ticket, ticket.format(), ticket.format() + "later/0/"};
}

bool run_ticket(std::string_view input) {
  static const std::string genuine = ticket_seeds()[0];
  auto ticket = Ticket::parse(input, secret());
  KVLANE_ASSERT(ticket.has_value() == (input == genuine));
  if (!ticket) ticket = Ticket::parse(input);
  if (!ticket) {
    KVLANE_ASSERT(printable(ticket.error().message) == ticket.error().message);
    return false;
  }
  const auto again = Ticket::parse(ticket->format());
  KVLANE_ASSERT(ticket->format().size() > protocol::kMaxTicketBytes ||
                again.value().format() == ticket->format());
  const auto address = Address::parse(ticket->address);
  if (!address) return false;
  KVLANE_ASSERT(Address::parse(address->format()).value().is_loopback() == address->is_loopback());
  return true;
}

bool run_chunk(std::string_view input) {
  if (const auto header = ChunkHeader::read(std::as_bytes(std::span(input)))) {
    KVLANE_ASSERT(header->range.bytes + sizeof(ChunkHeader) == input.size());
    return true;
  }
  using transport::LinkDescription;
  const auto address = LinkDescription::decode(input);
  KVLANE_ASSERT(!address ||
                LinkDescription::decode(address->encode()).value().encode() == address->encode());
  return address.has_value();
}

std::vector<std::string> chunk_seeds() {
  std::string values(16, 'v');
  const auto cache =
      LocalCache::create({{{{values.data(), DType::uint8, {}, {1, 1, 1, 16}}}}}, {}).value();
  const auto plan = std::make_shared<const Plan>(Plan::make(cache.description, cache).value());
  const auto tables = std::make_shared<const Tables>(Tables{{0}});
  std::string chunk(sizeof(ChunkHeader) + 16, '\0');
  pack(cache, {1, {1, 2, 0, 16}, std::make_shared<const Selection>(plan, tables, TokenRange{0, 1})},
       std::as_writable_bytes(std::span(chunk)), Stores::cached);
  return {chunk,
          transport::LinkDescription{
              .endpoint = "e", .ring = {1, 2}, .ring_slots = 4, .pool = {{64, 64, {3, 4}, "key"}}}
              .encode()};
}

}  // namespace

Target tickets() { return {"tickets", run_ticket, ticket_seeds}; }
Target chunks() { return {"chunks", run_chunk, chunk_seeds}; }

}  // namespace kvlane::fuzz
