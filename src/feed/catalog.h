// An offer's catalog lists its slices. A reader merges all catalogs into tensors.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "feed/words.h"
#include "weights/plan/scheme.h"

namespace kvlane::feed {

inline constexpr std::int64_t kMaxCatalogBytes = std::int64_t{256} << 20;

// Whether a tensor may have that shape.
bool is_measurable(const Shape& shape);

// How the scales lie that a shard's FP8 matrix brings with it.
struct StoredScales {
  static StoredScales of(const weights::Scheme& scheme);
  [[nodiscard]] std::string text() const;
  friend bool operator==(const StoredScales&, const StoredScales&) = default;

  Granularity granularity = Granularity::channel;
  weights::Block block{};
};

// What a catalog says before its entries.
struct Preface {
  static Preface read(WordReader& words);
  void write(Words& words) const;

  // What the holder's layout has done to its FP8 values or scales, in words. Empty: nothing.
  std::string rounding{};
  std::optional<std::string> previous{};  // The version that it can compare its weights with.
};

struct Entry {
  static Entry read(WordReader& words);
  void write(Words& words) const;

  std::string name;
  DType dtype = DType::bfloat16;
  Shape shape{};  // Of the whole tensor.
  Box box{};      // It may be empty, and then stands only for the tensor's form.
  std::optional<StoredScales> scales{};
};

struct Tensor {
  struct Slice {
    std::size_t holder = 0;
    std::int64_t index = 0;  // In that holder's catalog.
    Box box{};
  };
  // Pieces don't overlap, and make up the tensor. Each of some slices, which have one box, holds
  // it.
  struct Piece {
    Box box;
    Range replicas;
  };

  std::string name;
  DType dtype = DType::bfloat16;
  Shape shape{};
  std::optional<StoredScales> scales{};
  std::vector<Slice> slices{};
  std::vector<Piece> pieces{};
};

class Catalog {
 public:
  // Holder 0 comes first. Fails if it is damaged, or contradicts an earlier one.
  Result<> add(std::size_t holder, const Words& words);
  // After the last. Fails if a tensor has a gap.
  Result<> finish();

  [[nodiscard]] const std::deque<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const Tensor* find(std::string_view name) const;
  // The rounding of any holder, and the previous version that all have.
  [[nodiscard]] const Preface& preface() const { return preface_; }

 private:
  std::deque<Tensor> tensors_;
  std::unordered_map<std::string_view, Tensor*> by_name_;
  Preface preface_;
};

}  // namespace kvlane::feed
