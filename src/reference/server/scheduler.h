// The thread that runs the decoder. Each step computes a chunk of one prompt, and then a token for
// every sequence that is past its own.
//
// A sequence gets all the blocks that it may need before it starts, so none is ever preempted. With
// that, and with chunks that begin at fixed places, its output doesn't depend on the other
// requests.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "reference/server/hand_offs.h"
#include "reference/server/metrics.h"
#include "reference/server/update.h"

namespace kvlane::server {

// Its methods are for any thread. Callbacks come on its own.
class Scheduler {
 public:
  Scheduler(model::Decoder& decoder, HandOffs& hand_offs, Metrics& metrics, const Options& options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  Result<> start();
  // Each must fit the pool.
  void submit(std::vector<Task> tasks);
  // Once the requests that have begun have finished; the others then start on the new weights.
  void update(WeightsUpdate update, std::function<void(const Result<>&)> on_done);
  // Until another server has pulled them, no update can begin.
  void offer_weights(std::function<void(const Result<Tickets>&)> on_offered);
  // Calls back when all sequences and offers have ended. With `at_once`, it ends them.
  void drain(bool at_once, std::function<void()> on_drained);

  [[nodiscard]] bool usable() const { return usable_; }
  [[nodiscard]] std::string why_unusable() const;
  // Whether a drain has ended what was under way.
  [[nodiscard]] bool interrupted() const { return interrupted_; }
  // Empty until it has weights.
  [[nodiscard]] std::string version() const;

 private:
  struct Sequence {
    explicit Sequence(Task given)
        : task(std::move(given)), tokens(task.prompt), sampler(task.sampling) {}
    // Of the prompt's tokens but the last, which takes the path of the generated ones.
    [[nodiscard]] std::int64_t left_to_prefill() const {
      return std::ssize(task.prompt) - 1 - cached;
    }

    Task task;
    Tokens tokens;
    Sampler sampler;
    std::vector<std::int64_t> blocks;
    std::int64_t cached = 0;
    std::int64_t pulled = 0;
    std::vector<Scored> scores;
    std::optional<Transfer> pull;
    bool over = false;
  };

  struct Offered {
    Transfer offer;
    std::vector<std::int64_t> blocks;
    std::shared_ptr<Listener> unanswered;  // Until it has sent the tickets.
  };

  struct AskedUpdate {
    WeightsUpdate update;
    std::function<void(const Result<>&)> on_done;
  };

  void post(std::function<void()> work);
  void run();
  // Returns whether it computed anything.
  bool step();
  void sweep();
  // Whether the first of the waiting tasks belongs to a request of which another task has started.
  [[nodiscard]] bool next_has_begun() const;
  void begin_update();
  Result<> apply(WeightsUpdate update);
  void end_update(const Result<>& outcome);
  [[nodiscard]] std::int64_t blocks_for(const Task& task) const;
  [[nodiscard]] std::int64_t blocks_to_admit_next() const;
  void admit();
  void check_pull(Sequence& sequence, const Result<>& outcome);
  Result<> prefill(Sequence& sequence);
  Result<> decode(const std::vector<Sequence*>& batch);
  void advance(Sequence& sequence, std::span<const float> logits);
  void finish(Sequence& sequence, bool stopped);
  void turn_away(const Task& task, int status, std::string_view code, const std::string& message);
  void report_load();

  model::Decoder& decoder_;
  HandOffs& hand_offs_;
  Metrics& metrics_;
  const Options& options_;
  std::atomic<bool> usable_;
  std::atomic<bool> interrupted_ = false;

  mutable std::mutex mutex_;  // For the next two. Only the thread itself changes version_.
  std::vector<std::function<void()>> inbox_;
  std::string version_;
  bool quit_ = false;
  std::condition_variable posted_;

  std::vector<std::int64_t> free_blocks_;
  std::deque<Task> waiting_;
  std::list<Sequence> running_;
  std::list<Offered> offered_;
  std::deque<AskedUpdate> updates_;
  // It has the decoder while it applies the first of those, so that this thread can mind the rest.
  std::thread updater_;
  std::chrono::steady_clock::time_point update_began_;
  std::function<void()> on_drained_;
  std::thread thread_;
};

}  // namespace kvlane::server
