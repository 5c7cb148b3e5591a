// Whom an agent lets in, and whom it dials. docs/security.md has the rules.
#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/address.h"
#include "kvlane/agent.h"
#include "protocol/secret.h"

namespace kvlane {

class Trust {
 public:
  // Reads the secret, from where the options or the environment say.
  static Result<Trust> create(const AgentOptions& options);

  [[nodiscard]] const protocol::Secret& secret() const { return secret_; }

  // For the address in a ticket whose signature has been checked.
  Result<> check_ticket_address(std::string_view text) const;
  [[nodiscard]] std::string introduce(std::string_view address) const;
  // The addresses as this agent dials them. Each text must be an introduction that the secret has
  // signed, or one of the configured peers.
  Result<std::vector<std::string>> find_peers(std::span<const std::string> texts) const;

 private:
  [[nodiscard]] bool is_peer(const Address& address) const;
  Result<std::string> find_peer(std::string_view text) const;

  protocol::Secret secret_;
  std::set<std::string> peers_;
  std::vector<Network> networks_;
};

}  // namespace kvlane
