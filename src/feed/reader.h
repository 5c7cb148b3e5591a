// One pull of weights. It knows tensors and boxes, and no model. It belongs to one thread, which it
// makes wait; the agent's threads do the moving.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "feed/delivery.h"
#include "kvlane/agent.h"

namespace kvlane::protocol {
struct Ticket;
}  // namespace kvlane::protocol

namespace kvlane::feed {

struct ReaderOptions {
  std::int64_t rank = 0;  // In its server, by which an offer counts its readers.
  std::int64_t ranks = 1;
  double timeout_seconds = 600;
  std::function<bool()> interrupted{};
};

// After any failure, or an exception from one of the caller's functions, it is closed, and nothing
// is written any more.
class Reader {
 public:
  // Fetches and merges the catalogs.
  static Result<std::unique_ptr<Reader>> open(Agent& agent, std::string_view version,
                                              std::span<const std::string> tickets,
                                              ReaderOptions options);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  // Whether a value has gone to a need that is checked.
  [[nodiscard]] bool has_written() const { return *written_; }

  // With a scale per tensor, all of `needs` share one. Their arrays must last until `finish`, and
  // those that are on a GPU must be on the same one.
  Result<> add(std::vector<Need> needs);
  // Returns once all needs so far are done.
  Result<> finish();
  // Whether two tensors of one shape are equal as `dtype`. None of their values is sent.
  Result<bool> are_equal(const Tensor& first, const Tensor& second, DType dtype);

  // Releases the offers, and returns once nothing is written any more.
  Result<Pull> close(const Result<>& outcome);

 private:
  using Orders = std::vector<std::vector<Order>>;  // By holder.

  // Needs that are fetched together: first their maxima, and then their values.
  struct Batch {
    std::vector<std::shared_ptr<Filling>> fillings{};
    Orders maxima{};
    Orders values{};
    std::vector<Handle> fetches{};
    std::vector<std::pair<std::size_t, std::shared_ptr<const Delivery>>>
        deliveries{};  // By holder.
    std::int64_t bytes = 0;
    std::int64_t cuts = 0;
    bool asked_values = false;
  };

  Reader(std::shared_ptr<AgentCore> core, std::vector<protocol::Ticket> tickets, Handle pull,
         ReaderOptions options);

  Result<> read_catalogs();
  Result<> or_close(const std::function<Result<>()>& step);
  void order(const Tensor::Piece& piece, const Tensor& tensor, Order order);
  Result<Handle> fetch(std::size_t holder, Question question, SharedParcel parcel);
  Result<> fetch_all(Orders orders, Batch& batch);
  Result<> wait_for(std::vector<Handle> fetches);
  // Starts the open batch, and ends the oldest until only `most_left` are under way.
  Result<> advance(std::size_t most_left);
  Result<> complete(Batch batch);
  [[nodiscard]] std::int64_t expect_changes(const Cut& cut) const;

  std::shared_ptr<AgentCore> core_;
  std::vector<protocol::Ticket> tickets_;
  Handle pull_;
  ReaderOptions options_;
  Catalog catalog_;
  std::vector<std::int64_t> loads_;  // The bytes asked of each holder.
  std::shared_ptr<std::atomic<bool>> written_ = std::make_shared<std::atomic<bool>>();
  // Of the cuts that have compared so far. They begin as a guess.
  std::int64_t compared_bytes_ = 1 << 20;
  std::int64_t changed_bytes_ = 1 << 12;
  Batch open_;
  std::deque<Batch> under_way_;
};

}  // namespace kvlane::feed
