// Tickets with their addresses; and what arrives for a link: its address, and chunks' headers.
#include <cstring>

#include "agent/channel/chunk.h"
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
  const std::string plain = ticket.format();
  ticket.catalog_bytes = 64;
  return {signed_ticket, plain, plain + "later/0/", ticket.format()};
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
  const auto bytes = std::as_bytes(std::span(input));
  if (const auto signal = transport::Signal::read(bytes))
    KVLANE_ASSERT(std::ranges::equal(signal->bytes(), bytes.first(signal->bytes().size())));
  transport::Label label{};
  const std::size_t data_bytes =
      input.size() - input.copy(reinterpret_cast<char*>(label.data()), label.size());
  if (const auto header = ChunkHeader::read(label, data_bytes)) {
    KVLANE_ASSERT(header->range.bytes + sizeof label == input.size());
    return true;
  }
  using transport::LinkDescription;
  const auto address = LinkDescription::decode(input);
  KVLANE_ASSERT(!address ||
                LinkDescription::decode(address->encode()).value().encode() == address->encode());
  return address.has_value();
}

std::vector<std::string> chunk_seeds() {
  const transport::Label label = ChunkHeader::of({1, 2, 0, 16}).label();
  return {
      std::string(reinterpret_cast<const char*>(label.data()), label.size()) + std::string(16, 'v'),
      transport::LinkDescription{.endpoint = "e",
                                 .ring = {{1, 2}, 4},
                                 .pool = {{64, 64, {3, 4}, "key"}},
                                 .device_ring = {{{5, 6}, {{"handle", 7, 8}}}}}
          .encode()};
}

}  // namespace

Target tickets() { return {"tickets", run_ticket, ticket_seeds}; }
Target chunks() { return {"chunks", run_chunk, chunk_seeds}; }

}  // namespace kvlane::fuzz
