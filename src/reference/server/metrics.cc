#include "reference/server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace kvlane::server {

struct Metrics::Families {
  using Counters = prometheus::Family<prometheus::Counter>;

  Counters& counters(const std::string& name, const std::string& help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }
  prometheus::Gauge& gauge(const std::string& name, const std::string& help,
                           const prometheus::Labels& labels = {}) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry).Add(labels);
  }

  prometheus::Registry registry;
  // Routers schedule on vLLM's names.
  prometheus::Gauge& waiting = gauge("vllm:num_requests_waiting", "Sequences that wait for blocks");
  prometheus::Gauge& running = gauge("vllm:num_requests_running", "Sequences that have blocks");
  prometheus::Gauge& usage =
      gauge("vllm:kv_cache_usage_perc", "The share of blocks in use, from 0 to 1");
  prometheus::Gauge& used = gauge("kvlane_server_used_blocks", "Blocks of sequences and of offers");
  Counters& prompt =
      counters("kvlane_server_prompt_tokens_total", "Prompt tokens, by where their KV came from");
  prometheus::Counter& computed = prompt.Add({{"source", "computed"}});
  prometheus::Counter& pulled = prompt.Add({{"source", "pulled"}});
  prometheus::Counter& generated =
      counters("kvlane_server_generated_tokens_total", "Tokens sampled").Add({});
  Counters& hand_offs =
      counters("kvlane_server_hand_offs_total", "Sequences that came with tickets");
  prometheus::Counter& succeeded = hand_offs.Add({{"outcome", "pulled"}});
  prometheus::Counter& recomputed = hand_offs.Add({{"outcome", "recomputed"}});
  prometheus::Counter& failed = hand_offs.Add({{"outcome", "failed"}});
};

Metrics::Metrics(const model::CacheShape& cache)
    : families_(std::make_unique<Families>()), blocks_(cache.blocks) {
  families_
      ->gauge("vllm:cache_config_info", "The cache's shape",
              {{"block_size", std::to_string(cache.block_size)},
               {"num_gpu_blocks", std::to_string(cache.blocks)},
               {"cache_dtype", std::string(name(cache.dtype))}})
      .Set(1);
}

Metrics::~Metrics() = default;

void Metrics::set(const Load& load) {
  families_->waiting.Set(static_cast<double>(load.waiting));
  families_->running.Set(static_cast<double>(load.running));
  families_->used.Set(static_cast<double>(load.used_blocks));
  families_->usage.Set(static_cast<double>(load.used_blocks) / static_cast<double>(blocks_));
}

std::int64_t Metrics::requests_in_hand() const {
  return static_cast<std::int64_t>(families_->waiting.Value() + families_->running.Value());
}

void Metrics::computed(std::int64_t prompt_tokens) {
  families_->computed.Increment(static_cast<double>(prompt_tokens));
}

void Metrics::generated() { families_->generated.Increment(); }

void Metrics::pulled(std::int64_t prompt_tokens) {
  families_->pulled.Increment(static_cast<double>(prompt_tokens));
  families_->succeeded.Increment();
}

void Metrics::pull_failed(bool recomputed) {
  (recomputed ? families_->recomputed : families_->failed).Increment();
}

std::string Metrics::render() const {
  return prometheus::TextSerializer().Serialize(families_->registry.Collect());
}

}  // namespace kvlane::server
