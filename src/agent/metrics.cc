#include "agent/metrics.h"

#include <algorithm>
#include <array>

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "core/error.h"
#include "kvlane/version.h"

namespace kvlane {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::BuildHistogram;
using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;

constexpr auto kReasons = static_cast<std::size_t>(ErrorKind::still_running);

// Every series is there from the start, so that the first failure shows as a rise.
class ByReason {
 public:
  ByReason(Family<Counter>& family, prometheus::Labels labels) {
    for (std::size_t i = 0; i < kReasons; ++i) {
      labels["reason"] = name(static_cast<ErrorKind>(i));
      counters_[i] = &family.Add(labels);
    }
  }

  void count(ErrorKind reason) { counters_.at(static_cast<std::size_t>(reason))->Increment(); }

 private:
  std::array<Counter*, kReasons> counters_{};
};

}  // namespace

struct Metrics::Families {
  template <class T>
  Family<T>& add(prometheus::detail::Builder<T> builder, const std::string& name,
                 const std::string& help) {
    return builder.Name("kvlane_" + name).Help(help).Register(registry);
  }

  struct OfKind {
    Counter& requests;
    ByReason failures;
    prometheus::Histogram& duration;
  };

  OfKind make(RequestKind kind) {
    const prometheus::Labels labels{{"kind", std::string(name(kind))}};
    const prometheus::Histogram::BucketBoundaries buckets{
        0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60};
    return {requests.Add(labels), ByReason(failures, labels), durations.Add(labels, buckets)};
  }
  OfKind& of(RequestKind kind) { return kinds.at(static_cast<std::size_t>(kind)); }

  prometheus::Registry registry;
  Family<Gauge>& info = add(BuildGauge(), "info", "The version, and the transport library");
  Family<Counter>& requests = add(BuildCounter(), "requests_total", "Offers, holds and pulls made");
  Family<Counter>& failures = add(BuildCounter(), "failures_total", "Those that failed");
  Family<prometheus::Histogram>& durations = add(BuildHistogram(), "request_duration_seconds",
                                                 "From call to end, of those that succeeded");
  Counter& expired_leases =
      add(BuildCounter(), "expired_leases_total", "Offers whose lease lapsed").Add({});
  Family<Counter>& bytes = add(BuildCounter(), "bytes_total", "KV bytes on the wire");
  Family<Gauge>& links = add(BuildGauge(), "links", "Open data links, by what carries them");
  ByReason disconnects{add(BuildCounter(), "disconnects_total", "Connections ended or refused"),
                       {}};
  Family<Counter>& resumes = add(BuildCounter(), "resumes_total", "What went on after a loss");
  // In the order of Resumed::What.
  std::array<Counter*, 3> resumed{&resumes.Add({{"of", "connection"}}),
                                  &resumes.Add({{"of", "link"}}), &resumes.Add({{"of", "pull"}})};
  Family<Gauge>& cards =
      add(BuildGauge(), "card_up", "Whether a network device of the links is up");
  Gauge& running = add(BuildGauge(), "running_requests", "Requests that have not ended").Add({});
  Gauge& pinned = add(BuildGauge(), "pinned_blocks", "Blocks of running offers and pulls").Add({});
  Gauge& peers = add(BuildGauge(), "peers", "Peers, also those that may come back").Add({});
  Gauge& staging =
      add(BuildGauge(), "staging_bytes", "For chunks in flight, on the host and the GPU").Add({});
  std::array<OfKind, 3> kinds{make(RequestKind::offer), make(RequestKind::hold),
                              make(RequestKind::pull)};
};

Metrics::Metrics(const std::string& transport) : families_(std::make_unique<Families>()) {
  families_->info.Add({{"version", std::string(version())}, {"library", transport}}).Set(1);
}

Metrics::~Metrics() = default;

void Metrics::started(RequestKind kind) { families_->of(kind).requests.Increment(); }

void Metrics::ended(RequestKind kind, const protocol::End& end, double seconds) {
  if (end.outcome) return families_->of(kind).duration.Observe(seconds);
  families_->of(kind).failures.count(end.outcome.error().kind);
  if (end.lapsed) families_->expired_leases.Increment();
}

void Metrics::refused(RequestKind kind, ErrorKind reason) {
  started(kind);
  families_->of(kind).failures.count(reason);
}

void Metrics::disconnected(ErrorKind reason) { families_->disconnects.count(reason); }

void Metrics::resumed(protocol::Resumed::What what) {
  families_->resumed.at(static_cast<std::size_t>(what))->Increment();
}

void Metrics::set_card(const std::string& name, bool up) {
  families_->cards.Add({{"card", name}}).Set(up ? 1 : 0);
}

LinkMeter Metrics::meter_link(const std::string& route, bool sender) {
  const prometheus::Labels labels{{"direction", sender ? "sent" : "received"},
                                  {"transport", route}};
  const std::shared_ptr<Gauge> open(&families_->links.Add(labels),
                                    [](Gauge* gauge) { gauge->Decrement(); });
  open->Increment();
  return [open, &counter = families_->bytes.Add(labels)](std::int64_t bytes) {
    counter.Increment(static_cast<double>(bytes));
  };
}

void Metrics::served(std::int64_t bytes) {
  families_->bytes.Add({{"direction", "sent"}, {"transport", "direct"}})
      .Increment(static_cast<double>(bytes));
}

void Metrics::set(const AgentStats& stats) {
  families_->running.Set(static_cast<double>(stats.requests));
  families_->pinned.Set(static_cast<double>(stats.pinned_blocks));
  families_->peers.Set(static_cast<double>(stats.peers));
  families_->staging.Set(static_cast<double>(stats.staging_bytes));
}

std::string Metrics::render(std::span<const Metrics* const> all, bool with_ranks) {
  std::vector<prometheus::MetricFamily> merged;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    for (prometheus::MetricFamily& family : all[rank]->families_->registry.Collect()) {
      auto same = std::ranges::find(merged, family.name, &prometheus::MetricFamily::name);
      if (same == merged.end())
        same = merged.insert(same, {family.name, family.help, family.type, {}});
      for (prometheus::ClientMetric& series : family.metric) {
        if (with_ranks) series.label.push_back({"rank", std::to_string(rank)});
        same->metric.push_back(std::move(series));
      }
    }
  }
  return prometheus::TextSerializer().Serialize(merged);
}

}  // namespace kvlane
