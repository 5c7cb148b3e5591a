kvlane_part(protocol
  SOURCES admission.cc channel.cc codec.cc coverage.cc early_claims.cc framer.cc handshake.cc
          inflow.cc link_keeper.cc links.cc node.cc offers.cc outflow.cc peers.cc peers_away.cc
          pull_request.cc pulls.cc pulls_direct.cc readers.cc requests.cc secret.cc session.cc
          terms.cc ticket.cc
  USES cache core
  LIBRARIES nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::libxxhash)
