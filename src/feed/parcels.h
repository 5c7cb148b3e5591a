// What the parcels of both ends have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "cache/payload.h"
#include "device/work.h"
#include "feed/cut.h"

namespace kvlane::feed {

// A catalog on its way: out of `words`, or into them.
SharedParcel parcel_of_words(Direction direction, std::shared_ptr<Words> words);

// The answers to some cuts, one after the other. A chunk holds whole answers.
class CutParcel : public Parcel {
 public:
  [[nodiscard]] std::int64_t bytes() const override { return starts_.back(); }
  [[nodiscard]] std::int64_t align(std::int64_t offset) const override;
  [[nodiscard]] Gpu* gpu() const override { return gpu_; }
  Result<Checksum> move(std::int64_t offset, std::span<std::byte> chunk,
                        std::uint64_t seed) const override;

 protected:
  explicit CutParcel(Direction direction) : direction_(direction) {}
  // `gpu` has the cut's array.
  void add(Cut cut, Gpu* gpu);
  [[nodiscard]] const Cut& cut(std::size_t index) const { return cuts_[index]; }

  // Fills or drains one answer, on the CPU.
  virtual Result<> move_on_host(std::size_t index, std::byte* answer) const = 0;
  // The same for an answer at `answer.device`, which has as much room at `answer.host`. When it is
  // filled, it begins as zeros. `spare` lasts until the next call. It holds a cut's values, and to
  // fill, also twice its box.
  virtual Result<> queue(std::size_t index, Work& work, Scratch answer, Scratch spare) const = 0;
  // Once that has run.
  virtual Result<> land(std::size_t /*index*/, std::byte* /*on_host*/) const { return {}; }

 private:
  [[nodiscard]] std::size_t index_at(std::int64_t offset) const;
  Result<Checksum> move_on_gpu(Stream& stream, std::size_t first, std::size_t end, std::byte* place,
                               std::uint64_t seed) const;

  Direction direction_;
  Gpu* gpu_ = nullptr;
  std::vector<Cut> cuts_;
  std::vector<std::int64_t> starts_{0};
};

// Of bytes on the GPU. It leaves the checksum at `result`, which the GPU must reach.
Result<> queue_checksum(Work& work, std::span<const std::byte> bytes, std::uint64_t seed,
                        Checksum* result);

}  // namespace kvlane::feed
