#include "feed/answer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "feed/changes.h"
#include "feed/cutting.h"

namespace kvlane::feed {

void Answer::append(Cut cut) {
  Gpu* gpu = holdings_->slice(cut.slice).array.gpu();
  add(std::move(cut), gpu);
}

Result<> Answer::move_on_host(std::size_t index, std::byte* answer) const {
  const Cut& own = cut(index);
  if (const std::optional<float> known = holdings_->maxima().find(own)) {
    std::fill_n(answer, own.bytes(), std::byte{0});
    std::memcpy(answer, &*known, sizeof(float));
    return {};
  }
  KVLANE_TRY(
      (own.compares() ? compare_on_host : cut_on_host)(holdings_->slice(own.slice), own, answer));
  return land(index, answer);
}

Result<> Answer::queue(std::size_t index, Work& work, Scratch answer, Scratch spare) const {
  const Cut& own = cut(index);
  const Held& held = holdings_->slice(own.slice);
  if (held.array.gpu() == nullptr || holdings_->maxima().find(own)) {
    KVLANE_TRY(move_on_host(index, answer.host));
    return work.copy(answer.device, answer.host, own.bytes());
  }
  KVLANE_TRY((own.compares() ? compare_on_gpu : cut_on_gpu)(held, own, work, answer, spare));
  if (!KnownMaxima::would_keep(own)) return {};
  return work.copy(answer.host, answer.device, own.bytes());
}

Result<> Answer::land(std::size_t index, std::byte* on_host) const {
  if (KnownMaxima::would_keep(cut(index)))
    holdings_->maxima().keep(cut(index), amax(on_host, DType::float32, 1));
  return {};
}

}  // namespace kvlane::feed
