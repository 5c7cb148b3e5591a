// Which pieces of this rank's shard a load has been given. A piece is one member of one expert, so
// the count has nothing to do with the size of a source tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "weights/plan/blueprint.h"
#include "weights/read/warnings.h"

namespace kvlane::weights {

using Marks = std::uint8_t;
inline constexpr Marks kWeight = 1;
inline constexpr Marks kFp8 = 2;  // Beside kWeight: it came as FP8, so its scale must come too.
inline constexpr Marks kScale = 4;
inline constexpr Marks kInputScale = 8;
inline constexpr Marks kVector = 16;

// By module, then by piece: what a load must be given before it may end. Empty means nothing.
using Owed = std::vector<std::vector<Marks>>;

Owed everything(const Blueprint& blueprint);

class Arrivals {
 public:
  Arrivals(const Blueprint& blueprint, const Owed& owed);

  // Whether any of the route's pieces has any of `marks`.
  [[nodiscard]] bool has(const Route& route, Marks marks) const;
  // Fails if the tensor has come before, or doesn't go with what has.
  Result<> check(const Route& route, Marks marks, const Source& source) const;
  // Returns whether that completes the module, which happens once.
  bool add(const Route& route, Marks marks);

  // Fails if the module is left half given, or with `owed_too` if it lacks anything that is owed.
  Result<> check_whole(std::int64_t module, bool owed_too) const;
  // Fails unless every weight, bias and vector has come.
  Result<> check_all_given() const;
  // Of input scales that the shard has a place for, and that haven't come.
  void warn_of_absent(Warnings& warnings) const;
  // What would be owed if the load ended here, unfinished.
  [[nodiscard]] Owed owed_after_failure() const;

 private:
  struct Tally {
    std::vector<Marks> given;
    std::vector<Marks> owed;
    std::int64_t incomplete = 0;
  };

  [[nodiscard]] std::vector<std::int64_t> pieces_of(const Route& route) const;
  [[nodiscard]] Marks lacking(std::int64_t module, std::int64_t piece) const;
  [[nodiscard]] std::string member_of(const Module& module, std::int64_t piece) const;
  [[nodiscard]] std::string name_of(std::int64_t module, std::int64_t piece, Marks marks) const;
  [[nodiscard]] std::optional<std::string> first_missing(std::int64_t module) const;
  Result<> check_together(std::int64_t module, Marks mark, std::string_view reason) const;

  const Blueprint* blueprint_;
  std::vector<Tally> tallies_;
};

// The route's experts that the rank holds. Its count may be negative.
Range held_of(const Route& route, const Module& module);

}  // namespace kvlane::weights
