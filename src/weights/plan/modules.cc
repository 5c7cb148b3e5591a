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

Result<Range> held_range(const Dims& dims, Size size, bool is_split, const Ranks& ranks) {
  const std::int64_t each = dims.*size.each;
  KVLANE_TRY(check_range("the length of a side", dims.*size.units * each, 1, kMaxSide));
  if (!is_split) return Range{0, dims.*size.units * each};
  KVLANE_ASSIGN(const Range units, held_units(dims, size.units, ranks));
  return Range{units.first * each, units.count * each};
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
  module.name = prefix + std::string(spec.name);
  module.fused_name = prefix + std::string(stacked ? spec.stacked_name : spec.name);
  module.role = spec.role;
  module.float32 = spec.float32;
  module.split = ranks.tp_size == 1 || (stacked && ranks.ep_size > 1) ? Split::none : spec.split;
  module.has_bias = spec.bias != nullptr && dims.*spec.bias != 0;
  if (stacked) {
    module.experts = dims.experts;
    module.held_experts = held_experts(dims.experts, ranks);
  }
  module.columns = dims.*spec.columns.units * dims.*spec.columns.each;
  KVLANE_ASSIGN(module.held_columns,
                held_range(dims, spec.columns, module.split == Split::columns, ranks));
  for (const auto& [name, size] : spec.members) {
    Member member{.name = prefix + std::string(name), .rows = dims.*size.units * dims.*size.each};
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
  for (std::int64_t i = some_members.first; i < some_members.end(); ++i) sum += members[i].rows;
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
  if (units != &Dims::kv_heads) {
    return invalid("tp_size {} doesn't divide the {} {}", size, count,
                   units == &Dims::heads ? "attention heads" : "inner features");
  }
  if (size % count == 0) return Range{ranks.tp_rank / (size / count), 1};
  return invalid("tp_size {} is neither a divisor nor a multiple of the {} KV heads", size, count);
}

Result<std::vector<Module>> split_model(const Model& model, const Ranks& ranks) {
  KVLANE_TRY(check_ranks(model.dims, ranks));
  std::vector<Module> modules;
  const auto add = [&](const Specs& specs, const std::string& prefix) -> Result<> {
    for (const ModuleSpec& spec : specs) {
      if (model.dims.*spec.when == 0) continue;
      KVLANE_ASSIGN(modules.emplace_back(),
                    within(spec.name, make_module(spec, prefix, model.dims, ranks)));
    }
    return {};
  };
  const Family& family = *model.family;
  KVLANE_TRY(add(first_modules(), ""));
  for (std::int64_t layer = 0; layer < model.dims.layers; ++layer) {
    const std::string prefix = layer_prefix(layer);
    KVLANE_TRY(add(family.attention, prefix));
    if (model.indexed[layer]) KVLANE_TRY(add(family.indexer, prefix));
    KVLANE_TRY(add(model.sparse[layer] ? family.sparse : family.dense, prefix));
  }
  KVLANE_TRY(add(last_modules(), ""));
  return modules;
}

}  // namespace kvlane::weights
