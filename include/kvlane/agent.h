#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/cache.h"
#include "kvlane/handles.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

struct AgentOptions {
  // HOST:PORT of the control channel; port 0 takes a free one. An agent that listens on loopback
  // stays there altogether: it opens no other port and dials no other host.
  std::string listen = "127.0.0.1:0";
  std::string advertise{};           // HOST or HOST:PORT for tickets, if peers can't dial `listen`.
  std::string transport = "auto";    // "auto", "ucx" or "libfabric".
  bool shared_memory = true;         // False: treat peers on this host like any other.
  double lease_seconds = 30;         // How long an offer waits for decode, or for a loss to pass.
  double peer_timeout_seconds = 10;  // A connection or a link that is silent so long is replaced.
  std::int64_t staging_bytes = std::int64_t{64} << 20;  // For all peers together; 8 MiB or more.
  bool allow_lossy = true;  // False refuses a pull that would lose precision or range.
  // The agents that may be asked by id without an introduction, each as HOST:PORT, or networks such
  // as "10.0.0.0/16". Without a secret, they are also the only ones that a ticket may name.
  std::vector<std::string> peers{};
  // Holds the secret that peers must share. Empty: KVLANE_SECRET_FILE names it, or KVLANE_SECRET is
  // the secret, or there is none.
  std::string secret_file{};
  bool allow_unauthenticated = false;  // Lets it listen beyond loopback without a secret.

  // Network devices, such as "mlx5_0:1" or "eth0". Several are used at once. Empty: the cards
  // nearest to the cache's GPU, or one RDMA card, or else the device that the agent listens on.
  std::vector<std::string> devices{};
  std::string data_ports{};  // "FIRST-LAST": the TCP ports that links may listen on. Empty: any.
  std::string provider{};    // libfabric's, such as "efa". Empty: the best that there is.
  // Lets peers that allow it too read this whole cache by RDMA, or map it if it is on a GPU of
  // their host. Both skip the checksum.
  bool allow_direct = false;
  // "auto"; "packed", which exposes nothing; or "direct", which allows that path and takes it
  // wherever it is possible.
  std::string path = "auto";

  std::optional<std::int64_t> lanes{};  // Threads that move KV. Unset: by the cards and the cores.
  // Of the GPU's memory, beside staging_bytes, if the cache is on one. 0, or 8 MiB or more.
  std::int64_t device_staging_bytes = std::int64_t{256} << 20;
};

struct OfferOptions {
  std::int64_t readers = 1;  // How many pulls to expect from each decode rank.
  std::string weights_version{};
  std::vector<std::int64_t> token_ids{};  // The prompt's. If a pull has them too, they must agree.
  bool ready = true;                      // False: only what Offer::mark_ready names is sent.
  bool by_id = false;                     // Lets pull_by_id find it, without its ticket.
  After after{};                          // No block is read before that.
  // Its blocks are not yet known, and come with Offer::mark_ready. `ready` then counts as false.
  bool growing = false;
  std::optional<double> lease_seconds{};  // Unset: the agent's.
};

struct HoldOptions {
  double timeout_seconds = 3600;
};

struct PullOptions {
  std::int64_t skip_tokens = 0;  // Tokens before this one are neither sent nor written.
  std::string weights_version{};
  double timeout_seconds = 30;
  std::vector<std::int64_t> token_ids{};  // The prompt's, from token 0.
  After after{};                          // No block is written before that.
  // By id: how much of the timeout may pass before every rank has offered. Unset: all.
  std::optional<double> offer_timeout_seconds{};
};

// What one rank holds of a tensor: `array` lies at `offset` in a whole of `shape`.
struct Slice {
  TensorView array{};
  std::vector<std::int64_t> shape{};   // Empty: the array is the whole tensor.
  std::vector<std::int64_t> offset{};  // Empty: zeros.
};

// The same slices as an offer has, at an earlier version.
struct PreviousWeights {
  std::string version{};
  std::map<std::string, Slice> tensors{};
};

