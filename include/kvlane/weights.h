// One rank's shard of a model's weights. docs/weights.md is the manual.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvlane/handles.h"
#include "kvlane/result.h"
#include "kvlane/tensor.h"

namespace kvlane {

// Told, on the calling thread, of each module once its last member has been written. Returning
// false cancels.
using Progress =
    std::function<bool(std::string_view module, std::int64_t done, std::int64_t total)>;

// Gives dense, writable memory for one of a shard's tensors. It must outlive the shard. On a GPU,
// no work that is still queued may touch it.
using Allocate = std::function<Result<TensorView>(const std::string& name, DType dtype,
                                                  const std::vector<std::int64_t>& shape)>;

// A shard file brings its own value for whatever is unset or "auto", and refuses a different one.
struct ShardOptions {
  std::optional<std::int64_t> tp_rank{};  // Unset: rank 0 of 1.
  std::optional<std::int64_t> tp_size{};
  std::optional<std::int64_t> ep_rank{};  // With ep_size above 1, a rank holds whole experts.
  std::optional<std::int64_t> ep_size{};
  // "fp8_tensor", "fp8_channel", "fp8_block" or "mxfp8"; or "fp8" for the config's own scheme, or
  // else per channel. Empty: as the checkpoint is.
  std::string quantization{};
  std::vector<std::string> ignore{};        // Modules that `quantization` leaves alone.
  std::string execution = "auto";           // Or "w8a8" or "weight_only".
  std::string layout = "auto";              // Or "plain" or "marlin".
  std::optional<int> compute_capability{};  // Of the GPU that will run the shard, as 86 for 8.6.
  std::optional<DType> fp8_dtype{};         // Unset: float8_e4m3fn. For AMD, float8_e4m3fnuz.
  std::optional<std::string> version{};     // Any label.
  std::optional<Device> device{};           // Unset: where `allocate` puts it, or else the CPU.
  Allocate allocate{};                      // Empty: the shard owns its memory.
  Progress progress{};
  int threads = 0;  // At most this many, the caller's included. 0: one a core, up to 8.
};

// What a kernel must know of one matrix, beside its tensors.
struct ModuleInfo {
  std::int64_t rows = 0;  // Outputs and inputs on this rank, before any padding for Marlin.
  std::int64_t columns = 0;
  std::int64_t block_rows = 0;  // What one stored scale covers. 0 if the module isn't FP8.
  std::int64_t block_columns = 0;
  std::string activations{};  // "dynamic" or "static" if they are quantized, or else "wide".
  std::optional<float> activation_scale_ub{};
  std::int64_t first_expert = 0;
  std::int64_t experts = 0;           // On this rank. 0 for a module that isn't a stack of experts.
  std::int64_t activation_group = 0;  // The columns under one dynamic scale. 0: all of a token's.
  bool power_of_two_scales = false;  // New scales, of weights and of groups, are rounded up to one.
};

struct PullWeightsOptions {
  double timeout_seconds = 600;
  bool partial = false;  // Lets the offers lack weights, which then stay as they are.
  // Asked on the calling thread, about every 50 ms while that waits. Returning true cancels.
  std::function<bool()> interrupted{};
};

class Agent;

namespace weights {
struct ShardState;
struct UpdateState;
}  // namespace weights

// Writes new weights into a shard's storage. A call that is refused for a name, shape, dtype or
// scale, or for a folder's headers, leaves the update as it was. A weight that can't be read or
// stored aborts it, as does dropping the last copy.
class Update {
 public:
  // One whole tensor, unsharded, under its name in the checkpoint. It isn't used after the call.
  // For one on a GPU, the call first waits for `after`.
  Result<> push(std::string_view name, const TensorView& tensor, const After& after = {});
  // Every tensor of a checkpoint, which may hold only some of the model's.
  Result<> load(const std::filesystem::path& folder);
  // This rank's slices, from the offers of all ranks of a trainer or of a running server. They
  // must be of the update's version. Returns the pull once it has succeeded.
  Result<Pull> pull(Agent& agent, std::span<const std::string> tickets,
                    const PullWeightsOptions& options = {});
  // Gives the shard the update's version. Aborts if a module is left half written.
  Result<> commit();
  // If anything was written, the shard is unusable until an update has rewritten all of that.
  void abort();

