#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "core/float_format.h"
#include "core/numbers.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "kernels/product.h"
#include "weights/shard_state.h"
#include "weights/stored_part.h"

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
  std::vector<std::byte> codes(columns);
  for (std::int64_t token = 0; token < x.shape[0]; ++token) {
    KVLANE_TRY(source.select(token).read(raw.data()));
    float* values = &inputs.values[token * columns];
    if (activations == Activations::wide) {
      convert(raw.data(), x.dtype, values, DType::float32, columns);
      continue;
    }
    float& scale = inputs.scales[token];
    const bool fixed = activations == Activations::fixed;
    if (fixed) {
      scale = shard.storage.floats(*module.input_scale)[expert - module.held_experts.first] /
              target.scale_factor();
    } else {
      const float largest = amax(raw.data(), x.dtype, columns);
      scale =
          scale_for(Granularity::channel,
                    std::min(largest, module.format.scheme->activation_scale_ub.value_or(largest)));
    }
    convert(raw.data(), x.dtype, codes.data(), DType::float8_e4m3fn, columns,
            scaling_for(fixed ? Granularity::tensor : Granularity::channel, scale));
    convert(codes.data(), DType::float8_e4m3fn, values, DType::float32, columns);
  }
  return inputs;
}

void multiply(const StoredPart& stored, const Inputs& inputs, bool add_bias, const View& out,
              std::int64_t first_output, int threads) {
  const ShardModule& module = stored.module();
  const std::int64_t columns = module.held_columns.count;
  const std::int64_t segment = module.scale ? module.layout.block.columns : columns;
  const std::int64_t groups = divide_up(columns, segment);
  const std::int64_t rows = stored.part().local_rows;
  std::vector<float> scratch(threads * (columns + groups), 1);
  std::vector<std::byte> codes(threads * columns);
  parallel_for(threads, threads, [&](std::int64_t worker) {
    float* weights = &scratch[worker * (columns + groups)];
    const std::span scales(weights + columns, groups);
    for (std::int64_t row = rows * worker / threads; row < rows * (worker + 1) / threads; ++row) {
      stored.get_row(row, weights, scales, &codes[worker * columns]);
      const float bias = add_bias ? stored.get_bias(row) : 0;
      for (std::int64_t token = 0; token < std::ssize(inputs.scales); ++token) {
        const float sum =
            scaled_dot(&inputs.values[token * columns], weights, columns, scales, segment);
        const float result = sum * inputs.scales[token] + bias;
        std::memcpy(out.data + token * out.axes[0].stride_bytes +
                        (first_output + row) * out.axes[1].stride_bytes,
                    &result, sizeof result);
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
  KVLANE_ASSIGN(const View outputs, within("out", View::of(out)));
  KVLANE_TRY(within("out", outputs.check_writable()));
  const std::int64_t expert = options.expert.value_or(0);
  KVLANE_ASSIGN(const Inputs inputs, prepare_inputs(shard, *module, expert, x));
  // The ranks' results are summed where columns are split, so only one adds the bias.
  const bool add_bias =
      module->has_bias && (module->split != Split::columns || shard.blueprint.ranks.tp_rank == 0);
  std::int64_t first_output = 0;
  for (std::int64_t part = 0; part < std::ssize(module->parts); ++part) {
    multiply(StoredPart(shard.storage, *module, expert, part), inputs, add_bias, outputs,
             first_output, threads);
    first_output += module->parts[part].local_rows;
  }
  return {};
}

}  // namespace
}  // namespace weights

Result<> fp8_linear(const Shard& shard, std::string_view module, const TensorView& x,
                    const TensorView& out, const LinearOptions& options) {
  return weights::linear(weights::ShardState::of(shard), module, x, out, options);
}

}  // namespace kvlane
