// The CPU reads one band while the GPU uploads and quantizes those before it.
#include <algorithm>
#include <array>
#include <functional>

#include "core/error.h"
#include "core/float_format.h"
#include "device/work.h"
#include "weights/load/band_writer.h"

namespace kvlane::weights {
namespace {

constexpr std::int64_t kLeastBandBytes = 512 << 10;
constexpr std::int64_t kMostBandBytes = 16 << 20;
constexpr std::size_t kBandsInFlight = 3;

class GpuBandWriter final : public BandWriter {
 public:
  GpuBandWriter(Gpu& gpu, int threads) : gpu_(gpu), threads_(threads) {}

  Result<> copy(const Source& slice, const StoredMember& to,
                std::optional<Scaling> scaling) override {
    const auto store = [&](Work& work, const Band& band) {
      return work.launch(cuda::Store{band.matrix, 0, band.matrix.rows, 0, band.matrix.columns,
                                     to.destination_of(band.rows.first),
                                     slice.dtype() != to.dtype(), scaling.value_or(Scaling{})});
    };
    return for_each_band(slice, std::nullopt, store, [&](std::int64_t, float amax) {
      return scaling ? Result<>() : check_fits(slice, amax, to.dtype());
    });
  }

  Result<float> amax(const Source& matrix) override {
    float largest = 0;
    KVLANE_TRY(for_each_band(matrix, std::nullopt, {}, [&](std::int64_t, float amax) {
      largest = std::max(largest, amax);
      return check_finite(matrix, amax);
    }));
    return largest;
  }

  Result<> copy_stored(const Source& source, std::byte* to) override {
    const std::int64_t element = element_bytes(source.dtype());
    const auto store = [&](Work& work, const Band& band) {
      return work.copy(to + band.rows.first * element, band.matrix.data, band.rows.count * element);
    };
    return for_each_band(source.flattened(), std::nullopt, store,
                         [&](std::int64_t, float amax) { return check_finite(source, amax); });
  }

 private:
  struct Band {
    Range rows;
    cuda::Band matrix{};
    std::span<float> amax{};  // Of its cells, on the GPU.
  };
  using Visit = std::function<Result<>(Work&, const Band&)>;
  using Found = std::function<Result<>(std::int64_t cell, float amax)>;

  Result<> quantize_cover(const Source& covered, Cover& cover, const StoredMember& to) override {
    const Scheme& scheme = *to.module().format.scheme;
    const Range held{to.member().held.first - cover.rows.first, to.member().held.count};
    const Range columns = to.module().held_columns;
    const auto store = [&](Work& work, const Band& band) -> Result<> {
      KVLANE_ASSIGN(const Scratch scratch, work.scratch(band.amax.size() * sizeof(Scaling)));
      auto* scalings = reinterpret_cast<Scaling*>(scratch.device);
      KVLANE_TRY(
          work.launch(cuda::FindScalings{band.amax.data(), scalings, narrow(std::ssize(band.amax)),
                                         scheme.granularity, scheme.power_of_two}));
      const std::int64_t first = std::max(band.rows.first, held.first);
      return work.launch(cuda::Store{band.matrix,
                                     narrow(first - band.rows.first),
                                     narrow(std::min(band.rows.end(), held.end()) - first),
                                     narrow(columns.first - cover.columns.first),
                                     narrow(columns.count),
                                     to.destination_of(first - held.first),
                                     true,
                                     {},
                                     scalings});
    };
    return for_each_band(covered, cover.scales.block, store, [&](std::int64_t cell, float amax) {
      cover.scales.values[cell] = scale_under(scheme, amax);
      return check_finite(covered, amax);
    });
  }

  static std::uint32_t narrow(std::int64_t count) { return static_cast<std::uint32_t>(count); }

