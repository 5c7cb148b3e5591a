// One hold or pull on decode. It has one leg, and so one claim, for each prefill rank.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cache/selection.h"
#include "protocol/coverage.h"
#include "protocol/inflow.h"
#include "protocol/peers.h"
#include "protocol/readers.h"
#include "protocol/ticket.h"

namespace kvlane::protocol {

// One question to one offer of weights, on behalf of a pull of weights.
struct FetchSpec {
  Serial pull = 0;
  Question question{};
  SharedParcel parcel{};
};

struct PullSpec {
  // A pull of no tokens, which ends at once.
  [[nodiscard]] bool is_release() const { return !hold && !fetch && tokens.size() == 0; }
  [[nodiscard]] bool is_plain_hold() const { return hold && !reader; }
  [[nodiscard]] Duration first_timeout() const { return std::min(timeout, offer_timeout); }

  // By id, a ticket has only its address and request id until prefill has told the rest.
  std::vector<Ticket> tickets{};
  bool by_id = false;
  Duration timeout{};
  Duration offer_timeout = kMaxDuration;  // By id, until every rank has offered.
  bool hold = false;                      // It only renews; the rest is unused.
  SharedTables blocks{};
  TokenRange tokens{};
  std::string weights_version{};
  Digest prompt = 0;
  SharedScales scales{};
  bool gated = false;  // Nothing is asked for until Node::open_gate.
  // It makes a hold into a pull of weights, which keeps the offers while its fetches run, outlasts
  // those, and then counts as this reader.
  std::optional<Reader> reader{};
  std::optional<FetchSpec> fetch{};
};

struct Leg {
  // Takes a range of the payload that prefill has sent or granted. False if it is a repetition.
  Result<bool> begin(PayloadRange range);
  static Error misfit(PayloadRange range);

  ClaimId claim = 0;
  PeerId peer = 0;
  bool open = false;             // Prefill may still have the claim.
  bool needed = false;           // Its peer has said hello, and holds something for this rank.
  std::optional<Error> error{};  // Why the leg can supply nothing.
  SharedScales scales{};         // The offer's. Null until they and its terms are known.
  SharedSelection selection{};   // Once the pull has started.
  SharedParcel parcel{};         // Or else that of a fetch.
  bool asked = false;            // Its peer has been sent the Pull.
  Coverage begun{};
  std::int64_t missing_bytes = 0;  // Not yet both written and verified.
  bool direct = false;             // It has asked for that path.
  std::optional<Inflow> inflow{};  // Once prefill has granted it.
  bool started_over = false;       // With a new peer, since its last renewal.
  int reads = 0;                   // That have begun and not ended.
};

// What carried a pull from the first peer that delivered.
class Route {
 public:
  // A link's route is its library, its device, and perhaps more words.
  void add(LinkId link, const std::string& route);
  // With the devices of all links that took part, as "ucx tcp/eth0+tcp/eth1".
  [[nodiscard]] std::string text() const;

 private:
  std::map<LinkId, std::string> links_;
};

struct PullRequest {
  // Gives each needed leg its selection, and returns true, once it is known that together they
  // supply every byte exactly once and that no rank will refuse. Until then nothing is asked for.
  Result<bool> prepare(const Config& config, Peers& peers);
  // Counts a verified range of the leg's payload. Returns the layers that it completes.
  std::vector<std::int64_t> count(Leg& leg, std::int64_t offset, std::int64_t length,
                                  std::int64_t first_layer);

  Serial serial = 0;
  PullSpec spec;
  std::vector<Leg> legs{};
  bool started = false;
  std::vector<std::int64_t> missing_by_layer{};
  Time began_at{};
  Time renew_at = Time::max();
  std::optional<Result<>> outcome{};  // Once it has one, it only waits for its permits.
  int permits = 0;
  std::set<Serial> fetches{};  // That have not ended.
  std::int64_t bytes = 0;
  Route route{};
};

}  // namespace kvlane::protocol
