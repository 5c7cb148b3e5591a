// The holder's end of a fetch: it makes each cut's answer from its slices.
#pragma once

#include <memory>

#include "feed/holdings.h"
#include "feed/parcels.h"

namespace kvlane::feed {

class Answer final : public CutParcel {
 public:
  explicit Answer(std::shared_ptr<const Holdings> holdings)
      : CutParcel(Direction::gather), holdings_(std::move(holdings)) {}

  // It has been checked against its slice.
  void append(Cut cut);

 private:
  Result<> move_on_host(std::size_t index, std::byte* answer) const override;
  Result<> queue(std::size_t index, Work& work, Scratch answer, Scratch spare) const override;
  Result<> land(std::size_t index, std::byte* on_host) const override;

  std::shared_ptr<const Holdings> holdings_;
};

}  // namespace kvlane::feed