  // Brings each band to the GPU, where `visit` finds it with its cells' amax. Those then come back
  // to `found`. Without a `cell`, a band is one; only then may the source be a vector.
  Result<> for_each_band(const Source& source, std::optional<Block> cell, const Visit& visit,
                         const Found& found) {
    const std::int64_t rows = source.length(0);
    if (source.bytes() == 0) return {};
    std::array<Stream*, kBandsInFlight> streams{};
    for (std::size_t i = 0; i < kBandsInFlight; ++i) {
      if (!streams_[i]) {
        KVLANE_ASSIGN(streams_[i], gpu_.make_stream());
      }
      streams[i] = streams_[i].get();
    }
    const std::int64_t multiple = cell ? cell->rows : 1;
    const std::int64_t wanted = std::clamp(source.bytes() / 4, kLeastBandBytes, kMostBandBytes);
    const std::int64_t band_rows =
        std::max(multiple, wanted / (source.bytes() / rows) / multiple * multiple);
    KVLANE_TRY(check_range(source.label() + ": on a GPU, the bytes in one row of blocks",
                           source.bytes() / rows * std::min(rows, band_rows), 0,
                           cuda::kMaxBlockBytes));
    return overlap(gpu_, streams, divide_up(rows, band_rows), [&](Work& work, std::int64_t band) {
      const std::int64_t row = band * band_rows;
      return begin(work, source, {row, std::min(band_rows, rows - row)}, cell, visit, found);
    });
  }

  Result<FinishStep> begin(Work& work, const Source& source, Range rows, std::optional<Block> cell,
                           const Visit& visit, const Found& found) {
    KVLANE_ASSIGN(const std::byte* data, bring(work, source.narrow(0, rows)));
    const Shape shape =
        source.shape().size() == 1 ? Shape{1, rows.count} : Shape{rows.count, source.length(1)};
    const Block block = cell.value_or(Block{shape[0], shape[1]});
    const std::int64_t across = divide_up(shape[1], block.columns);
    const std::size_t cells = divide_up(shape[0], block.rows) * across;
    KVLANE_ASSIGN(const Scratch results, work.scratch(cells * sizeof(float)));
    const auto format = float_format(source.dtype());
    const Band band{rows,
                    {data, format.value_or(FloatFormat{}), narrow(shape[0]), narrow(shape[1]),
                     cuda::Divisor(block.rows), cuda::Divisor(std::min(block.columns, shape[1])),
                     narrow(across)},
                    {reinterpret_cast<float*>(results.device), cells}};
    KVLANE_TRY(work.zero(results.device, band.amax.size_bytes()));
    if (format) KVLANE_TRY(work.launch(cuda::Amax(band.matrix, band.amax.data())));
    if (visit) KVLANE_TRY(visit(work, band));
    KVLANE_TRY(work.copy(results.host, results.device, band.amax.size_bytes()));
    const std::int64_t first_cell = rows.first / block.rows * across;
    const std::span on_host(reinterpret_cast<const float*>(results.host), cells);
    return FinishStep([&found, first_cell, on_host]() -> Result<> {
      for (std::int64_t next = first_cell; const float largest : on_host)
        KVLANE_TRY(found(next++, largest));
      return {};
    });
  }

  // Dense, on the GPU. What is there already never touches the host.
  Result<const std::byte*> bring(Work& work, const Source& band) {
    if (band.gpu() == &gpu_ && band.walk().tile.depth == 0) return band.walk().base;
    KVLANE_ASSIGN(const Scratch scratch, work.scratch(band.bytes()));
    if (band.gpu() == &gpu_) {
      const Walk walk = band.walk();
      cuda::Moves moves;
      moves.copy_dense(Direction::gather, {&walk, 1}, 0,
                       {scratch.device, static_cast<std::size_t>(band.bytes())});
      KVLANE_TRY(work.run(moves));
      return scratch.device;
    }
    KVLANE_TRY(band.read_in_parallel(scratch.host, threads_));
    KVLANE_TRY(work.copy(scratch.device, scratch.host, band.bytes()));
    return scratch.device;
  }

  Gpu& gpu_;
  int threads_;
  std::array<std::unique_ptr<Stream>, kBandsInFlight> streams_;
};

}  // namespace

std::unique_ptr<BandWriter> make_gpu_band_writer(Gpu& gpu, int threads) {
  return std::make_unique<GpuBandWriter>(gpu, threads);
}

}  // namespace kvlane::weights
