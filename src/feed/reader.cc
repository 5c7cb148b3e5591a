#include "feed/reader.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "agent/agent_core.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/text.h"
#include "feed/changes.h"
#include "protocol/requests.h"
#include "weights/load/bands.h"

namespace kvlane::feed {
namespace {

// On a CPU a cut stays in a core's cache, and four fill a chunk. On a GPU each costs launches.
constexpr std::int64_t kHostCutBytes = 126 << 10;
constexpr std::int64_t kGpuCutBytes = kMaxCutBytes - (8 << 10);

// A batch is started once it has so many bytes or cuts for each holder, and at least the least.
constexpr std::int64_t kBatchBytesEach = 4 << 20;
constexpr std::int64_t kLeastBatchBytes = 32 << 20;
constexpr std::int64_t kBatchCutsEach = 64;
constexpr std::int64_t kLeastBatchCuts = 2048;
constexpr std::size_t kBatchesUnderWay = 3;

constexpr std::size_t kQuestionWords = 8192;  // A holder checks a question under its lock.
constexpr std::int64_t kCatalogBytesAtOnce = 16 << 20;
constexpr double kWaitSeconds = 0.05;

Error cancelled() { return {ErrorKind::cancelled, "the pull was cancelled"}; }

}  // namespace

Reader::Reader(std::shared_ptr<AgentCore> core, std::vector<protocol::Ticket> tickets, Handle pull,
               ReaderOptions options)
    : core_(std::move(core)),
      tickets_(std::move(tickets)),
      pull_(std::move(pull)),
      options_(std::move(options)),
      loads_(tickets_.size()) {}

Reader::~Reader() { std::ignore = close(cancelled()); }

Result<std::unique_ptr<Reader>> Reader::open(Agent& agent, std::string_view version,
                                             std::span<const std::string> tickets,
                                             ReaderOptions options) {
  const std::shared_ptr<AgentCore>& core = AgentCore::of(agent);
  KVLANE_TRY(core->check_process());
  const auto spec = protocol::make_weights_pull(version, tickets, {options.rank, options.ranks},
                                                options.timeout_seconds, core->trust().secret());
  const Result<Handle> pull = spec ? core->pull(*spec) : spec.error();
  if (!pull) {
    core->metrics().refused(RequestKind::pull, pull.error().kind);
    return pull.error();
  }
  std::unique_ptr<Reader> reader(new Reader(core, spec->tickets, *pull, std::move(options)));
  KVLANE_TRY(reader->or_close([&] { return reader->read_catalogs(); }));
  return reader;
}

Result<> Reader::read_catalogs() {
  for (std::size_t first = 0; first < tickets_.size();) {
    std::vector<std::shared_ptr<Words>> lists;
    std::vector<Handle> fetches;
    for (std::int64_t bytes = 0;
         first + lists.size() < tickets_.size() && bytes < kCatalogBytesAtOnce;) {
      const std::size_t holder = first + lists.size();
      const std::int64_t length = tickets_[holder].catalog_bytes;
      KVLANE_TRY(check_range("a ticket's list of tensors, in bytes,", length, 1, kMaxCatalogBytes));
      bytes += length;
      lists.push_back(std::make_shared<Words>(divide_up(length, sizeof(std::int64_t))));
      KVLANE_ASSIGN(Handle started,
                    fetch(holder, {}, parcel_of_words(Direction::scatter, lists.back())));
      fetches.push_back(std::move(started));
    }
    KVLANE_TRY(wait_for(std::move(fetches)));
    for (const auto& list : lists) {
      KVLANE_TRY(within("peer " + printable(tickets_[first].address), catalog_.add(first, *list)));
      ++first;
    }
  }
  return catalog_.finish();
}

Result<Pull> Reader::close(const Result<>& outcome) {
  core_->conclude(pull_.id(), outcome);
  const Result<> ended = pull_.wait();
  KVLANE_TRY(outcome);
  KVLANE_TRY(ended);
  return pull_.as<Pull>();
}

Result<> Reader::or_close(const std::function<Result<>()>& step) {
  struct Closer {
    Reader& reader;
    Result<> outcome = cancelled();
    ~Closer() {
      if (!outcome) std::ignore = reader.close(outcome);
    }
  };
  Closer closer{*this};
  return closer.outcome = step();
}

Result<Handle> Reader::fetch(std::size_t holder, Question question, SharedParcel parcel) {
  Result<Handle> started = core_->pull(
      protocol::make_fetch(tickets_[holder], {pull_.id(), std::move(question), std::move(parcel)}));
  // The pull has ended, or is about to, and has the reason.
  if (!started && started.error().kind == ErrorKind::cancelled) KVLANE_TRY(pull_.wait());
  return started;
}

Result<> Reader::fetch_all(Orders orders, Batch& batch) {
  // Each rank begins with another holder.
  for (std::size_t turn = 0; turn < orders.size(); ++turn) {
    const std::size_t holder = (turn + options_.rank) % orders.size();
    for (auto next = orders[holder].begin(); next != orders[holder].end();) {
      auto delivery = std::make_shared<Delivery>(written_);
      Question question;
      while (next != orders[holder].end() && question.size() < kQuestionWords)
        delivery->append(std::move(*next++), question);
      KVLANE_ASSIGN(Handle started, fetch(holder, std::move(question), delivery));
      batch.fetches.push_back(std::move(started));
      batch.deliveries.emplace_back(holder, std::move(delivery));
    }
  }
  return {};
}

Result<> Reader::wait_for(std::vector<Handle> fetches) {
  for (auto next = fetches.begin(); next != fetches.end();) {
    Result<> outcome = next->wait(kWaitSeconds);
    if (outcome) {
      ++next;
      continue;
    }
    if (outcome.error().kind != ErrorKind::still_running) return outcome;
    if (options_.interrupted && options_.interrupted()) return cancelled();
  }
  return {};
}

// Of the piece's replicas, the one that has been asked for least so far gets the cut.
void Reader::order(const Tensor::Piece& piece, const Tensor& tensor, Order order) {
  const Range replicas = piece.replicas;
  const Tensor::Slice* best = nullptr;
  for (std::int64_t turn = 0; turn < replicas.count; ++turn) {
    const auto& slice = tensor.slices[replicas.first + (turn + options_.rank) % replicas.count];
    if (best == nullptr || loads_[slice.holder] < loads_[best->holder]) best = &slice;
  }
  KVLANE_ASSERT(best != nullptr);
  Cut& cut = order.cut;
  const Box frame = turned(best->box, cut.transposed);
  cut.slice = best->index;
  if (cut.has_cells()) {
    cut.rows.first -= rows_of(frame).first;
    cut.columns.first -= columns_of(frame).first;
  }
  cut.box = relative(std::move(cut.box), frame);
  const std::int64_t bytes = cut.has_values() ? cut.value_bytes() : volume(cut.box);
  loads_[best->holder] += bytes;
  open_.bytes += bytes;
  ++open_.cuts;
  Orders& orders = cut.kind == Cut::Kind::maxima ? open_.maxima : open_.values;
  orders.resize(tickets_.size());
  orders[best->holder].push_back(std::move(order));
}

// Twice the share so far, since a list that overflows has to be made again.
std::int64_t Reader::expect_changes(const Cut& cut) const {
  constexpr std::int64_t kMore = 32;
  const double share = static_cast<double>(changed_bytes_) / static_cast<double>(compared_bytes_);
  return std::llround(2 * share * static_cast<double>(cut.value_bytes())) + kMore;
}

Result<> Reader::add(std::vector<Need> needs) {
  std::shared_ptr<Findings> findings;
  for (Need& need : needs) {
    const bool shares = findings && need.scheme && need.scheme->granularity == Granularity::tensor;
    weights::Scales grid = need.make_grid();
    if (!shares) findings = std::make_shared<Findings>();
    findings->cells = std::exchange(grid.values, {});
    if (need.is_previous) findings->previous_cells = findings->cells;
    const auto filling = std::make_shared<Filling>(Filling{std::move(need), grid, findings});
    open_.fillings.push_back(filling);
    const Need& own = filling->need;
    plan_cuts(own, own.to.gpu() != nullptr ? kGpuCutBytes : kHostCutBytes,
              [&](const Tensor::Piece& piece, Cut cut) {
                if (own.is_previous)
                  cut.room = cut.has_values() ? room_for(cut, expect_changes(cut)) : kLeastRoom;
                Box to = relative(cut.window(), own.box);
                const std::int64_t cell = cut.has_cells() ? filling->first_cell(cut.box) : 0;
                order(piece, *own.tensor, {std::move(cut), filling, std::move(to), cell});
              });
  }
  const std::int64_t holders = std::ssize(tickets_);
  if (open_.bytes < std::max(kLeastBatchBytes, holders * kBatchBytesEach) &&
      open_.cuts < std::max(kLeastBatchCuts, holders * kBatchCutsEach))
    return {};
  return or_close([&] { return advance(kBatchesUnderWay); });
}

Result<> Reader::finish() {
  return or_close([&] { return advance(0); });
}

Result<> Reader::advance(std::size_t most_left) {
  if (options_.interrupted && options_.interrupted()) return cancelled();
  Batch& newest = under_way_.emplace_back(std::exchange(open_, {}));
  KVLANE_TRY(fetch_all(std::move(newest.maxima), newest));
  for (Batch& batch : under_way_) {
    // The newest batch's maxima come while the others' values do.
    if (batch.asked_values || (&batch == &newest && most_left != 0 && !batch.fetches.empty()))
      continue;
    KVLANE_TRY(wait_for(std::exchange(batch.fetches, {})));
    KVLANE_TRY(fetch_all(std::move(batch.values), batch));
    batch.asked_values = true;
  }
  for (; under_way_.size() > most_left; under_way_.pop_front())
    KVLANE_TRY(complete(std::move(under_way_.front())));
  return {};
}

Result<> Reader::complete(Batch batch) {
  while (!batch.fetches.empty()) {
    KVLANE_TRY(wait_for(std::exchange(batch.fetches, {})));
    Orders again(tickets_.size());
    for (const auto& [holder, delivery] : std::exchange(batch.deliveries, {})) {
      Delivery::Changes changes = delivery->review();
      compared_bytes_ += changes.compared_bytes;
      changed_bytes_ += changes.changed_bytes;
      std::ranges::move(changes.again, std::back_inserter(again[holder]));
    }
    KVLANE_TRY(fetch_all(std::move(again), batch));
  }
  for (const auto& filling : batch.fillings) {
    const Need& need = filling->need;
    if (!need.done) continue;
    weights::Scales scales = filling->grid;
    scales.values = filling->findings->cells;
    for (float& value : scales.values)
      value = need.scheme ? weights::scale_under(*need.scheme, value) : value;
    KVLANE_TRY(need.done(scales));
  }
  return {};
}

Result<bool> Reader::are_equal(const Tensor& first, const Tensor& second, DType dtype) {
  const auto filling = std::make_shared<Filling>(
      Filling{.need = {}, .grid = {}, .findings = std::make_shared<Findings>()});
  std::vector<Checksum>& digests = filling->findings->digests;
  for (const Tensor::Piece& ours : first.pieces) {
    for (const Tensor::Piece& theirs : second.pieces) {
      chop(overlap(ours.box, theirs.box), kMaxCutElements, 0, [&](const Box& box) {
        const Cut cut{.kind = Cut::Kind::digest, .dtype = dtype, .box = box};
        order(ours, first, {cut, filling, {}, std::ssize(digests)});
        order(theirs, second, {cut, filling, {}, std::ssize(digests) + 1});
        digests.resize(digests.size() + 2);
      });
    }
  }
  KVLANE_TRY(finish());
  for (std::size_t i = 0; i < digests.size(); i += 2) {
    if (digests[i] != digests[i + 1]) return false;
  }
  return true;
}

}  // namespace kvlane::feed
