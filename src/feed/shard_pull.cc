// Update::pull: turns a shard's blueprint and the offers' catalog into needs.
#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/float_format.h"
#include "core/text.h"
#include "feed/reader.h"
#include "weights/load/update_state.h"

namespace kvlane {
namespace feed {
namespace {

using weights::Route;
using weights::ShardModule;
using weights::Slot;
using weights::Source;

// One of the offered tensors, on its way into the shard.
struct Incoming {
  [[nodiscard]] Source form() const {
    return Source::of_form({tensor->name, tensor->dtype, tensor->shape});
  }

  const Tensor* tensor = nullptr;
  weights::Admitted admitted{};
  std::optional<Source> fetched{};  // Of a scale, whose values the intake checks.
};

// A need for all of a small tensor, which the loader then takes as if it were pushed.
Result<Need> need_whole(const Tensor& tensor, std::function<Result<>(const Source&)> done) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(
      weights::count_elements(tensor.shape) * element_bytes(tensor.dtype));
  const TensorView view{bytes->data(), tensor.dtype, {}, tensor.shape};
  Need need{.tensor = &tensor, .box = whole(tensor.shape), .checked = false};
  KVLANE_ASSIGN(need.to, Array::of(tensor.name, view));
  KVLANE_ASSIGN(const Source source, Source::in_memory(tensor.name, view));
  need.done = [source = source.owning(bytes), done = std::move(done)](const weights::Scales&) {
    return done(source);
  };
  return need;
}

class ShardPull {
 public:
  ShardPull(Reader& reader, const weights::ShardState& shard, weights::Loader& loader)
      : reader_(reader), shard_(shard), blueprint_(shard.blueprint), loader_(loader) {}
  ShardPull(const ShardPull&) = delete;
  ShardPull& operator=(const ShardPull&) = delete;
  // Also if one of the caller's functions has thrown.
  ~ShardPull() {
    std::ignore = reader_.close(Error{ErrorKind::cancelled, "the pull was cancelled"});
    if (reader_.has_written()) loader_.note_write();
  }

  Result<> run(bool partial) {
    KVLANE_TRY(find_routes());
    KVLANE_TRY(fetch_scales());
    KVLANE_TRY(drop_tied_head());
    weights::Intake intake = loader_.intake();
    KVLANE_TRY(rehearse(intake, partial));
    loader_.begin_rehearsed(std::move(intake));
    for (const auto& [module, tensors] : by_module_) KVLANE_TRY(add_module(module, tensors));
    return reader_.finish();
  }

 private:
  [[nodiscard]] bool is_held(const Route& route) const {
    return held_of(route, blueprint_.modules[route.module]).count > 0;
  }

  Result<> find_routes() {
    const std::string& theirs = reader_.catalog().preface().rounding;
    if (!theirs.empty() && theirs != blueprint_.target.rounding()) {
      return fail(ErrorKind::mismatch,
                  "the offered shards are in {}, which has rounded their FP8 weights or scales; "
                  "only a shard in the same can pull them",
                  printable(theirs));
    }
    for (const Tensor& tensor : reader_.catalog().tensors()) {
      Incoming& added = incoming_.emplace_back(Incoming{&tensor});
      KVLANE_ASSIGN(added.admitted.route, blueprint_.names.find(added.form()));
    }
    return {};
  }

  Result<> fetch_scales() {
    for (Incoming& in : incoming_) {
      const Route& route = in.admitted.route;
      if (route.slot == Slot::weight || route.slot == Slot::vector || route.slot == Slot::skipped ||
          (route.is_for_module() && !is_held(route)))
        continue;
      // No scale is larger than its weight, and this is before its shape is checked.
      KVLANE_TRY(check_range(quote(in.tensor->name) + ": the number of its scales",
                             weights::count_elements(in.tensor->shape), 0, std::int64_t{1} << 30));
      KVLANE_ASSIGN(Need need, need_whole(*in.tensor, [&in](const Source& source) {
                      in.fetched = source;
                      return Result<>();
                    }));
      KVLANE_TRY(reader_.add({std::move(need)}));
    }
    return reader_.finish();
  }

