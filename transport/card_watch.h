// A thread that tells when a card goes down or comes back.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/descriptor.h"
#include "kvlane/result.h"
#include "transport/cards.h"

namespace kvlane::transport {

class CardWatch {
 public:
  // On the watch's thread, with the card's place in the list. All count as up at first.
  using OnChange = std::function<void(std::size_t card, const Result<>& state)>;

  // Null if none of the cards can go down.
  static Result<std::unique_ptr<CardWatch>> start(const std::vector<Card>& cards,
                                                  OnChange on_change);
  CardWatch(const CardWatch&) = delete;
  CardWatch& operator=(const CardWatch&) = delete;
  ~CardWatch();

 private:
  struct Watched {
    std::size_t card;
    std::string device;
    bool up = true;
  };

  CardWatch() = default;

  void run(const OnChange& on_change);

  std::vector<Watched> watched_;
  Descriptor news_;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace kvlane::transport
