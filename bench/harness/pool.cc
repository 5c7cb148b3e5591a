#include "bench/harness/pool.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "core/error.h"
#include "core/float_format.h"
#include "kvlane/allocation.h"
#include "memory/host_buffer.h"

namespace kvlane::harness {
namespace {

constexpr std::byte kPoison{0xA5};
constexpr float kFp8Scale = 0.0123F;

// By a search for the nearest value, and so independent of the kernels. The pattern has no NaN.
std::vector<std::byte> make_fp8_table() {
  constexpr FloatFormat kFp8 = *float_format(DType::float8_e4m3fn);
  std::vector<std::byte> table(1 << 16);
  for (std::uint32_t code = 0; code < table.size(); ++code) {
    const double wanted = std::abs(float_format(DType::bfloat16)->value(code) / kFp8Scale);
    const auto distance = [&](std::uint32_t to) {
      return std::pair(std::abs(kFp8.value(to) - wanted), to % 2);
    };
    std::uint32_t nearest = 0;
    while (nearest < kFp8.largest && distance(nearest + 1) < distance(nearest)) ++nearest;
    table[code] = static_cast<std::byte>(nearest | (code >> 8 & kFp8.sign()));
  }
  return table;
}

// SplitMix64, so that no two words of the pool are related. As bfloat16, the values are of an
// ordinary size.
void write_pattern(std::int64_t plane, std::int64_t block, std::span<std::byte> out) {
  const auto word = [&](std::size_t index) {
    std::uint64_t x = ((static_cast<std::uint64_t>(plane) << 51) +
                       (static_cast<std::uint64_t>(block) << 26) + index + 1) *
                      0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return ((x ^ x >> 31) & 0x83FF83FF83FF83FF) | 0x3C003C003C003C00;
  };
  const std::size_t words = out.size() / 8;
  for (std::size_t i = 0; i < words; ++i) {
    const std::uint64_t value = word(i);
    std::memcpy(&out[i * 8], &value, 8);
  }
  const std::uint64_t last = word(words);
  std::memcpy(out.data() + words * 8, &last, out.size() % 8);
}

}  // namespace

std::vector<std::int64_t> Workload::block_table(std::uint64_t seed) const {
  std::vector<std::int64_t> table(pool_blocks());
  std::iota(table.begin(), table.end(), 0);
  std::shuffle(table.begin(), table.end(), std::mt19937_64(seed));
  table.resize(blocks());
  return table;
}

// The system would grant the mappings, and kill a process once they are filled.
Result<> Workload::check_fits() const {
  const double needed = 7.0 * static_cast<double>(blocks() * block_size) *
                        static_cast<double>(geometry.layers * geometry.planes) *
                        static_cast<double>(geometry.row_bytes());
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (needed <= 0.8 * memory) return {};
  return fail(ErrorKind::exhausted,
              "the pools for {} tokens take {:.1f} GB, and this machine has {:.1f}; ask for fewer",
              tokens, needed / 1e9, memory / 1e9);
}

Result<Pool> Pool::allocate(const Workload& workload, const Form& form) {
  KVLANE_TRY(workload.check_fits());
  Pool pool(workload, form);
  Geometry& own = pool.workload_.geometry;
  own.kv_heads /= form.tp_size;
  if (form.fp8) own.dtype = DType::float8_e4m3fn;
  const std::int64_t bytes = pool.workload_.pool_bytes();
  if (form.mappable) {
    KVLANE_ASSIGN(const Allocation allocation, kvlane::allocate({bytes}, DType::uint8));
    pool.bytes_ = std::span(static_cast<std::byte*>(allocation.array.data), bytes);
    pool.owner_ = allocation.owner;
  } else {
    KVLANE_ASSIGN(HostBuffer buffer, HostBuffer::allocate(bytes));
    pool.bytes_ = buffer.bytes();
    pool.owner_ = std::make_shared<HostBuffer>(std::move(buffer));
  }
  return pool;
}

std::int64_t Pool::planes() const { return workload_.geometry.layers * workload_.geometry.planes; }

std::span<std::byte> Pool::block(std::int64_t plane, std::int64_t index) const {
  const std::int64_t run_bytes = workload_.run_bytes();
  return bytes().subspan((plane * workload_.pool_blocks() + index) * run_bytes, run_bytes);
}

TensorView Pool::array(std::int64_t plane) const {
  const Geometry& geometry = workload_.geometry;
  return {.data = block(plane, 0).data(),
          .dtype = geometry.dtype,
          .shape = {workload_.pool_blocks(), workload_.block_size, geometry.kv_heads,
                    geometry.head_size}};
}

TensorTuple Pool::arrays() const {
  TensorTuple arrays;
  for (std::int64_t plane = 0; plane < planes(); ++plane) arrays.emplace_back(array(plane));
  return arrays;
}

Result<Cache> Pool::cache() const {
  std::vector<Layer> layers(workload_.geometry.layers);
  for (std::int64_t plane = 0; plane < planes(); ++plane) {
    layers[plane / workload_.geometry.planes].push_back({array(plane)});
  }
  const std::vector<Scale> scales(workload_.geometry.planes, form_.fp8 ? kFp8Scale : 1);
  return Cache::create(layers, {.model = "synthetic",
                                .kv_heads = workload_.geometry.kv_heads * form_.tp_size,
                                .tp_rank = form_.tp_rank,
                                .tp_size = form_.tp_size,
                                .scales = Scales(layers.size(), scales)});
}

void Pool::fill() {
  for (std::int64_t plane = 0; plane < planes(); ++plane) {
    for (std::int64_t index = 0; index < workload_.pool_blocks(); ++index) {
      write_pattern(plane, index, block(plane, index));
    }
  }
}

void Pool::poison() { std::ranges::fill(bytes(), kPoison); }

void Pool::poison_block(std::int64_t index) {
  for (std::int64_t plane = 0; plane < planes(); ++plane)
    std::ranges::fill(block(plane, index), kPoison);
}

void Pool::expect(std::int64_t plane, std::int64_t block, std::span<std::byte> out,
                  std::vector<std::byte>& source) const {
  if (form_ == Form{}) return write_pattern(plane, block, out);
  static const std::vector<std::byte> to_fp8 = make_fp8_table();
  const std::int64_t widening = form_.fp8 ? 2 : 1;
  source.resize(out.size() * widening * form_.tp_size);
  write_pattern(plane, block, source);
  const std::int64_t row = workload_.geometry.row_bytes();
  for (std::int64_t at = 0; at < std::ssize(out); at += row) {
    const std::byte* from = &source[(at * form_.tp_size + form_.tp_rank * row) * widening];
    if (!form_.fp8) std::memcpy(&out[at], from, row);
    for (std::int64_t i = 0; form_.fp8 && i < row; ++i) {
      out[at + i] =
          to_fp8[std::to_integer<int>(from[2 * i]) | std::to_integer<int>(from[2 * i + 1]) << 8];
    }
  }
}

Result<> Pool::verify(std::span<const std::int64_t> src_blocks,
                      std::span<const std::int64_t> dst_blocks) const {
  std::vector<std::int64_t> position(workload_.pool_blocks(), -1);
  for (std::int64_t i = 0; i < std::ssize(dst_blocks); ++i) position[dst_blocks[i]] = i;
  for (std::int64_t index = 0; const std::int64_t i : position) {
    KVLANE_TRY(
        i < 0 ? verify_block(0, index, 0)
              : verify_block(src_blocks[i], index, workload_.tokens - i * workload_.block_size));
    ++index;
  }
  return {};
}

Result<> Pool::verify_block(std::int64_t src_block, std::int64_t dst_block,
                            std::int64_t tokens) const {
  std::vector<std::byte> expected(workload_.run_bytes(), kPoison);
  const auto written = std::span(expected).first(std::min(workload_.block_size, tokens) *
                                                 workload_.geometry.row_bytes());
  std::vector<std::byte> scratch;
  for (std::int64_t plane = 0; plane < planes(); ++plane) {
    if (tokens != 0) expect(plane, src_block, written, scratch);
    if (std::memcmp(expected.data(), block(plane, dst_block).data(), expected.size()) != 0)
      return fail(ErrorKind::corrupt, "wrong bytes in block {} of plane {}", dst_block, plane);
  }
  return {};
}

}  // namespace kvlane::harness