 private:
  friend class Shard;
  explicit Update(std::shared_ptr<weights::UpdateState> state) : state_(std::move(state)) {}

  std::shared_ptr<weights::UpdateState> state_;
};

// Copies share one storage, whose addresses never change. Safe to call from several threads.
class Shard {
 public:
  // Fails after an update that failed midway.
  [[nodiscard]] Result<std::map<std::string, TensorView>> tensors() const;
  // By the name that a module's tensors begin with, such as "model.layers.0.mlp.down_proj".
  [[nodiscard]] std::map<std::string, ModuleInfo> modules() const;
  [[nodiscard]] std::string layout() const;  // "plain" or "marlin".
  [[nodiscard]] std::string version() const;
  // Whether the storage holds all of one version, and nothing of another.
  [[nodiscard]] bool usable() const;

  // One at a time. The caller pauses inference meanwhile. On a GPU, the call first waits for
  // `after`.
  Result<Update> update(std::string version, Progress progress = {}, const After& after = {});
  // Atomically: `file` ends up as the whole shard, or as it was.
  Result<> save(const std::filesystem::path& file) const;

 private:
  friend struct weights::ShardState;
  explicit Shard(std::shared_ptr<weights::ShardState> state) : state_(std::move(state)) {}

  std::shared_ptr<weights::ShardState> state_;
};

// From a Hugging Face folder, or from a file that Shard::save wrote.
Result<Shard> load_shard(const std::filesystem::path& path, const ShardOptions& options = {});

// From the folder's config.json alone. The shard is unusable until an update has filled it, so the
// options' `version` and `progress` play no part.
Result<Shard> create_shard(const std::filesystem::path& folder, const ShardOptions& options = {});

struct QuantizeOptions {
  std::string quantization{};  // As in ShardOptions, but needed.
  std::vector<std::string> ignore{};
  Progress progress{};  // Told of each tensor, not of each module.
  int threads = 0;
};

// Writes a wide checkpoint as an FP8 one that other engines load too, with the values that
// load_shard would give it. `out` must be new or empty. It ends up whole, or as it was.
Result<> quantize_model(const std::filesystem::path& folder, const std::filesystem::path& out,
                        const QuantizeOptions& options);

struct LinearOptions {
  std::optional<std::int64_t> expert{};  // Counted over the whole model.
  int threads = 0;
};

// out[token, row] = x[token, :] . weight[row, :] + bias[row], on the CPU, from the stored bytes and
// by the shard's execution path. `x` is float32, float16 or bfloat16, and `out` is float32.
Result<> fp8_linear(const Shard& shard, std::string_view module, const TensorView& x,
                    const TensorView& out, const LinearOptions& options = {});

struct ModelInfo {
  std::string model_type{};
  std::int64_t layers = 0;
  DType dtype = DType::bfloat16;
  // "none", "fp8", "mxfp8", "compressed-tensors", "fbgemm_fp8" or "modelopt".
  std::string dialect{};
  std::vector<std::string> schemes{};      // In words, one for each that a module has.
  bool kv_scales = false;                  // Whether the config announces them.
  std::vector<std::string> unquantized{};  // With "*" for every layer that has the module.
  std::vector<std::int64_t> tp_sizes{};
  // The rest is for the options' rank.
  std::int64_t weight_bytes = 0;
  std::int64_t kv_bytes_per_token = 0;  // In `dtype`.
  std::int64_t fp8_kv_bytes_per_token = 0;
};

// Describes the shard that create_shard would make, without allocating it.
Result<ModelInfo> inspect_model(const std::filesystem::path& folder,
                                const ShardOptions& options = {});

}  // namespace kvlane