  // A trainer may offer both, and the shard has one matrix for them.
  Result<> drop_tied_head() {
    const auto find = [&](bool stands_in) {
      return std::ranges::find_if(incoming_, [&](const Incoming& in) {
        const Route& route = in.admitted.route;
        return route.slot == Slot::weight && route.stands_in == stands_in &&
               blueprint_.modules[route.module].role == weights::Role::embedding;
      });
    };
    const auto embedding = find(false);
    const auto head = find(true);
    if (embedding == incoming_.end() || head == incoming_.end()) return {};
    const ShardModule& module = blueprint_.modules[head->admitted.route.module];
    const Shape shape{module.members[0].rows, module.columns};
    for (const Tensor* tensor : {embedding->tensor, head->tensor}) {
      if (!is_wide(tensor->dtype) || tensor->shape != shape) return {};  // The intake says so.
    }
    KVLANE_ASSIGN(const bool same,
                  reader_.are_equal(*embedding->tensor, *head->tensor, module.layout.dtype));
    if (!same) return weights::cannot_tie(head->form(), "differs from the embedding");
    incoming_.erase(head);
    return {};
  }

  [[nodiscard]] Result<> check_stored_scales(const Incoming& in) const {
    const Route& route = in.admitted.route;
    if (!in.tensor->scales || route.slot != Slot::weight) return {};
    const std::optional<weights::Scheme>& scheme = blueprint_.modules[route.module].format.scheme;
    if (!scheme || StoredScales::of(*scheme) == *in.tensor->scales) return {};
    return fail(ErrorKind::mismatch,
                "{} is offered with {}, and this shard has {}; nothing is rounded twice",
                quote(in.tensor->name), in.tensor->scales->text(),
                StoredScales::of(*scheme).text());
  }

  Result<> rehearse(weights::Intake& intake, bool partial) {
    for (Incoming& in : incoming_) {
      KVLANE_TRY(check_stored_scales(in));
      KVLANE_ASSIGN(in.admitted,
                    intake.admit(std::exchange(in.fetched, {}).value_or(in.form()),
                                 weights::Origin::pull, in.tensor->scales.has_value()));
      const Route& route = in.admitted.route;
      if (route.is_for_module() && is_held(route)) by_module_[route.module].push_back(&in);
    }
    for (const auto& [module, tensors] : by_module_) {
      KVLANE_TRY(intake.arrivals().check_whole(module, /*owed_too=*/false));
      if (loader_.is_waiting(module)) {
        return invalid("some members of {} were pushed, and share their scale with pulled ones",
                       blueprint_.modules[module].name);
      }
    }
    if (partial) return {};
    Result<> all = intake.arrivals().check_all_given();
    if (!all) all.error().message += "; pass the ticket of every rank, or pull with partial on";
    return all;
  }

  Result<> add_module(std::int64_t index, const std::vector<const Incoming*>& tensors) {
    const ShardModule& module = blueprint_.modules[index];
    // Those of one expert share its scale, if the module has only one.
    std::map<std::int64_t, std::vector<Need>> groups;
    std::int64_t next_group = weights::kMaxExperts;
    bool completes = false;
    for (const Incoming* in : tensors) {
      const Route& route = in->admitted.route;
      completes |= in->admitted.completes;
      if (route.slot == Slot::vector) {
        KVLANE_ASSIGN(groups[next_group++].emplace_back(),
                      need_whole(*in->tensor, [this, in](const Source& source) {
                        return loader_.put(source, in->admitted);
                      }));
      }
      if (route.slot != Slot::weight) continue;
      const Range experts = held_of(route, module);
      for (std::int64_t expert = experts.first; expert < experts.end(); ++expert) {
        for (std::int64_t member = route.members.first; member < route.members.end(); ++member) {
          KVLANE_ASSIGN(groups[module.format.shared_scale ? expert : next_group++].emplace_back(),
                        need_member(*in, expert, member));
        }
      }
    }
    if (groups.empty()) return end_module(index, tensors, completes);
    auto& last = groups.rbegin()->second.back().done;
    last = [this, index, &tensors, completes,
            own = std::move(last)](const weights::Scales& scales) -> Result<> {
      if (own) KVLANE_TRY(own(scales));
      return end_module(index, tensors, completes);
    };
    for (auto& [key, needs] : groups) KVLANE_TRY(reader_.add(std::move(needs)));
    return {};
  }

