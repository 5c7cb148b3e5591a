// A model's modules, and the slice of each that one rank holds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/result.h"
#include "weights/plan/model.h"
#include "weights/read/source.h"

namespace kvlane::weights {

struct Ranks {
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
  std::int64_t ep_rank = 0;
  std::int64_t ep_size = 1;
};

// One of the checkpoint's matrices, such as k_proj, which gives a module some of its rows.
struct Member {
  std::string name;  // "#" stands for an expert's number.
  std::int64_t rows = 0;
  Range held{};
  std::int64_t local_rows = 0;  // Those held, and zeros after them where a vocabulary is padded.
  bool repeats = false;         // It is the member before it once more.
  std::string stacked_name{};
};

// A matrix with perhaps a bias, a stack of experts' matrices, or a lone tensor such as a norm's.
struct Module {
  [[nodiscard]] bool is_vector() const { return role == Role::vector; }
  [[nodiscard]] std::int64_t local_rows() const;
  // Of those members together, in the checkpoint.
  [[nodiscard]] std::int64_t rows_of(Range some_members) const;
  // Where one of them lies in a tensor that holds them all.
  [[nodiscard]] Range rows_in(Range some_members, std::int64_t member) const;
  [[nodiscard]] std::string member_name(std::int64_t expert, std::int64_t member) const;
  // Of its "weight" or "bias", say, in the shard.
  [[nodiscard]] std::string tensor_name(std::string_view suffix) const;

  std::string name;
  std::string fused_name;  // In a checkpoint that has all members, of all experts, in one tensor.
  Role role = Role::linear;
  Split split = Split::none;  // None too if there is only one rank.
  std::vector<Member> members;
  std::int64_t columns = 0;
  Range held_columns;
  std::int64_t experts = 0;
  Range held_experts{0, 1};  // A module without experts is its own only one.
  bool has_bias = false;
  bool fused_on_disk = false;
  std::optional<DType> dtype;
  Shape tail;  // A vector's further axes.
};

std::string layer_prefix(std::int64_t layer);

// Which of the model's query heads, or KV heads, the rank holds.
Result<Range> held_units(const Dims& dims, Dim units, const Ranks& ranks);

Result<std::vector<Module>> split_model(const Model& model, const Ranks& ranks);

}  // namespace kvlane::weights
