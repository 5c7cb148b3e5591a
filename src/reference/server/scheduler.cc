#include "reference/server/scheduler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/log.h"
#include "core/numbers.h"
#include "core/text.h"
#include "core/thread.h"
#include "kernels/convert.h"

namespace kvlane::server {
namespace {

// Long enough for OpenBLAS, and short enough that the other sequences go on meanwhile.
constexpr std::int64_t kChunkTokens = 256;

bool is_finite(std::span<const float> values) {
  return std::isfinite(amax(values.data(), DType::float32, std::ssize(values)));
}

Error not_finite() { return fail(ErrorKind::corrupt, "the model's logits are not finite"); }

void log_update(const WeightsUpdate& update, const Result<>& outcome, bool usable,
                std::chrono::duration<double> taken) {
  const std::string what = fmt::format("the update of the weights to version {}, from {},",
                                       quote(update.version), update.origin());
  if (outcome) return announce(fmt::format("{} took {:.2f} s", what, taken.count()));
  log(usable ? LogLevel::warning : LogLevel::error, "{} {}: {}", what,
      usable ? "was refused" : "failed midway", outcome.error().message);
}

}  // namespace

Scheduler::Scheduler(model::Decoder& decoder, HandOffs& hand_offs, Metrics& metrics,
                     const Options& options)
    : decoder_(decoder),
      hand_offs_(hand_offs),
      metrics_(metrics),
      options_(options),
      usable_(decoder.usable()),
      version_(options.weights_version.empty() && usable_ ? decoder.fingerprint()
                                                          : options.weights_version),
      free_blocks_(decoder.cache(0).shape().blocks) {
  std::iota(free_blocks_.rbegin(), free_blocks_.rend(), 0);
}

Scheduler::~Scheduler() {
  post([this] { quit_ = true; });
  if (thread_.joinable()) thread_.join();
  interrupted_ = true;
  if (updater_.joinable()) updater_.join();
}

Result<> Scheduler::start() {
  KVLANE_ASSIGN(thread_, start_thread("kvlane-model", [this] { run(); }));
  return {};
}

std::string Scheduler::version() const {
  const std::scoped_lock lock(mutex_);
  return version_;
}

std::string Scheduler::why_unusable() const {
  return version().empty() ? "the server has no weights yet; an update must bring them"
                           : "an update of the weights failed midway; update them again";
}

void Scheduler::post(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  inbox_.push_back(std::move(work));
  posted_.notify_one();
}

void Scheduler::submit(std::vector<Task> tasks) {
  for (const Task& task : tasks) hand_offs_.hold(task);
  post([this, tasks = std::move(tasks)]() mutable {
    std::ranges::move(tasks, std::back_inserter(waiting_));
  });
}

void Scheduler::update(WeightsUpdate update, std::function<void(const Result<>&)> on_done) {
  post([this, asked = AskedUpdate{std::move(update), std::move(on_done)}] {
    updates_.push_back(asked);
  });
}

void Scheduler::offer_weights(std::function<void(const Result<Tickets>&)> on_offered) {
  post([this, on_offered = std::move(on_offered)] {
    if (!updates_.empty()) return on_offered(invalid("the weights are being updated; ask again"));
    auto offer = hand_offs_.offer_weights(decoder_, version_);
    if (!offer) return on_offered(offer.error());
    on_offered(offer->tickets());
    offered_.push_back({std::move(*offer), {}, nullptr});
  });
}

void Scheduler::drain(bool at_once, std::function<void()> on_drained) {
  post([this, at_once, on_drained = std::move(on_drained)] {
    on_drained_ = on_drained;
    if (!at_once) return;
    interrupted_ = true;
    const std::string why = "the server is shutting down";
    for (const Task& task : waiting_) task.listener->on_error(503, "shutting_down", why);
    for (const Sequence& sequence : running_)
      sequence.task.listener->on_error(503, "shutting_down", why);
    for (; updates_.size() > (updater_.joinable() ? 1 : 0); updates_.pop_back())
      updates_.back().on_done(Error{ErrorKind::cancelled, why});
    for (const Offered& offered : offered_) offered.offer.cancel();
  });
}

void Scheduler::run() {
  while (!quit_) {
    const bool computed = step();
    const bool idle = waiting_.empty() && running_.empty() && offered_.empty() && updates_.empty();
    if (idle && on_drained_) std::exchange(on_drained_, {})();

    std::unique_lock lock(mutex_);
    const auto has_mail = [&] { return !inbox_.empty(); };
    if (idle) posted_.wait(lock, has_mail);
    // Transfers end on the agents' threads, and only a pull keeps a client waiting.
    if (!computed)
      posted_.wait_for(lock, std::chrono::milliseconds(running_.empty() ? 10 : 1), has_mail);
    const auto mail = std::exchange(inbox_, {});
    lock.unlock();
    for (const auto& work : mail) work();
  }
}

bool Scheduler::step() {
  sweep();
  begin_update();
  admit();
  report_load();

  const auto fail_all = [](const std::vector<Sequence*>& sequences, const Result<>& outcome) {
    for (const Sequence* sequence : sequences) {
      if (!outcome) sequence->task.listener->on_error(500, "model_failed", outcome.error().message);
    }
  };
  const auto prompt = std::ranges::find_if(
      running_, [](const Sequence& s) { return !s.pull && s.left_to_prefill() > 0; });
  const bool prefills = prompt != running_.end() && !prompt->task.listener->abandoned();
  if (prefills) fail_all({&*prompt}, prefill(*prompt));
  std::vector<Sequence*> batch;
  for (Sequence& sequence : running_) {
    if (sequence.left_to_prefill() <= 0) batch.push_back(&sequence);
  }
  if (!batch.empty()) fail_all(batch, decode(batch));

  sweep();
  report_load();
  return prefills || !batch.empty();
}

void Scheduler::report_load() {
  metrics_.set({std::ssize(waiting_), std::ssize(running_),
                decoder_.cache(0).shape().blocks - std::ssize(free_blocks_)});
}

// Takes back the blocks of whatever has ended.
void Scheduler::sweep() {
  const auto free = [&](const std::vector<std::int64_t>& blocks) {
    free_blocks_.insert(free_blocks_.end(), blocks.rbegin(), blocks.rend());
    return true;
  };
  std::erase_if(offered_, [&](Offered& offered) {
    if (offered.unanswered && offered.unanswered->answered()) offered.unanswered.reset();
    if (offered.unanswered && offered.unanswered->abandoned()) offered.offer.cancel();
    return offered.offer.outcome() && free(offered.blocks);
  });
  std::erase_if(waiting_, [&](const Task& task) {
    const bool abandoned = task.listener->abandoned();
    if (abandoned) hand_offs_.release(task.tickets);
    return abandoned;
  });
  std::erase_if(running_, [&](Sequence& sequence) {
    if (const auto outcome = sequence.pull ? sequence.pull->outcome() : std::nullopt)
      check_pull(sequence, *outcome);
    if (!sequence.over && !sequence.task.listener->abandoned()) return false;
    if (sequence.pull) sequence.pull->cancel();
    return free(sequence.blocks);
  });
  hand_offs_.forget_ended();
}

bool Scheduler::next_has_begun() const { return !waiting_.empty() && waiting_.front().index != 0; }

void Scheduler::begin_update() {
  if (updates_.empty() || updater_.joinable() || !running_.empty() || next_has_begun()) return;
  update_began_ = std::chrono::steady_clock::now();
  auto thread = start_thread("kvlane-update", [this, update = updates_.front().update] {
    post([this, outcome = apply(update)] { end_update(outcome); });
  });
  if (!thread) return end_update(thread.error());
  updater_ = std::move(*thread);
}

Result<> Scheduler::apply(WeightsUpdate update) {
  if (update.version == version())
    return invalid("the weights have the version {} already; give a new one", quote(version()));
  update.pull.interrupted = [this] { return interrupted(); };
  const auto pull = [&](std::span<Update> updates) {
    return hand_offs_.pull_weights(updates, update.tickets, update.pull);
  };
  KVLANE_TRY(update.tickets.empty() ? decoder_.update(update.version, update.folder)
                                    : decoder_.update(update.version, pull));
  return hand_offs_.reload_scales(decoder_);
}

void Scheduler::end_update(const Result<>& outcome) {
  if (updater_.joinable()) updater_.join();
  const auto [update, on_done] = std::move(updates_.front());
  updates_.pop_front();
  if (outcome) {
    const std::scoped_lock lock(mutex_);
    version_ = update.version;
  }
  usable_ = decoder_.usable();
  log_update(update, outcome, usable_, std::chrono::steady_clock::now() - update_began_);
  on_done(outcome);
}

void Scheduler::turn_away(const Task& task, int status, std::string_view code,
                          const std::string& message) {
  hand_offs_.release(task.tickets);
  task.listener->on_error(status, code, message);
}

std::int64_t Scheduler::blocks_for(const Task& task) const {
  return divide_up(std::ssize(task.prompt) + std::max<std::int64_t>(0, task.max_tokens - 1),
                   options_.block_size);
}

// A choice that offers keeps its blocks until all have finished, so they must start together.
std::int64_t Scheduler::blocks_to_admit_next() const {
  const Task& next = waiting_.front();
  if (!next.offers || next.index != 0) return blocks_for(next);
  std::int64_t blocks = 0;
  for (auto task = waiting_.begin(); task != waiting_.end() && task->listener == next.listener;
       ++task)
    blocks += blocks_for(*task);
  return blocks;
}

void Scheduler::admit() {
  for (; !waiting_.empty() && (updates_.empty() || next_has_begun()); waiting_.pop_front()) {
    Task& task = waiting_.front();
    if (!usable_) {
      turn_away(task, 503, "weights_unusable", why_unusable());
      continue;
    }
    const std::int64_t together = blocks_to_admit_next();
    if (const std::int64_t pool = decoder_.cache(0).shape().blocks; together > pool) {
      turn_away(
          task, 400, "invalid_request",
          fmt::format("its choices need {} blocks at once, and the cache has {}", together, pool));
      continue;
    }
    if (together > std::ssize(free_blocks_)) break;
    const std::int64_t needed = blocks_for(task);
    task.listener->on_start(version_);
    Sequence& sequence = running_.emplace_back(std::move(task));
    sequence.blocks.assign(free_blocks_.rbegin(), free_blocks_.rbegin() + needed);
    free_blocks_.resize(free_blocks_.size() - needed);
    // A prompt's scores need its logits, which don't travel.
    if (!sequence.task.tickets || sequence.task.scores_prompt) {
      hand_offs_.release(sequence.task.tickets);
    } else if (auto pull = hand_offs_.pull(sequence.task, sequence.blocks, version_)) {
      sequence.pull = std::move(*pull);
    } else {
      check_pull(sequence, pull.error());
    }
  }
  for (; std::ssize(waiting_) > options_.max_queued; waiting_.pop_back()) {
    turn_away(waiting_.back(), 429, "queue_full",
              fmt::format("the cache is full, and so is its queue of {}; try again later",
                          options_.max_queued));
  }
}

void Scheduler::check_pull(Sequence& sequence, const Result<>& outcome) {
  sequence.pull.reset();
  if (outcome) {
    sequence.cached = sequence.pulled = sequence.left_to_prefill();
    return metrics_.pulled(sequence.pulled);
  }
  const bool recomputes = options_.on_hand_off_failure == "recompute";
  const std::string why = fmt::format("the hand-off failed ({}): {}", name(outcome.error().kind),
                                      outcome.error().message);
  metrics_.pull_failed(recomputes);
  log(LogLevel::warning, "request {} {}: {}", quote(sequence.task.request_id),
      recomputes ? "is computed here" : "fails", why);
  if (!recomputes) sequence.task.listener->on_error(502, "hand_off_failed", why);
}

Result<> Scheduler::prefill(Sequence& sequence) {
  const std::int64_t count = std::min(kChunkTokens, sequence.left_to_prefill());
  const model::Piece piece{sequence.blocks, sequence.cached,
                           std::span(sequence.tokens).subspan(sequence.cached, count)};
  KVLANE_ASSIGN(std::vector<float> hidden, decoder_.forward(model::Path::prefill, {&piece, 1}));
  if (sequence.task.scores_prompt) {
    KVLANE_ASSIGN(const auto logits, decoder_.logits(model::Path::prefill, std::move(hidden)));
    if (!is_finite(logits)) return not_finite();
    const std::int64_t width = decoder_.architecture().vocabulary;
    for (std::int64_t i = 0; i < count; ++i) {
      sequence.scores.push_back(score(std::span(logits).subspan(i * width, width),
                                      sequence.tokens[sequence.cached + i + 1],
                                      sequence.task.top_logprobs));
    }
  }
  sequence.cached += count;
  metrics_.computed(count);
  return {};
}

Result<> Scheduler::decode(const std::vector<Sequence*>& batch) {
  std::vector<model::Piece> pieces;
  pieces.reserve(batch.size());
  for (const Sequence* sequence : batch)
    pieces.push_back({sequence->blocks, sequence->cached, std::span(sequence->tokens).last(1)});
  KVLANE_ASSIGN(std::vector<float> hidden, decoder_.forward(model::Path::decode, pieces));
  KVLANE_ASSIGN(const auto logits, decoder_.logits(model::Path::decode, std::move(hidden)));
  const std::size_t width = decoder_.architecture().vocabulary;
  for (std::size_t i = 0; i < batch.size(); ++i)
    advance(*batch[i], std::span(logits).subspan(i * width, width));
  return {};
}

void Scheduler::advance(Sequence& sequence, std::span<const float> logits) {
  const Task& task = sequence.task;
  if (!is_finite(logits)) return task.listener->on_error(500, "model_failed", not_finite().message);
  const std::int64_t generated = ++sequence.cached - std::ssize(task.prompt);
  if (generated == 0) {
    metrics_.computed(1);
    task.listener->on_prompt(task.index, task.prompt, sequence.scores);
  }
  if (task.max_tokens == 0) return finish(sequence, /*stopped=*/false);

  const std::int64_t token =
      sequence.sampler.sample(logits, generated < task.min_tokens ? task.stop_tokens : Tokens());
  sequence.tokens.push_back(token);
  metrics_.generated();
  const bool ends = std::ranges::count(task.stop_tokens, token) != 0;
  const bool stopped =
      task.listener->on_token(task.index, score(logits, token, task.top_logprobs), ends) || ends;
  if (stopped || generated + 1 == task.max_tokens) finish(sequence, stopped);
}

void Scheduler::finish(Sequence& sequence, bool stopped) {
  const Task& task = sequence.task;
  Finish finish{stopped, sequence.pulled};
  sequence.over = true;
  if (task.offers && task.prompt.size() > 1 && !task.listener->abandoned()) {
    auto offer = hand_offs_.offer(task, sequence.blocks, version_);
    if (!offer) return task.listener->on_error(503, "hand_off_failed", offer.error().message);
    finish.tickets = offer->tickets();
    offered_.push_back({std::move(*offer), std::exchange(sequence.blocks, {}), task.listener});
  }
  task.listener->on_finish(task.index, finish);
}

}  // namespace kvlane::server
