#include "weights/load/arrivals.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::weights {
namespace {

std::int64_t count_pieces(const Module& module) {
  return module.held_experts.count * std::ssize(module.members);
}

Marks tensors_of(const ShardModule& module) {
  return (module.weight ? kWeight : 0) | (module.vector ? kVector : 0);
}

bool is_wide_weight(int marks) { return (marks & (kWeight | kFp8)) == kWeight; }

}  // namespace

Range held_of(const Route& route, const Module& module) {
  const std::int64_t first = std::max(route.experts.first, module.held_experts.first);
  return {first, std::min(route.experts.end(), module.held_experts.end()) - first};
}

Owed everything(const Blueprint& blueprint) {
  Owed owed;
  for (const ShardModule& module : blueprint.modules) {
    owed.emplace_back(count_pieces(module),
                      tensors_of(module) | (blueprint.needs_input_scale(module) ? kInputScale : 0));
  }
  return owed;
}

Arrivals::Arrivals(const Blueprint& blueprint, const Owed& owed) : blueprint_(&blueprint) {
  for (const ShardModule& module : blueprint.modules) {
    const std::vector<Marks> none(count_pieces(module));
    tallies_.push_back({none, owed.empty() ? none : owed[tallies_.size()], std::ssize(none)});
  }
}

std::vector<std::int64_t> Arrivals::pieces_of(const Route& route) const {
  const Module& module = blueprint_->modules[route.module];
  const Range experts = held_of(route, module);
  std::vector<std::int64_t> pieces;
  for (std::int64_t expert = experts.first; expert < experts.end(); ++expert) {
    for (std::int64_t member = route.members.first; member < route.members.end(); ++member) {
      pieces.push_back((expert - module.held_experts.first) * std::ssize(module.members) + member);
    }
  }
  return pieces;
}

Marks Arrivals::lacking(std::int64_t module, std::int64_t piece) const {
  const Marks given = tallies_[module].given[piece];
  const Marks main = blueprint_->modules[module].is_vector() ? kVector : kWeight;
  return (main | tallies_[module].owed[piece] | ((given & kFp8) != 0 ? kScale : 0)) & ~given;
}

std::string Arrivals::member_of(const Module& module, std::int64_t piece) const {
  if (module.fused_on_disk) return module.fused_name;
  const std::int64_t members = std::ssize(module.members);
  return module.member_name(module.held_experts.first + piece / members, piece % members);
}

std::string Arrivals::name_of(std::int64_t module, std::int64_t piece, Marks marks) const {
  const ShardModule& of = blueprint_->modules[module];
  if (of.is_vector()) return quote(of.name);
  const std::string name = member_of(of, piece);
  if ((marks & kWeight) != 0) return quote(name + ".weight");
  if ((marks & kScale) != 0) return quote(name + ".weight_scale") + " (or _inv)";
  return quote(name + ((marks & kVector) != 0 ? ".bias" : ".input_scale"));
}

std::optional<std::string> Arrivals::first_missing(std::int64_t module) const {
  for (std::int64_t piece = 0; piece < std::ssize(tallies_[module].given); ++piece) {
    if (const Marks marks = lacking(module, piece); marks != 0)
      return name_of(module, piece, marks);
  }
  return std::nullopt;
}

bool Arrivals::has(const Route& route, Marks marks) const {
  return std::ranges::any_of(pieces_of(route), [&](std::int64_t piece) {
    return (tallies_[route.module].given[piece] & marks) != 0;
  });
}

Result<> Arrivals::check(const Route& route, Marks marks, const Source& source) const {
  if (has(route, marks)) {
    const auto missing = first_missing(route.module);
    return fail(ErrorKind::mismatch, "{} is repeated{}", source.label(),
                missing ? fmt::format(", while {} is missing", *missing) : "");
  }
  const ShardModule& module = blueprint_->modules[route.module];
  const std::vector<Marks>& given = tallies_[route.module].given;
  for (const std::int64_t piece : pieces_of(route)) {
    if (const int both = given[piece] | marks; is_wide_weight(both) && (both & kScale) != 0) {
      return fail(ErrorKind::mismatch, "{}: {} has a scale, but is not FP8", source.label(),
                  name_of(route.module, piece, kWeight));
    }
    if (!module.format.shared_scale || (marks & kWeight) == 0) continue;
    const std::int64_t first = piece - piece % std::ssize(module.members);
    for (std::int64_t other = first; other < first + std::ssize(module.members); ++other) {
      if ((given[other] & kWeight) == 0 || is_wide_weight(given[other]) == is_wide_weight(marks))
        continue;
      return fail(ErrorKind::mismatch, "{} shares a scale with {}, so both must be FP8, or neither",
                  source.label(), name_of(route.module, other, kWeight));
    }
  }
  return {};
}

