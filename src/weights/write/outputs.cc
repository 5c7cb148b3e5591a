#include "weights/write/outputs.h"

#include <map>
#include <numeric>

#include "core/error.h"
#include "core/numbers.h"

namespace kvlane::weights {
namespace {

Output quantized(Source source, const Route& route, const ShardModule& module) {
  Output output{std::move(source), route, module.format.scheme};
  for (std::int64_t member = route.members.first; member < route.members.end(); ++member)
    output.members.push_back(module.rows_in(route.members, member));
  return output;
}

// A load begins the grid anew with each member, and a file has one grid for a tensor. So a module's
// blocks get the most rows that no member within a tensor cuts.
void fit_blocks(std::vector<Output>& outputs) {
  std::map<std::int64_t, std::int64_t> starts;  // By module, their greatest common divisor.
  for (const Output& output : outputs) {
    for (const Range rows : output.members)
      starts[output.route.module] = std::gcd(starts[output.route.module], rows.first);
  }
  for (Output& output : outputs) {
    if (!output.scheme || !output.scheme->has_blocks()) continue;
    output.scheme->block.rows = std::gcd(output.scheme->block.rows, starts[output.route.module]);
  }
}

void add_experts(const Source& stack, const Route& route, const ShardModule& module,
                 std::vector<Output>& outputs) {
  const std::string layer = stack.name().substr(0, find_layer(stack.name()).end());
  for (std::int64_t expert = 0; expert < module.experts; ++expert) {
    for (std::int64_t member = route.members.first; member < route.members.end(); ++member) {
      const std::string name = module.member_name(expert, member);
      const Source matrix = of_expert(stack, route, expert)
                                .narrow(0, module.rows_in(route.members, member))
                                .renamed(layer + name.substr(find_layer(name).end()) + ".weight");
      outputs.push_back(
          quantized(matrix, {Slot::weight, route.module, {member, 1}, {expert, 1}}, module));
    }
  }
}

}  // namespace

Form Output::form() const {
  return scheme ? Form{source.name(), DType::float8_e4m3fn, source.shape()} : source.form();
}

Form Output::scale_form() const {
  const Block block = scheme->block_of(source.length(0), source.length(1));
  Shape grid{divide_up(source.length(0), block.rows), divide_up(source.length(1), block.columns)};
  if (scheme->granularity == Granularity::tensor) grid = {1};
  // Engines read MXFP8's scales only as E8M0 codes, in bytes.
  const bool codes = scheme->granularity == Granularity::group;
  return {source.name() + "_scale", codes ? DType::uint8 : DType::float32, grid};
}

Range find_layer(std::string_view name) {
  constexpr std::string_view kLayers = "layers.";
  const std::size_t first = name.find(kLayers);
  if (first == std::string::npos) return {static_cast<std::int64_t>(name.rfind('.') + 1), 0};
  const std::size_t end = std::min(name.find('.', first + kLayers.size()), name.size() - 1) + 1;
  return {static_cast<std::int64_t>(first), static_cast<std::int64_t>(end - first)};
}

Result<std::vector<Output>> list_outputs(const Blueprint& blueprint,
                                         std::span<const Source> tensors) {
  std::vector<Output> outputs;
  Warnings warnings;
  for (const Source& source : tensors) {
    KVLANE_ASSIGN(const Route route, blueprint.names.find(source));
    if (route.slot == Slot::input_scale || route.slot == Slot::zero_point) {
      warnings.add("left out, as the new scheme has no place for them", source.name());
    } else if (route.slot != Slot::weight || !blueprint.modules[route.module].format.scheme) {
      outputs.push_back({source, route});
    } else if (route.stacked) {
      warnings.add(
          "written as one matrix for each expert, as vLLM reads FP8 experts; for some families "
          "transformers reports those as missing, and needs \"experts\" on the ignore list",
          source.name());
      add_experts(source, route, blueprint.modules[route.module], outputs);
    } else {
      outputs.push_back(quantized(source, route, blueprint.modules[route.module]));
    }
  }
  fit_blocks(outputs);
  warnings.log();
  return outputs;
}

}  // namespace kvlane::weights
