// Weights as the protocol sees them: parcels whose words follow from their offer and their
// question.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/payload.h"
#include "kernels/copy.h"

namespace kvlane::simulation {

class SimulatedParcel final : public Parcel {
 public:
  // A question is any number, and then the count of words. The receiver's begin as zeros.
  SimulatedParcel(Direction direction, std::uint64_t version, const Question& question)
      : direction_(direction), right_(question.at(1)), words_(right_.size()) {
    for (std::uint64_t at = 0; std::uint64_t& word : right_)
      word = ((version << 40) + (question.at(0) << 8) + ++at) * kChecksumStep;
    if (direction == Direction::gather) words_ = right_;
  }

  [[nodiscard]] bool is_right() const { return words_ == right_; }

  [[nodiscard]] std::int64_t bytes() const override { return std::ssize(words_) * 8; }
  [[nodiscard]] std::int64_t align(std::int64_t offset) const override { return offset / 8 * 8; }
  [[nodiscard]] Gpu* gpu() const override { return nullptr; }
  Result<Checksum> move(std::int64_t offset, std::span<std::byte> chunk,
                        std::uint64_t seed) const override {
    const Walk walk = Walk::flat(std::as_bytes(std::span(words_)));
    copy_dense(direction_, {&walk, 1}, offset, chunk);
    return checksum(chunk, seed);
  }

 private:
  Direction direction_;
  std::vector<std::uint64_t> right_;
  mutable std::vector<std::uint64_t> words_;
};

class SimulatedHolder final : public Holder {
 public:
  explicit SimulatedHolder(std::uint64_t version) : version_(version) {}

  Result<SharedParcel> answer(const Question& question) const override {
    return std::make_shared<const SimulatedParcel>(Direction::gather, version_, question);
  }

 private:
  std::uint64_t version_;
};

}  // namespace kvlane::simulation
