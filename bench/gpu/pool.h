// What the GPU's benchmarks share: a cache of Llama-3.1-8B's shape, and timing by rounds.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "core/error.h"
#include "core/numbers.h"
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

// It has a quarter more blocks than a request.
class Pool {
 public:
  // `allocated` takes it from kvlane::allocate.
  Pool(Gpu& gpu, Place place, DType dtype, std::int64_t request_bytes, bool head_major = false,
       bool allocated = false)
      : gpu_(gpu),
        place_(place),
        dtype_(dtype),
        head_major_(head_major),
        request_blocks_(std::max<std::int64_t>(1, request_bytes / kPlanes / block_bytes())),
        bytes_(divide_up(request_blocks_ * 5, 4) * block_bytes() * kPlanes) {
    if (allocated) {
      const Allocation made = must(allocate({bytes_}, DType::uint8, gpu.device()));
      memory_ = {made.owner, static_cast<std::byte*>(made.array.data)};
    } else if (place == Place::pageable) {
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
    all.resize(request_blocks_);
    return all;
  }

  // The request's bytes in `blocks`, and zeros in all others.
  void fill(const Blocks& blocks) const {
    const auto image = must(gpu_.allocate(MemoryKind::pinned, plane_bytes()));
    for (std::int64_t index = 0; index < kPlanes; ++index) {
      draw_plane(index, blocks, image.get());
      copy_plane(data() + index * plane_bytes(), image.get());
    }
  }
  void verify(const Blocks& blocks) const {
    const auto found = must(gpu_.allocate(MemoryKind::pinned, plane_bytes()));
    std::vector<std::byte> expected(plane_bytes());
    for (std::int64_t index = 0; index < kPlanes; ++index) {
      draw_plane(index, blocks, expected.data());
      copy_plane(found.get(), data() + index * plane_bytes());
      if (std::memcmp(expected.data(), found.get(), expected.size()) != 0)
        throw std::runtime_error("a byte is wrong");
    }
  }

 private:
  [[nodiscard]] std::int64_t row_bytes() const { return kHeadSize * element_bytes(dtype_); }
  [[nodiscard]] std::int64_t block_bytes() const { return kBlockTokens * kHeads * row_bytes(); }

  [[nodiscard]] std::int64_t plane_bytes() const { return bytes_ / kPlanes; }

  void copy_plane(std::byte* to, const std::byte* from) const {
    if (place_ != Place::device) {
      std::copy_n(from, plane_bytes(), to);
      return;
    }
    const auto stream = must(gpu_.make_stream());
    must(stream->copy(to, from, plane_bytes()));
    must(stream->finish());
  }

  void draw_plane(std::int64_t index, const Blocks& used, std::byte* image) const {
    std::fill_n(image, plane_bytes(), std::byte{});
    std::uint64_t count = index * plane_bytes();
    for (const std::int64_t block : used) {
      for (std::int64_t row = 0; row < kBlockTokens * kHeads; ++row) {
        const std::int64_t at = head_major_ ? row % kHeads * kBlockTokens + row / kHeads : row;
        std::generate_n(
            reinterpret_cast<std::uint64_t*>(image + block * block_bytes() + at * row_bytes()),
            row_bytes() / 8, [&] { return ++count * kChecksumStep; });
      }
    }
  }

  Gpu& gpu_;
  Place place_;
  DType dtype_;
  bool head_major_;
  std::int64_t request_blocks_;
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
// Prints what each route asks of the stand-in driver and of the CPU.
void report_costs(Effort effort, bool fallbacks, bool json);

}  // namespace kvlane::bench
