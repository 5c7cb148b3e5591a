#include "feed/answer.h"

#include <utility>

#include "core/error.h"
#include "feed/cutting.h"

namespace kvlane::feed {

void Answer::append(Cut cut) {
  Gpu* gpu = holdings_->slice(cut.slice).array.gpu();
  add(std::move(cut), gpu);
}

Result<> Answer::move_on_host(std::size_t index, std::byte* answer) const {
  return cut_on_host(holdings_->slice(cut(index).slice), cut(index), answer);
}

Result<> Answer::queue(std::size_t index, Work& work, Scratch answer, Scratch spare) const {
  const Held& held = holdings_->slice(cut(index).slice);
  if (held.array.gpu() != nullptr) return cut_on_gpu(held, cut(index), work, answer, spare);
  KVLANE_TRY(move_on_host(index, answer.host));
  return work.copy(answer.device, answer.host, cut(index).bytes());
}

}  // namespace kvlane::feed
