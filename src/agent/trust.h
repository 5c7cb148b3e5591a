// Whom an agent lets in, and whom it dials. docs/security.md has the rules.
#pragma once

#include <set>
#include <string>
#include <string_view>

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
  // The address as this agent dials it. Fails unless it is among the configured peers.
  Result<std::string> find_peer(std::string_view text) const;

 private:
  protocol::Secret secret_;
  std::set<std::string> peers_;
};

}  // namespace kvlane