bool Arrivals::add(const Route& route, Marks marks) {
  Tally& tally = tallies_[route.module];
  const bool was_complete = tally.incomplete == 0;
  for (const std::int64_t piece : pieces_of(route)) {
    const bool lacked = lacking(route.module, piece) != 0;
    tally.given[piece] |= marks;
    if (lacked && lacking(route.module, piece) == 0) --tally.incomplete;
  }
  return !was_complete && tally.incomplete == 0;
}

// Of each expert, all members must have the mark, or none.
Result<> Arrivals::check_together(std::int64_t module, Marks mark, std::string_view reason) const {
  const std::vector<Marks>& given = tallies_[module].given;
  for (std::int64_t piece = 1; piece < std::ssize(given); ++piece) {
    const bool same_expert = piece % std::ssize(blueprint_->modules[module].members) != 0;
    if (!same_expert || ((given[piece] ^ given[piece - 1]) & mark) == 0) continue;
    const bool later = (given[piece] & mark) != 0;
    return fail(ErrorKind::mismatch, "{} is missing; it must come with {}, as {}",
                name_of(module, later ? piece - 1 : piece, mark),
                name_of(module, later ? piece : piece - 1, mark), reason);
  }
  return {};
}

Result<> Arrivals::check_whole(std::int64_t module, bool owed_too) const {
  const Tally& tally = tallies_[module];
  for (std::int64_t piece = 0; piece < std::ssize(tally.given); ++piece) {
    const Marks given = tally.given[piece];
    if (((given & kFp8) != 0) != ((given & kScale) != 0)) {
      const bool scaled = (given & kScale) != 0;
      return fail(ErrorKind::mismatch, "{} is missing, though {} is there",
                  name_of(module, piece, scaled ? kWeight : kScale),
                  scaled ? "its scale" : "its FP8 weight");
    }
    if (const Marks due = tally.owed[piece] & ~given; owed_too && due != 0) {
      return fail(ErrorKind::mismatch, "{} is missing", name_of(module, piece, due));
    }
  }
  if (blueprint_->modules[module].format.shared_scale) {
    KVLANE_TRY(check_together(module, kWeight, "one scale covers both"));
  }
  if (!blueprint_->needs_input_scale(blueprint_->modules[module])) return {};
  return check_together(module, kInputScale, "the larger one counts");
}

Result<> Arrivals::check_all_given() const {
  for (std::int64_t module = 0; module < std::ssize(tallies_); ++module) {
    const std::vector<Marks>& given = tallies_[module].given;
    for (std::int64_t piece = 0; piece < std::ssize(given); ++piece) {
      if (const Marks due = tensors_of(blueprint_->modules[module]) & ~given[piece]; due != 0)
        return fail(ErrorKind::mismatch, "{} is missing", name_of(module, piece, due));
    }
  }
  return {};
}

void Arrivals::warn_of_absent(Warnings& warnings) const {
  for (std::size_t i = 0; i < tallies_.size(); ++i) {
    const ShardModule& module = blueprint_->modules[i];
    if (!module.input_scale) continue;
    for (std::int64_t piece = 0; piece < std::ssize(tallies_[i].given); ++piece) {
      if ((tallies_[i].given[piece] & kInputScale) != 0) continue;
      warnings.add(
          "the config announces input scales, which this path doesn't use, and these are absent",
          member_of(module, piece) + ".input_scale");
    }
  }
}

Owed Arrivals::owed_after_failure() const {
  Owed owed;
  for (const Tally& tally : tallies_) {
    owed.push_back(tally.owed);
    for (std::size_t piece = 0; piece < tally.given.size(); ++piece) {
      const Marks given = tally.given[piece];
      owed.back()[piece] |= (given & (kWeight | kVector)) | ((given & kScale) != 0 ? kWeight : 0);
    }
  }
  return owed;
}

}  // namespace kvlane::weights
