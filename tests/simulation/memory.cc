#include "tests/simulation/memory.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "core/numbers.h"

namespace kvlane::simulation {
namespace {

constexpr std::int64_t kPoolTokens = 480;  // No run has more in flight.

// Positive, and exact as a bfloat16.
float value_of(std::initializer_list<std::int64_t> coordinates) {
  std::uint64_t hash = 0;
  for (const std::int64_t coordinate : coordinates) {
    hash = (hash + coordinate + 1) * 0xD6E8FEB86659FD93;
    hash ^= hash >> 32;
  }
  return std::bit_cast<float>(static_cast<std::uint32_t>(0x2000 + hash % 0x4000) << 16);
}

// A bfloat16 is the last bytes of its float.
const std::byte* last_bytes(const float& value, std::int64_t width) {
  return reinterpret_cast<const std::byte*>(&value) + sizeof value - width;
}

}  // namespace

SimulatedMemory::SimulatedMemory(const RankShape& shape)
    : shape_(shape),
      heads_(std::max<std::int64_t>(1, shape.kv_heads / shape.tp_size)),
      width_(element_bytes(shape.dtype)),
      bytes_(layers() * kPlanes * kPoolTokens * heads_ * width_),
      seen_(bytes_),
      free_(kPoolTokens / shape.block_size) {
  std::iota(free_.begin(), free_.end(), 0);
  std::vector<Layer> planes(layers());
  for (std::int64_t i = 0; i < layers() * kPlanes; ++i) {
    planes[i / kPlanes].push_back({{.data = &bytes_[i * kPoolTokens * heads_ * width_],
                                    .dtype = shape.dtype,
                                    .shape = {std::ssize(free_), shape.block_size, heads_, 1}}});
  }
  cache_ = std::make_shared<const LocalCache>(
      LocalCache::create(planes, {.kv_heads = shape.kv_heads,
                                  .tp_rank = shape.tp_rank,
                                  .tp_size = shape.tp_size,
                                  .first_layer = shape.stage * layers(),
                                  .total_layers = kLayers,
                                  .cp_rank = shape.cp.rank,
                                  .cp_size = shape.cp.size,
                                  .cp_interleave = shape.cp.interleave})
          .value());
}

void SimulatedMemory::change_scales(Schedule& schedule) {
  Scales scales(schedule.percent(20) ? 0 : layers());
  for (auto& layer : scales) {
    for (std::int64_t plane = 0; plane < kPlanes; ++plane)
      layer.emplace_back(static_cast<float>(1 << schedule.between(0, 3)));
  }
  cache_->scales->set(ScaleSet::make(scales, cache_->description).value());
}

Region SimulatedMemory::allocate(std::uint64_t prompt, TokenRange tokens) {
  const std::int64_t count = divide_up(shape_.cp.count_before(tokens.end), shape_.block_size);
  require(count <= std::ssize(free_), "the pool ran out");
  Region region{prompt, tokens, {free_.end() - count, free_.end()}, cache_->scales->get()};
  free_.resize(free_.size() - count);
  return region;
}

std::vector<std::int64_t> SimulatedMemory::blocks_before(const Region& region,
                                                         std::int64_t end) const {
  const std::int64_t count = divide_up(shape_.cp.count_before(end), shape_.block_size);
  return {region.blocks.begin(), region.blocks.begin() + count};
}

void SimulatedMemory::for_each(const Region& region, std::int64_t layer, const auto& visit) const {
  const std::int64_t first_head = shape_.tp_rank * shape_.kv_heads / shape_.tp_size;
  for (std::int64_t plane = 0; plane < kPlanes; ++plane) {
    for (std::int64_t token = region.tokens.begin; token < region.tokens.end; ++token) {
      if (!shape_.cp.has(token)) continue;
      const std::int64_t local = shape_.cp.count_before(token);
      const std::int64_t row = (layer * kPlanes + plane) * kPoolTokens +
                               region.blocks[local / shape_.block_size] * shape_.block_size +
                               local % shape_.block_size;
      for (std::int64_t head = 0; head < heads_; ++head) {
        const float real =
            value_of({static_cast<std::int64_t>(region.prompt), shape_.stage * layers() + layer,
                      plane, token, first_head + head});
        visit((row * heads_ + head) * width_, real / region.scales->of(layer, plane)[0]);
      }
    }
  }
}

void SimulatedMemory::store(std::size_t offset, float value) {
  std::memcpy(&bytes_[offset], last_bytes(value, width_), width_);
  std::memcpy(&seen_[offset], last_bytes(value, width_), width_);
}

void SimulatedMemory::spoil(const Region& region) {
  for (std::int64_t layer = 0; layer < layers(); ++layer)
    for_each(region, layer, [&](std::size_t offset, float /*value*/) { store(offset, -1); });
}

void SimulatedMemory::free(const Region& region) {
  spoil(region);
  free_.insert(free_.end(), region.blocks.rbegin(), region.blocks.rend());
}

void SimulatedMemory::compute(const Region& region, std::int64_t layer, std::int64_t end) {
  Region part = region;
  part.tokens.end = end;
  for_each(part, layer, [&](std::size_t offset, float value) { store(offset, value); });
}

bool SimulatedMemory::holds(const Region& region, std::int64_t layer) const {
  bool right = true;
  for_each(region, layer, [&](std::size_t offset, float value) {
    right = right && std::memcmp(&bytes_[offset], last_bytes(value, width_), width_) == 0;
  });
  return right;
}

bool SimulatedMemory::changed_only(const Region& region) {
  for (std::int64_t layer = 0; layer < layers(); ++layer) {
    for_each(region, layer, [&](std::size_t offset, float /*value*/) {
      std::memcpy(&seen_[offset], &bytes_[offset], width_);
    });
  }
  return std::memcmp(bytes_.data(), seen_.data(), bytes_.size()) == 0;
}

}  // namespace kvlane::simulation
