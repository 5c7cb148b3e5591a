#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "weights/store/shard_state.h"
#include "weights/store/stored_member.h"

namespace kvlane {
namespace weights {
namespace {

// The activations as the kernel sees them: real = value * scale.
struct Inputs {
  std::vector<float> values;
  std::vector<float> scales;  // For each token.
};

Result<const ShardModule*> find_module(const Blueprint& blueprint, std::string_view name) {
  const bool tied_head = name == "lm_head" && blueprint.model.dims.tied != 0;
  const auto found = std::ranges::find_if(blueprint.modules, [&](const ShardModule& module) {
    return tied_head ? module.role == Role::embedding : module.name == name && !module.is_vector();
  });
  if (found != blueprint.modules.end()) return &*found;
  return invalid("the shard has no module {}; its modules are named like {}", quote(name),
                 quote(layer_prefix(0) + "self_attn.o_proj"));
}

Result<> check_arguments(const ShardModule& module, const TensorView& x, const TensorView& out,
                         std::optional<std::int64_t> expert) {
  if (expert.has_value() != (module.experts != 0)) {
    return invalid("{} {}", module.name, expert ? "has no experts" : "needs an expert's number");
  }
  KVLANE_TRY(check_range("an expert of this rank", expert.value_or(0), module.held_experts.first,
                         module.held_experts.end() - 1));
  if (!is_wide(x.dtype) || x.shape.size() != 2 || x.shape[1] != module.held_columns.count) {
    return invalid("x is {} {}, but must be float32, float16 or bfloat16 [tokens, {}]",
                   name(x.dtype), format_shape(x.shape), module.held_columns.count);
  }
  const Shape wanted{x.shape[0], module.local_rows()};
  if (out.dtype == DType::float32 && out.shape == wanted) return {};
  return invalid("out is {} {}, but must be float32 {}", name(out.dtype), format_shape(out.shape),
                 format_shape(wanted));
}

// e4m3fnuz with a doubled scale has the same products as e4m3fn, so one path serves both.
Result<Inputs> prepare_inputs(const ShardState& shard, const ShardModule& module,
                              std::int64_t expert, const TensorView& x) {
  KVLANE_ASSIGN(const Source source, Source::in_memory("x", x));
  const std::int64_t columns = x.shape[1];
  Inputs inputs{std::vector<float>(x.shape[0] * columns), std::vector<float>(x.shape[0], 1)};
  const Target& target = shard.blueprint.target;
  const Activations activations = target.activations_of(module.format);
  std::vector<std::byte> raw(columns * element_bytes(x.dtype));
  for (std::int64_t token = 0; token < x.shape[0]; ++token) {
    KVLANE_TRY(source.select(token).read(raw.data()));
    float* values = &inputs.values[token * columns];
    convert(raw.data(), x.dtype, values, DType::float32, columns);
    if (activations == Activations::wide) continue;
    std::optional<float> fixed;
    if (activations == Activations::fixed)
      fixed = shard.storage.floats(*module.input_scale)[expert - module.held_experts.first] /
              target.scale_factor();
    const Scheme& scheme = *module.format.scheme;
    inputs.scales[token] = quantize_token(
        {values, values + columns},
        {fixed, scheme.activation_scale_ub, scheme.activation_group, scheme.power_of_two});
  }
  return inputs;
}

// In bands that stay in a core's cache while the tokens pass over them.
void multiply(const ShardState& shard, const ShardModule& module, std::int64_t expert,
              const Inputs& inputs, const View& out, int threads) {
  const std::int64_t band_rows = divide_up(1 << 15, module.held_columns.count);
  struct Band {
    StoredMember member;
    Range rows;
    std::int64_t first_output;
  };
  std::vector<Band> bands;
  for (std::int64_t member = 0, output = 0; member < std::ssize(module.members); ++member) {
    const StoredMember stored(shard.storage, module, expert, member);
    const std::int64_t rows = module.members[member].local_rows;
    for (std::int64_t row = 0; row < rows; row += band_rows)
      bands.push_back({stored, {row, std::min(band_rows, rows - row)}, output + row});
    output += rows;
  }
  // The ranks' results are summed where columns are split, so only one adds the bias.
  const bool add_bias =
      module.has_bias && (module.split != Split::columns || shard.blueprint.ranks.tp_rank == 0);
  const std::int64_t tokens = std::ssize(inputs.scales);
  // A thread takes bands that follow each other, so that memory streams.
  const std::int64_t shares = std::min<std::int64_t>(std::ssize(bands), 4L * threads);
  parallel_for(shares, threads, [&](std::int64_t share) {
    std::vector<float> sums(tokens * band_rows);
    for (std::int64_t b = std::ssize(bands) * share / shares;
         b < std::ssize(bands) * (share + 1) / shares; ++b) {
      const auto& [member, rows, first_output] = bands[b];
      member.multiply(rows, inputs.values.data(), tokens, sums.data());
      for (std::int64_t i = 0; i < rows.count; ++i) {
        const float bias = add_bias ? member.get_bias(rows.first + i) : 0;
        for (std::int64_t token = 0; token < tokens; ++token) {
          const float result = sums[token * rows.count + i] * inputs.scales[token] + bias;
          std::memcpy(out.data + token * out.axes[0].stride_bytes +
                          (first_output + i) * out.axes[1].stride_bytes,
                      &result, sizeof result);
        }
      }
    }
  });
}

Result<> linear(const ShardState& shard, std::string_view name, const TensorView& x,
                const TensorView& out, const LinearOptions& options) {
  const std::shared_lock lock(shard.mutex);
  KVLANE_TRY(shard.check_usable());
  KVLANE_ASSIGN(const int threads, count_threads(options.threads));
  KVLANE_ASSIGN(const ShardModule* module, find_module(shard.blueprint, name));
  KVLANE_TRY(check_arguments(*module, x, out, options.expert));
  for (const Device device : {shard.storage.device(), x.device, out.device}) {
    if (device.kind != DeviceKind::cpu)
      return fail(ErrorKind::unsupported,
                  "fp8_linear runs on the CPU, and the shard, x or out is on {}",
                  kvlane::name(device));
  }
  KVLANE_ASSIGN(const View outputs, within("out", View::of(out)));
  KVLANE_TRY(within("out", outputs.check_writable()));
  const std::int64_t expert = options.expert.value_or(0);
  KVLANE_ASSIGN(const Inputs inputs, prepare_inputs(shard, *module, expert, x));
  multiply(shard, *module, expert, inputs, outputs, threads);
  return {};
}

}  // namespace
}  // namespace weights

Result<> fp8_linear(const Shard& shard, std::string_view module, const TensorView& x,
                    const TensorView& out, const LinearOptions& options) {
  return weights::linear(weights::ShardState::of(shard), module, x, out, options);
}

}  // namespace kvlane
