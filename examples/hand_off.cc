// One hand-off. The two sides would be two processes, with the ticket sent in the request.
#include <algorithm>
#include <array>
#include <cstdint>
#include <iostream>
#include <vector>

#include <kvlane/kvlane.h>

namespace {

constexpr std::int64_t kBlockElements = 16L * 8 * 128;

// One layer of 64 blocks: K, then V.
kvlane::Result<kvlane::Agent> make_agent(std::vector<std::uint16_t>& memory) {
  kvlane::TensorView k{
      .data = memory.data(), .dtype = kvlane::DType::bfloat16, .shape = {64, 16, 8, 128}};
  kvlane::TensorView v = k;
  v.data = &memory[64 * kBlockElements];
  const auto cache = kvlane::Cache::create({{{k}, {v}}}, {.model = "my-model"});
  if (!cache) return cache.error();
  return kvlane::Agent::create(*cache);
}

kvlane::Result<> hand_off(std::vector<std::uint16_t>& from, std::vector<std::uint16_t>& to) {
  auto prefill = make_agent(from);
  if (!prefill) return prefill.error();
  auto decode = make_agent(to);
  if (!decode) return decode.error();

  const std::vector<std::int64_t> computed{7, 2, 41};
  const auto offer = prefill->offer("request-1", computed, /*num_tokens=*/40);
  if (!offer) return offer.error();

  const std::vector<std::int64_t> allocated{0, 9, 5};
  const auto pull = decode->pull(std::array{offer->ticket()}, allocated, /*num_tokens=*/40);
  if (!pull) return pull.error();
  if (auto pulled = pull->wait(); !pulled) return pulled;  // Now decode may read its blocks.
  return offer->wait();                                    // Now prefill may reuse its own.
}

}  // namespace

int main() {
  std::vector<std::uint16_t> prefill(2L * 64 * kBlockElements, 0x3F80);
  std::vector<std::uint16_t> decode(prefill.size());
  if (const auto done = hand_off(prefill, decode); !done) {
    std::cerr << done.error().message << '\n';
    return 1;
  }
  const auto tokens = std::ranges::count(decode, 0x3F80) / (2L * 8 * 128);
  std::cout << tokens << " tokens arrived\n";
  return tokens == 40 ? 0 : 1;
}
