#include "weights/plan/modules.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/limits.h"
#include "core/numbers.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kVocabularyMultiple = 64;

Result<> check_ranks(const Dims& dims, const Ranks& ranks) {
  KVLANE_TRY(check_range("tp_size", ranks.tp_size, 1, kMaxRanks));
  KVLANE_TRY(check_range("tp_rank", ranks.tp_rank, 0, ranks.tp_size - 1));
  if (dims.experts == 0 && ranks.ep_size != 1) {
    return invalid("ep_size is {}, but the model has no experts", ranks.ep_size);
  }
  KVLANE_TRY(check_range("ep_size", ranks.ep_size, 1, std::max<std::int64_t>(dims.experts, 1)));
  return check_range("ep_rank", ranks.ep_rank, 0, ranks.ep_size - 1);
}

Result<std::int64_t> length_of(const Dims& dims, const Size& size) {
  const std::int64_t each = size.each(dims);
  const std::int64_t length = each > kMaxSide ? each : dims.*size.units * each;
  KVLANE_TRY(check_range("the length of a side", length, 1, kMaxSide));
  return length;
}

// Of a side whose length has been checked.
Result<Range> held_range(const Dims& dims, const Size& size, bool is_split, const Ranks& ranks) {
  const std::int64_t each = size.each(dims);
  if (!is_split) return Range{0, dims.*size.units * each};
  KVLANE_ASSIGN(const Range units, held_units(dims, size.units, ranks));
  return Range{units.first * each, units.count * each};
}

std::string_view name_units(Dim units) {
  if (units == &Dims::heads) return "attention heads";
  if (units == &Dims::state_heads || units == &Dims::key_heads) return "recurrent heads";
  return units == &Dims::state_groups || units == &Dims::output_groups ? "groups"
                                                                       : "inner features";
}

// Every rank holds it whole.
Module tower_module(const Form& form) {
  const std::int64_t rows = form.shape.empty() ? 1 : form.shape[0];
  Module module;
  module.name = form.name;
  module.role = Role::vector;
  module.members = {{form.name, rows, {0, rows}, rows}};
  if (!form.shape.empty()) module.tail.assign(form.shape.begin() + 1, form.shape.end());
  return module;
}

// The first ranks take one more, where the experts don't divide evenly.
Range held_experts(std::int64_t experts, const Ranks& ranks) {
  const std::int64_t least = experts / ranks.ep_size;
  const std::int64_t more = experts % ranks.ep_size;
  return {ranks.ep_rank * least + std::min(ranks.ep_rank, more),
          least + (ranks.ep_rank < more ? 1 : 0)};
}

Result<Module> make_module(const ModuleSpec& spec, const std::string& prefix, const Dims& dims,
                           const Ranks& ranks) {
  const bool stacked = !spec.stacked_name.empty();
  Module module;
  module.name = prefix + spec.name;
  module.fused_name = prefix + (stacked ? spec.stacked_name : spec.name);
  module.role = spec.role;
  module.dtype = spec.dtype;
  module.fused_on_disk = spec.fused_on_disk;
  module.split = ranks.tp_size == 1 || (stacked && ranks.ep_size > 1) ? Split::none : spec.split;
  module.has_bias = spec.bias != nullptr && dims.*spec.bias != 0;
  if (stacked) {
    KVLANE_TRY(check_range("the number of experts", dims.experts, 1, kMaxExperts));
    module.experts = dims.experts;
    module.held_experts = held_experts(dims.experts, ranks);
  }
  for (const Count& axis : spec.tail) {
    KVLANE_ASSIGN(module.tail.emplace_back(), length_of(dims, {&Dims::one, axis}));
  }
  KVLANE_ASSIGN(module.columns, length_of(dims, spec.columns));
  KVLANE_ASSIGN(module.held_columns,
                held_range(dims, spec.columns, module.split == Split::columns, ranks));
  for (const auto& [name, size, repeats, stacked_name] : spec.members) {
    Member member{.name = prefix + name, .repeats = repeats};
    if (!stacked_name.empty()) member.stacked_name = prefix + stacked_name;
    KVLANE_ASSIGN(member.rows, length_of(dims, size));
    KVLANE_ASSIGN(member.held, held_range(dims, size, module.split == Split::rows, ranks));
    member.local_rows = member.held.count;
    if (spec.split == Split::padded_rows) {
      const std::int64_t padded =
          round_up(member.rows, std::lcm(kVocabularyMultiple, ranks.tp_size));
      member.local_rows = padded / ranks.tp_size;
      member.held.first = std::min(ranks.tp_rank * member.local_rows, member.rows);
      member.held.count = std::min(member.local_rows, member.rows - member.held.first);
    }
    module.members.push_back(std::move(member));
  }
  return module;
}

}  // namespace

std::int64_t Module::local_rows() const {
  std::int64_t sum = 0;
  for (const Member& member : members) sum += member.local_rows;
  return sum;
}

std::int64_t Module::rows_of(Range some_members) const {
  std::int64_t sum = 0;
  for (std::int64_t i = some_members.first; i < some_members.end(); ++i)
    sum += members[i].repeats ? 0 : members[i].rows;
  return sum;
}

Range Module::rows_in(Range some_members, std::int64_t member) const {
  const std::int64_t rows = members[member].rows;
  return {rows_of({some_members.first, member + 1 - some_members.first}) - rows, rows};
}

std::string Module::member_name(std::int64_t expert, std::int64_t member) const {
  std::string text = members[member].name;
  if (experts != 0) text.replace(text.find('#'), 1, std::to_string(expert));
  return text;
}

std::string Module::tensor_name(std::string_view suffix) const {
  return is_vector() ? name : fmt::format("{}{}{}", name, experts == 0 ? '.' : '_', suffix);
}

std::string layer_prefix(std::int64_t layer) { return fmt::format("model.layers.{}.", layer); }

Result<Range> held_units(const Dims& dims, Dim units, const Ranks& ranks) {
  const std::int64_t count = dims.*units;
  const std::int64_t size = ranks.tp_size;
  if (count % size == 0) return Range{ranks.tp_rank * (count / size), count / size};
  if (count == 1 && (units == &Dims::one || units == &Dims::state_groups)) return Range{0, 1};
  if (units != &Dims::kv_heads)
    return invalid("tp_size {} doesn't divide the {} {}", size, count, name_units(units));
  if (size % count == 0) return Range{ranks.tp_rank / (size / count), 1};
  return invalid("tp_size {} is neither a divisor nor a multiple of the {} KV heads", size, count);
}

Result<std::vector<Module>> split_model(const Model& model, const Ranks& ranks) {
  KVLANE_TRY(check_ranks(model.dims, ranks));
  std::vector<Module> modules;
  const auto add = [&](const ModuleSpec& spec, const std::string& prefix,
                       const Dims& dims) -> Result<> {
    if (spec.role == Role::unused || !spec.is_in(dims)) return {};
    KVLANE_ASSIGN(modules.emplace_back(),
                  within(spec.name, make_module(spec, prefix, dims, ranks)));
    return {};
  };
  KVLANE_TRY(add(embedding_spec(), "", model.dims));
  for (const Dims& dims : model.layers) {
    const std::string prefix = layer_prefix(dims.layer);
    for (const ModuleSpec& spec : model.family->layer) KVLANE_TRY(add(spec, prefix, dims));
  }
  for (const ModuleSpec& spec : model.family->last) KVLANE_TRY(add(spec, "", model.dims));
  for (const Form& form : model.tower) modules.push_back(tower_module(form));
  KVLANE_TRY(add(head_spec(), "", model.dims));
  return modules;
}

}  // namespace kvlane::weights