struct OfferWeightsOptions {
  // How many pulls to expect from each server rank. Unset: any number, and there is no lease.
  std::optional<std::int64_t> readers{};
  std::optional<double> timeout_seconds{};  // It ends then, whoever is still pulling.
  After after{};                            // On a GPU, the call first waits for that.
  // A shard of that version then gets only what has changed. These arrays are lent too.
  std::optional<PreviousWeights> previous{};
};

struct AgentStats {
  std::int64_t requests = 0;       // Offers, holds and pulls that have not ended.
  std::int64_t peers = 0;          // Connected, or away and awaited.
  std::int64_t staging_bytes = 0;  // Allocated now, on the host and on the GPU.
  std::int64_t pinned_blocks = 0;  // Of running offers and pulls, each counting its own.
};

class AgentCore;
class Shard;

// Hands one cache's blocks to other agents and takes blocks from them. Safe to use from several
// threads. offer, hold and pull return at once; an error from them means that nothing was started.
class Agent {
 public:
  static Result<Agent> create(const Cache& cache, const AgentOptions& options = {});
  // Without a cache, for weights alone. It is quickest for those that are on `device`.
  static Result<Agent> create(Device device, const AgentOptions& options = {});

  Agent(Agent&& other) noexcept;
  Agent& operator=(Agent&& other) noexcept;
  ~Agent();

  // HOST:PORT as tickets state it.
  [[nodiscard]] const std::string& address() const;

  // The address, signed with the secret. Whoever has the secret too may ask this agent by id
  // without having it among its peers. It holds for any agent at that address.
  [[nodiscard]] std::string introduction() const;

  // Prefill: lends out the first `num_tokens` tokens of `blocks`. They must not change until the
  // offer is done.
  Result<Offer> offer(std::string_view request_id, const BlockTables& blocks,
                      std::int64_t num_tokens, const OfferOptions& options = {});

  // Decode: keeps offers alive while their request queues. One ticket for each prefill rank.
  Result<Hold> hold(std::span<const std::string> tickets, const HoldOptions& options = {});

  // Decode: writes tokens [skip_tokens, num_tokens) into `blocks`, which count from token 0 and
  // are the agent's until the pull is done. A pull of no tokens only releases the offers.
  Result<Pull> pull(std::span<const std::string> tickets, const BlockTables& blocks,
                    std::int64_t num_tokens, const PullOptions& options = {});

  // Decode: takes nothing, lets the offers count this rank as done, and ends their hold.
  Result<Pull> release(std::span<const std::string> tickets);

  // Decode: hold and pull without tickets, and perhaps before the offers exist. For each prefill
  // rank, `peers` has its introduction, or an address that is among AgentOptions::peers.
  Result<Hold> hold_by_id(std::string_view request_id, std::span<const std::string> peers,
                          const HoldOptions& options = {});
  Result<Pull> pull_by_id(std::string_view request_id, std::span<const std::string> peers,
                          const BlockTables& blocks, std::int64_t num_tokens,
                          const PullOptions& options = {});

  // A trainer's rank: lends out what it holds of each tensor, by its name in the checkpoint, for
  // Update::pull. The arrays must stay, unchanged, until the offer is done.
  Result<Offer> offer_weights(std::string_view version, const std::map<std::string, Slice>& tensors,
                              const OfferWeightsOptions& options = {});
  // A server's rank: the same for a new replica. No update of the shard can begin meanwhile.
  Result<Offer> offer_weights(std::string_view version, const Shard& shard,
                              const OfferWeightsOptions& options = {});

  // Fails in a forked child, as offer, hold and pull do. There the next four return nothing.
  Result<> check_process() const;

  // The requests that have ended since the last call, oldest first; at most the last 100,000.
  [[nodiscard]] std::vector<Handle> poll();

  [[nodiscard]] AgentStats stats() const;
  // In Prometheus's text format.
  [[nodiscard]] std::string metrics() const;
  // Those of several agents as one text, with each one's index as the label `rank`.
  [[nodiscard]] static std::string metrics_of(std::span<const Agent> ranks);

  // Cancels all requests, tells the peers, and returns once the cache is no longer touched, nor
  // mapped by a peer. The destructor calls it.
  void close();

 private:
  friend class AgentCore;
  explicit Agent(std::shared_ptr<AgentCore> core);

  std::shared_ptr<AgentCore> core_;
};

}  // namespace kvlane
