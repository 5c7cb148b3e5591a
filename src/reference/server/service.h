// The routes. It runs on the HTTP server's thread.
#pragma once

#include <memory>

#include "reference/server/http.h"
#include "reference/server/request.h"
#include "reference/server/scheduler.h"

namespace kvlane::server {

// Takes the keys that the options lack from the environment, and checks them.
Result<> complete_keys(Options& options);

class Service {
 public:
  Service(const Options& options, const Served& served, Scheduler& scheduler, HandOffs& hand_offs,
          const Metrics& metrics)
      : options_(options),
        served_(served),
        scheduler_(scheduler),
        hand_offs_(hand_offs),
        metrics_(metrics) {}

  void handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange);
  // From then on it takes no new work. Returns whether it was draining already.
  bool drain() { return std::exchange(draining_, true); }

 private:
  using Reply = const std::shared_ptr<Exchange>&;

  [[nodiscard]] bool refuses_work(Exchange& exchange) const;
  void health(const HttpRequest& request, Reply exchange);
  void metrics(const HttpRequest& request, Reply exchange);
  void load(const HttpRequest& request, Reply exchange);
  void models(const HttpRequest& request, Reply exchange);
  void complete(const HttpRequest& request, Reply exchange);
  void update(const HttpRequest& request, Reply exchange);
  void offer(const HttpRequest& request, Reply exchange);

  const Options& options_;
  const Served& served_;
  Scheduler& scheduler_;
  HandOffs& hand_offs_;
  const Metrics& metrics_;
  std::time_t started_ = std::time(nullptr);
  bool draining_ = false;
};

}  // namespace kvlane::server