  Result<> end_module(std::int64_t index, const std::vector<const Incoming*>& tensors,
                      bool completes) {
    for (const Incoming* in : tensors) {
      if (in->admitted.route.slot == Slot::scale) KVLANE_TRY(loader_.put(in->form(), in->admitted));
    }
    return completes ? loader_.complete(index) : Result<>();
  }

  Result<Need> need_member(const Incoming& in, std::int64_t expert, std::int64_t member) {
    const Route& route = in.admitted.route;
    const ShardModule& module = blueprint_.modules[route.module];
    const weights::StoredMember stored(shard_.storage, module, expert, member);
    const Range rows = module.rows_in(route.members, member);
    const Range held = stored.member().held;
    Need need{.tensor = in.tensor,
              .transposed = route.transposed,
              .box = {{rows.first + held.first, held.count}, module.held_columns},
              .is_previous = is_previous_,
              .rows = rows};
    if (route.stacked) need.box.insert(need.box.begin(), {expert, 1});
    KVLANE_ASSIGN(need.to, Array::of(stored, shard_.storage.device(), module.layout.dtype));
    if (in.tensor->scales) need.stored_cell = module.layout.block;
    if (is_wide(in.tensor->dtype)) need.scheme = module.format.scheme;
    if (!need.has_cells() || held.count == 0) return need;
    need.done = [this, &in, &module, expert, member](const weights::Scales& scales) -> Result<> {
      KVLANE_TRY(check_storable(scales, module, in.form()));
      return loader_.put_scales(module, expert, member, scales);
    };
    return need;
  }

  Reader& reader_;
  const weights::ShardState& shard_;
  const weights::Blueprint& blueprint_;
  weights::Loader& loader_;
  // Neither changes while an update is open.
  bool is_previous_ = shard_.health == weights::Health::whole &&
                      reader_.catalog().preface().previous == shard_.version;
  std::deque<Incoming> incoming_;
  std::map<std::int64_t, std::vector<const Incoming*>> by_module_;
};

}  // namespace
}  // namespace feed

Result<Pull> Update::pull(Agent& agent, std::span<const std::string> tickets,
                          const PullWeightsOptions& options) {
  std::optional<Pull> pull;
  KVLANE_TRY(state_->run([&]() -> Result<> {
    const weights::Ranks& ranks = state_->shard->blueprint.ranks;
    const bool by_experts = ranks.ep_size > ranks.tp_size;
    const auto interrupted = [&] {
      return state_->abort_asked || (options.interrupted && options.interrupted());
    };
    KVLANE_ASSIGN(const auto reader, feed::Reader::open(agent, state_->version, tickets,
                                                        {by_experts ? ranks.ep_rank : ranks.tp_rank,
                                                         by_experts ? ranks.ep_size : ranks.tp_size,
                                                         options.timeout_seconds, interrupted}));
    feed::ShardPull shard_pull(*reader, *state_->shard, *state_->loader);
    KVLANE_ASSIGN(pull, reader->close(shard_pull.run(options.partial)));
    state_->loader->end_rehearsed();
    return {};
  }));
  KVLANE_ASSERT(pull.has_value());
  return *pull;
}

}  // namespace kvlane
