#include "agent/trust.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "core/error.h"
#include "core/text.h"

namespace kvlane {
namespace {

// Any ticket lets its holder test guesses at leisure, so a short secret is none.
constexpr std::size_t kMinSecretBytes = 16;
constexpr std::size_t kMaxSecretBytes = 16384;

constexpr std::string_view kIntroduction = "kvi1/";

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// The error leaves out the path, which may be the secret itself, put in the wrong variable.
Result<std::string> read_file(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) return errno_error("can't open the file that it names");
  std::string bytes(kMaxSecretBytes + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (std::ferror(file.get()) != 0) return errno_error("can't read the file that it names");
  return bytes;
}

// The same however an editor or a shell saved it.
Result<protocol::Secret> to_secret(std::string text) {
  if (text.size() > kMaxSecretBytes)
    return invalid("the secret is over the limit of {} bytes", kMaxSecretBytes);
  text = to_utf8(std::move(text));
  constexpr std::string_view kSpace = " \t\r\n";
  text.erase(text.find_last_not_of(kSpace) + 1);
  text.erase(0, text.find_first_not_of(kSpace));
  if (text.size() >= kMinSecretBytes) return protocol::Secret(std::move(text));
  return invalid("the secret has fewer than {} bytes; make one with `openssl rand -hex 32`",
                 kMinSecretBytes);
}

Result<protocol::Secret> read_secret(const AgentOptions& options) {
  const std::array<std::pair<const char*, std::string>, 2> files{
      {{"secret_file", options.secret_file},
       {"KVLANE_SECRET_FILE", environment("KVLANE_SECRET_FILE")}}};
  for (const auto& [source, path] : files) {
    if (path.empty()) continue;
    KVLANE_ASSIGN(std::string text, within(source, read_file(path)));
    return within(source, to_secret(std::move(text)));
  }
  const std::string text = environment("KVLANE_SECRET");
  return text.empty() ? protocol::Secret() : within("KVLANE_SECRET", to_secret(text));
}

}  // namespace

Result<Trust> Trust::create(const AgentOptions& options) {
  KVLANE_TRY(protocol::check_openssl());
  Trust trust;
  KVLANE_ASSIGN(trust.secret_, read_secret(options));
  for (const std::string& peer : options.peers) {
    if (peer.find('/') != std::string::npos) {
      KVLANE_ASSIGN(trust.networks_.emplace_back(), within("peers", Network::parse(peer)));
      continue;
    }
    KVLANE_ASSIGN(const Address address, within("peers", Address::parse(peer)));
    trust.peers_.insert(address.format());
  }
  return trust;
}

bool Trust::is_peer(const Address& address) const {
  return peers_.contains(address.format()) ||
         std::ranges::any_of(networks_,
                             [&](const Network& each) { return each.contains(address); });
}

Result<> Trust::check_ticket_address(std::string_view text) const {
  KVLANE_ASSIGN(const Address address, within("ticket", Address::parse(text)));
  const bool has_peers = !peers_.empty() || !networks_.empty();
  if (secret_ || (has_peers ? is_peer(address) : address.is_loopback())) return {};
  return fail(
      ErrorKind::denied,
      "the ticket names {}, which is not {}; give both sides a secret, or list it in `peers`",
      quote(text), has_peers ? "among this agent's peers" : "on loopback");
}

// An introduction is written as a ticket is, under a tag of its own.
std::string Trust::introduce(std::string_view address) const {
  const std::string body = fmt::format("{}{}/", kIntroduction, address);
  return fmt::format("{}{}/", body, secret_ ? secret_.sign(body) : "0");
}

Result<std::vector<std::string>> Trust::find_peers(std::span<const std::string> texts) const {
  std::vector<std::string> addresses;
  for (const std::string& text : texts) {
    KVLANE_ASSIGN(addresses.emplace_back(), find_peer(text));
  }
  return addresses;
}

Result<std::string> Trust::find_peer(std::string_view text) const {
  if (text.starts_with(kIntroduction)) {
    const std::string_view body = text.substr(0, text.find('/', kIntroduction.size()) + 1);
    const std::string_view signature = text.substr(body.size());
    if (body.empty() || !signature.ends_with('/'))
      return invalid("{} is not a whole introduction", quote(text.substr(0, 64)));
    if (secret_ && !secret_.has_signed(body, signature.substr(0, signature.size() - 1))) {
      return fail(
          ErrorKind::denied,
          "the introduction's signature is wrong: it was altered, or its agent has another secret");
    }
    // Without a secret, it is believed as little as a ticket is.
    KVLANE_ASSIGN(
        const Address address,
        within("introduction", Address::parse(body.substr(
                                   kIntroduction.size(), body.size() - kIntroduction.size() - 1))));
    return address.format();
  }
  KVLANE_ASSIGN(const Address address, within("peers", Address::parse(text)));
  if (is_peer(address)) return address.format();
  return fail(ErrorKind::denied,
              "{} is not among this agent's peers; only those, and agents that are introduced, may "
              "be asked by id",
              quote(text));
}

}  // namespace kvlane
