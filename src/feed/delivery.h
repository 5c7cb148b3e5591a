// The reader's end of a fetch: it puts each cut's answer where its need says.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "feed/need.h"
#include "feed/parcels.h"

namespace kvlane::feed {

// What the answers have said of some cells: their largest magnitudes, or their stored scales.
// Needs that share one scale share this.
struct Findings {
  std::mutex mutex;
  std::vector<float> cells;
  std::vector<float> previous_cells;  // Of a need whose cuts compare.
  std::vector<Checksum> digests;
};

// A need that is being met.
struct Filling {
  // The place among the findings of the first cell of a cut whose box is `box` in the tensor.
  [[nodiscard]] std::int64_t first_cell(const Box& box) const;

  Need need;
  weights::Scales grid;  // Without its values.
  std::shared_ptr<Findings> findings;
};

// A cut for one holder.
struct Order {
  Cut cut;
  std::shared_ptr<const Filling> filling;
  Box to{};               // Its window, within the need's box.
  std::int64_t cell = 0;  // Its first among the findings, or its digest's place there.
  bool is_repeated = false;
};

class Delivery final : public CutParcel {
 public:
  // `written` is set before the first value goes to a need that is checked.
  explicit Delivery(std::shared_ptr<std::atomic<bool>> written)
      : CutParcel(Direction::scatter), written_(std::move(written)) {}

  // Adds the cut to `question` too.
  void append(Order order, Question& question);

  struct Changes {
    std::int64_t compared_bytes = 0;
    std::int64_t changed_bytes = 0;
    std::vector<Order> again{};  // Their lists have overflowed, or have not given the new values.
  };
  // Once it has been delivered.
  [[nodiscard]] Changes review() const;

 private:
  Result<> move_on_host(std::size_t index, std::byte* answer) const override;
  Result<> queue(std::size_t index, Work& work, Scratch answer, Scratch spare) const override;
  Result<> land(std::size_t index, std::byte* on_host) const override;

  // Null unless the cut's values go straight to a GPU.
  [[nodiscard]] Gpu* gpu_of(std::size_t index) const;
  [[nodiscard]] Array begin_writing(std::size_t index) const;
  void note_changes(std::size_t index, const std::byte* answer, Checksum found) const;
  Result<> take_floats(std::size_t index, const std::byte* answer) const;

  std::shared_ptr<std::atomic<bool>> written_;
  std::vector<Order> orders_;  // Without their cuts.
  // For each cut that lists changes: their number, and whether they have given the new values.
  mutable std::vector<std::pair<std::int64_t, bool>> outcomes_;
};

}  // namespace kvlane::feed
