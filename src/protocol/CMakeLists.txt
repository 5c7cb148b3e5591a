kvlane_part(protocol
  SOURCES codec.cc coverage.cc node.cc offers.cc peers.cc pulls.cc readers.cc requests.cc
          ticket.cc
  USES cache
  LIBRARIES nlohmann_json::nlohmann_json)
