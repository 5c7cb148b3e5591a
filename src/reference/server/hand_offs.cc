#include "reference/server/hand_offs.h"

#include <atomic>

#include "core/error.h"
#include "core/text.h"
#include "core/thread.h"

namespace kvlane::server {
namespace {

// A port of 0, or none, stays so.
std::string address_for(std::int64_t rank, const std::string& address) {
  const std::size_t colon = address.rfind(':');
  const auto port = parse_integer<std::uint16_t>(address.substr(colon + 1));
  if (colon == std::string::npos || port.value_or(0) == 0) return address;
  return fmt::format("{}:{}", address.substr(0, colon), *port + rank);
}

}  // namespace

std::optional<Result<>> Transfer::outcome() const {
  bool running = false;
  for (const Handle& handle : handles_) {
    if (!handle.done()) {
      running = true;
    } else if (Result<> ended = handle.wait(); !ended) {
      cancel();
      return ended;
    }
  }
  return running ? std::nullopt : std::optional(Result<>());
}

void Transfer::cancel() const {
  for (const Handle& handle : handles_) handle.cancel();
}

Result<HandOffs> HandOffs::start(const model::Decoder& decoder, const Options& options) {
  HandOffs all;
  all.timeout_seconds_ = options.hand_off_timeout_seconds;
  for (std::int64_t rank = 0; rank < options.tp; ++rank) {
    const model::PagedCache& paged = decoder.cache(rank);
    KVLANE_ASSIGN(const Cache cache,
                  Cache::create(paged.layers(), {.model = decoder.architecture().label(),
                                                 .kv_heads = decoder.architecture().kv_heads,
                                                 .tp_rank = rank,
                                                 .tp_size = options.tp,
                                                 .scales = paged.scales()}));
    AgentOptions own = options.agent;
    own.listen = address_for(rank, own.listen);
    own.advertise = address_for(rank, own.advertise);
    KVLANE_ASSIGN(Agent agent, Agent::create(cache, own));
    all.caches_.push_back(cache);
    all.agents_.push_back(std::move(agent));
  }
  return all;
}

Result<Transfer> HandOffs::on_every_rank(const auto& begin) {
  Transfer transfer;
  for (Agent& agent : agents_) {
    const auto handle = begin(agent);
    if (!handle) {
      transfer.cancel();
      return handle.error();
    }
    transfer.handles_.push_back(*handle);
    if constexpr (requires { handle->ticket(); }) transfer.tickets_.push_back(handle->ticket());
  }
  return transfer;
}

Result<Transfer> HandOffs::offer(const Task& task, model::Blocks blocks,
                                 const std::string& version) {
  return on_every_rank([&](Agent& agent) {
    return agent.offer(task.request_id, blocks, std::ssize(task.prompt) - 1,
                       {.weights_version = version, .token_ids = task.prompt});
  });
}

Result<Transfer> HandOffs::pull(const Task& task, model::Blocks blocks,
                                const std::string& version) {
  if (task.tickets->empty()) return invalid("kv_transfer_params has no kvlane_tickets for it");
  std::size_t started = 0;
  auto transfer = on_every_rank([&](Agent& agent) {
    auto pull = agent.pull(*task.tickets, blocks, std::ssize(task.prompt) - 1,
                           {.weights_version = version,
                            .timeout_seconds = timeout_seconds_,
                            .token_ids = task.prompt});
    started += pull ? 1 : 0;
    return pull;
  });
  // A pull that didn't start neither ends the hold nor counts as the offers' reader.
  release_from(started, *task.tickets);
  return transfer;
}

// Whatever is wrong with the tickets, the pull will say.
void HandOffs::hold(const Task& task) {
  if (task.tickets) std::ignore = agents_.front().hold(*task.tickets);
}

void HandOffs::release(const std::optional<Tickets>& tickets) {
  if (!tickets) return;
  // Requests that are refused never wake the scheduler, so it can't be left to that.
  forget_ended();
  release_from(0, *tickets);
}

// Tickets that one rank can't read, no rank can.
void HandOffs::release_from(std::size_t first_rank, const Tickets& tickets) {
  for (Agent& agent : std::span(agents_).subspan(first_rank)) {
    if (!agent.pull(tickets, {}, 0)) return;
  }
}

Result<Transfer> HandOffs::offer_weights(const model::Decoder& decoder,
                                         const std::string& version) {
  std::int64_t rank = 0;
  return on_every_rank([&](Agent& agent) {
    return agent.offer_weights(
        version, decoder.shard(rank++),
        {.readers = 1, .timeout_seconds = PullWeightsOptions().timeout_seconds});
  });
}

// The first failure stops the other ranks, and is the one that is told.
Result<> HandOffs::pull_weights(std::span<Update> updates, const Tickets& tickets,
                                PullWeightsOptions options) {
  std::atomic<bool> failed = false;
  Result<> outcome;
  const auto check = [&](const auto& result) {
    if (!result && !failed.exchange(true)) outcome = result.error();
  };
  options.interrupted = [&failed, asked = std::move(options.interrupted)] {
    return failed || (asked && asked());
  };
  std::vector<std::thread> threads;
  for (std::size_t rank = 0; rank < updates.size() && !failed; ++rank) {
    auto thread = start_thread("kvlane-weights", [&, rank] {
      check(updates[rank].pull(agents_[rank], tickets, options));
    });
    check(thread);
    if (thread) threads.push_back(std::move(*thread));
  }
  for (std::thread& thread : threads) thread.join();
  return outcome;
}

Result<> HandOffs::reload_scales(const model::Decoder& decoder) {
  for (std::int64_t rank = 0; Cache & cache : caches_)
    KVLANE_TRY(cache.set_scales(decoder.cache(rank++).scales()));
  return {};
}

void HandOffs::forget_ended() {
  for (Agent& agent : agents_) std::ignore = agent.poll();
}

}  // namespace kvlane::server
