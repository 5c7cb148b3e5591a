// The ranks' agents, used as one.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvlane/agent.h"
#include "reference/model/decoder.h"
#include "reference/server/options.h"
#include "reference/server/task.h"

namespace kvlane::server {

// One request's offers or pulls, or the offers of the weights, on all ranks.
class Transfer {
 public:
  [[nodiscard]] const Tickets& tickets() const { return tickets_; }
  // Once no rank touches the blocks any more. The first failure cancels the other ranks.
  [[nodiscard]] std::optional<Result<>> outcome() const;
  void cancel() const;

 private:
  friend class HandOffs;

  std::vector<Handle> handles_;
  Tickets tickets_;
};

// What moves is the KV of all of a prompt's tokens but the last, which decode computes.
class HandOffs {
 public:
  // The decoder must outlive them.
  static Result<HandOffs> start(const model::Decoder& decoder, const Options& options);

  Result<Transfer> offer(const Task& task, model::Blocks blocks, const std::string& version);
  // Until the task is pulled or released. Any thread may call these three.
  void hold(const Task& task);
  void release(const std::optional<Tickets>& tickets);
  [[nodiscard]] std::string metrics() const { return Agent::metrics_of(agents_); }

  // If it can't start, the offers are released.
  Result<Transfer> pull(const Task& task, model::Blocks blocks, const std::string& version);

  // For one other server, under the version that this one gives them.
  Result<Transfer> offer_weights(const model::Decoder& decoder, const std::string& version);
  // Into an open update for each rank, all at once. It blocks, and may run beside the other calls.
  Result<> pull_weights(std::span<Update> updates, const Tickets& tickets,
                        PullWeightsOptions options);
  Result<> reload_scales(const model::Decoder& decoder);
  // Transfers keep their own handles, so the agents' lists of ended ones only take up memory.
  void forget_ended();

 private:
  Result<Transfer> on_every_rank(const auto& begin);
  void release_from(std::size_t first_rank, const Tickets& tickets);

  double timeout_seconds_ = 0;
  std::vector<Cache> caches_;
  std::vector<Agent> agents_;
};

}  // namespace kvlane::server
