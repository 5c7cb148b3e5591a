// What the GPU's benchmarks share: a cache of Llama-3.1-8B's shape, and timing by rounds.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "core/error.h"
#include "device/work.h"
#include "kvlane/kvlane.h"
#include "memory/host_buffer.h"

namespace kvlane::bench {

using Blocks = std::vector<std::int64_t>;

inline constexpr std::int64_t kPlanes = 64;
inline constexpr std::int64_t kBlockTokens = 16;
inline constexpr std::int64_t kHeads = 8;
inline constexpr std::int64_t kHeadSize = 128;

template <class T>
T must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

enum class Place : std::uint8_t { device, pinned, pageable };

// Twice as many blocks as a request has.
class Pool {
 public:
  Pool(Gpu& gpu, Place place, DType dtype, std::int64_t request_bytes, bool head_major = false)
      : gpu_(gpu),
        place_(place),
        dtype_(dtype),
        head_major_(head_major),
        bytes_(2 * request_bytes) {
    if (place == Place::pageable) {
      const auto buffer = std::make_shared<HostBuffer>(must(HostBuffer::allocate(bytes_)));
      memory_ = {buffer, buffer->bytes().data()};
    } else {
      memory_ = must(
          gpu.allocate(place == Place::device ? MemoryKind::device : MemoryKind::pinned, bytes_));
    }
  }

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::int64_t blocks() const { return bytes_ / kPlanes / block_bytes(); }
  [[nodiscard]] TensorView plane(std::int64_t index) const {
    return {data() + index * bytes_ / kPlanes,
            dtype_,
            place_ == Place::device ? gpu_.device() : Device{},
            {blocks(), kBlockTokens, kHeads, kHeadSize},
            {kBlockTokens * kHeads * kHeadSize, head_major_ ? kHeadSize : kHeads * kHeadSize,
             head_major_ ? kBlockTokens * kHeadSize : kHeadSize, 1}};
  }
  [[nodiscard]] Blocks draw(std::uint64_t seed) const {
    Blocks all(blocks());
    std::iota(all.begin(), all.end(), 0);
    std::ranges::shuffle(all, std::mt19937_64(seed));
    all.resize(all.size() / 2);
    return all;
  }

  // The request's bytes in `blocks`, and zeros in all others.
  void fill(const Blocks& blocks) const {
    const auto image = make_image(blocks);
    if (place_ == Place::device) return must(upload(gpu_, image.bytes(), data()));
    std::ranges::copy(image.bytes(), data());
  }
  void verify(const Blocks& blocks) const {
    const HostBuffer copy = must(HostBuffer::allocate(bytes_));
    if (place_ == Place::device) must(download(gpu_, data(), copy.bytes()));
    if (std::memcmp(make_image(blocks).bytes().data(),
                    place_ == Place::device ? copy.bytes().data() : data(), bytes_) != 0)
      throw std::runtime_error("a byte is wrong");
  }

 private:
  [[nodiscard]] std::int64_t row_bytes() const { return kHeadSize * element_bytes(dtype_); }
  [[nodiscard]] std::int64_t block_bytes() const { return kBlockTokens * kHeads * row_bytes(); }

  [[nodiscard]] HostBuffer make_image(const Blocks& used) const {
    HostBuffer image = must(HostBuffer::allocate(bytes_));
    std::uint64_t count = 0;
    for (std::int64_t index = 0; index < kPlanes; ++index) {
      for (const std::int64_t block : used) {
        for (std::int64_t row = 0; row < kBlockTokens * kHeads; ++row) {
          const std::int64_t at = head_major_ ? row % kHeads * kBlockTokens + row / kHeads : row;
          std::generate_n(
              reinterpret_cast<std::uint64_t*>(
                  &image.bytes()[(index * blocks() + block) * block_bytes() + at * row_bytes()]),
              row_bytes() / 8, [&] { return ++count * kChecksumStep; });
        }
      }
    }
    return image;
  }

  Gpu& gpu_;
  Place place_;
  DType dtype_;
  bool head_major_;
  std::int64_t bytes_;
  std::shared_ptr<std::byte> memory_;
};

inline double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// A trial only shows that a benchmark works, with few bytes and rounds.
struct Effort {
  int rounds = 15;
  std::int64_t divisor = 1;  // Of each size.
};

// Each returns its seconds for `bytes`. They take turns, and the first round only warms up.
// Prints the medians, and the least and the largest ratio, as a line of JSON.
inline void compare(Effort effort, std::int64_t bytes, const std::function<double()>& ours,
                    std::string_view other_name, const std::function<double()>& other) {
  std::array<std::vector<double>, 3> columns;
  for (int round = 0; round <= effort.rounds; ++round) {
    const double own_seconds = ours();
    const double other_seconds = other();
    if (round == 0) continue;
    columns[0].push_back(static_cast<double>(bytes) / own_seconds / 1e9);
    columns[1].push_back(static_cast<double>(bytes) / other_seconds / 1e9);
    columns[2].push_back(other_seconds / own_seconds);
  }
  for (auto& column : columns) std::ranges::sort(column);
  const int median = effort.rounds / 2;
  fmt::print(
      R"({{"gb_per_s": {:.4g}, "{}_gb_per_s": {:.4g}, "ratio": {:.3g}, "ratio_range": [{:.3g}, {:.3g}]}})"
      "\n",
      columns[0][median], other_name, columns[1][median], columns[2][median], columns[2].front(),
      columns[2].back());
  std::fflush(stdout);
}

// Each needs a process of its own, since some fork, which must come before the GPU's first use.
struct Benchmark {
  std::string name;
  std::function<void(Effort)> run;
};

std::vector<Benchmark> insert_benchmarks();
std::vector<Benchmark> hand_off_benchmarks();

}  // namespace kvlane::bench
