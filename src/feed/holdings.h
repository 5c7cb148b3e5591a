// What one offer of weights holds: slices of tensors, and the catalog that lists them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/payload.h"
#include "feed/array.h"
#include "feed/catalog.h"
#include "feed/known_maxima.h"
#include "kvlane/agent.h"

namespace kvlane::weights {
struct ShardState;
}  // namespace kvlane::weights

namespace kvlane::feed {

struct Held {
  Shape shape;  // Of the slice.
  Array array;
  std::optional<weights::StoredMember> member{};  // That has its scales, in host memory.
  std::optional<Array> previous{};                // It is where `array` is.
};

class Holdings final : public Holder, public std::enable_shared_from_this<Holdings> {
 public:
  static Result<std::shared_ptr<Holdings>> of(const std::map<std::string, Slice>& tensors,
                                              const std::optional<PreviousWeights>& previous = {});
  // Under the names and in the shapes of a checkpoint. The caller keeps updates away.
  static Result<std::shared_ptr<Holdings>> of(std::shared_ptr<const weights::ShardState> shard);

  explicit Holdings(const Preface& preface) { preface.write(*catalog_); }

  Result<> add(const Entry& entry, Array array,
               const std::optional<weights::StoredMember>& member = {});
  // Keeps it alive.
  void keep(std::shared_ptr<const void> owner) { owners_.push_back(std::move(owner)); }

  [[nodiscard]] Gpu* gpu() const { return gpu_; }
  [[nodiscard]] const Held& slice(std::int64_t index) const { return slices_[index]; }
  [[nodiscard]] std::int64_t catalog_bytes() const;
  [[nodiscard]] KnownMaxima& maxima() const { return maxima_; }

  // An empty question asks for the catalog, and any other for cuts.
  Result<SharedParcel> answer(const Question& question) const override;

 private:
  std::shared_ptr<Words> catalog_ = std::make_shared<Words>();
  std::vector<Held> slices_;
  Gpu* gpu_ = nullptr;
  mutable KnownMaxima maxima_;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace kvlane::feed
