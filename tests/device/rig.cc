#include "tests/device/rig.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdlib>

// NOLINTNEXTLINE(modernize-avoid-c-arrays): bin2c defines it so
extern "C" unsigned long long hold_fatbin[];

namespace kvlane::test {
namespace {

// What holds need is made once, since making it may wait for a hold.
struct Holds {
  static constexpr std::size_t kMost = 256;

  Holds() {
    const auto visit = must(Gpu::visit(&gpu()));
    CUmodule module = nullptr;
    EXPECT_EQ(DRIVER(cuModuleLoadData)(&module, hold_fatbin), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuModuleGetFunction)(&kernel, module, "kvlane_hold"), CUDA_SUCCESS);
    std::array<Scratch, 4> tables;  // Of block copies.
    for (Scratch& table : tables) table = must(gpu().take_scratch(1, /*may_wait=*/false));
    for (const Scratch& table : tables) gpu().give_back(table, nullptr);
  }
  static Holds& get() {
    static auto* const holds = new Holds;
    return *holds;
  }

  CUfunction kernel = nullptr;
  std::shared_ptr<std::byte> flags =
      must(gpu().allocate(MemoryKind::pinned, kMost * sizeof(Hold::Flags)));
  std::size_t made = 0;
};

}  // namespace

void* find_in_driver(const char* symbol) {
  void* found = dlsym(load_driver(), symbol);
  if (found == nullptr) throw std::runtime_error(dlerror());
  return found;
}

Gpu& gpu() {
  load_driver();
  return *must(Gpu::open({DeviceKind::cuda}));
}

DeviceBytes::DeviceBytes(std::span<const std::byte> bytes, std::size_t shift, MemoryKind memory)
    : memory_(must(gpu().allocate(memory, std::max<std::size_t>(1, shift + bytes.size())))),
      span_(memory_.get() + shift, bytes.size()) {
  write(bytes);
}

namespace {

// With the driver's own copy, so that no kernel under test takes part.
void transfer(std::byte* on_gpu, std::span<std::byte> on_host, bool uploads) {
  if (on_host.empty()) return;
  const auto stream = must(gpu().make_stream());
  Work work(gpu(), *stream);
  std::byte* pinned = must(work.scratch(on_host.size())).host;
  if (uploads) std::ranges::copy(on_host, pinned);
  must(work.copy(uploads ? on_gpu : pinned, uploads ? pinned : on_gpu, on_host.size()));
  must(work.wait());
  if (!uploads) std::copy_n(pinned, on_host.size(), on_host.begin());
}

}  // namespace

void DeviceBytes::write(std::span<const std::byte> bytes) const {
  transfer(span_.data(), {const_cast<std::byte*>(bytes.data()), bytes.size()}, /*uploads=*/true);
}

Bytes DeviceBytes::read() const {
  Bytes bytes(span_.size());
  transfer(span_.data(), bytes, /*uploads=*/false);
  return bytes;
}

Reservation::Reservation(std::size_t granules, std::initializer_list<int> mapped) {
  const auto visit = must(Gpu::visit(&gpu()));
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr base = 0;
  EXPECT_EQ(
      DRIVER(cuMemGetAllocationGranularity)(&granule, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      CUDA_SUCCESS);
  EXPECT_EQ(DRIVER(cuMemAddressReserve)(&base, granules * granule, 0, 0, 0), CUDA_SUCCESS);
  for (const int at : mapped) {
    CUmemGenericAllocationHandle handle = 0;
    EXPECT_EQ(DRIVER(cuMemCreate)(&handle, granule, &kind, 0), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuMemMap)(base + at * granule, granule, 0, handle, 0), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuMemSetAccess)(base + at * granule, granule, &access, 1), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuMemRelease)(handle), CUDA_SUCCESS);
  }
  data = std::bit_cast<std::byte*>(base);
}

PlacedCache::PlacedCache(const CacheShape& shape, Place place, bool aligned)
    : host(shape), place_(place) {
  if (place == Place::pageable) return;
  const auto first = static_cast<std::byte*>(host.layers()[0][0].array.data) - host.memory().data();
  placed_.emplace(host.memory(), aligned ? -first & 15 : 0,
                  place == Place::pinned ? MemoryKind::pinned : MemoryKind::device);
}

std::vector<Layer> PlacedCache::layers() {
  std::vector<Layer> layers = host.layers();
  for (Layer& layer : layers) {
    for (Plane& plane : layer) {
      if (placed_)
        plane.array.data =
            &placed_->span()[static_cast<std::byte*>(plane.array.data) - host.memory().data()];
      if (place_ == Place::device) plane.array.device = gpu().device();
    }
  }
  return layers;
}

void PlacedCache::upload() {
  if (placed_) placed_->write(host.memory());
}

TestCache& PlacedCache::download() {
  if (placed_) std::ranges::copy(placed_->read(), host.memory().begin());
  return host;
}

HeldStream::HeldStream(std::span<const std::byte> bytes, const DeviceBytes* to)
    : stream_(must(gpu().make_ordinary_stream())) {
  if (to != nullptr) source_.emplace(bytes);
  Holds& holds = Holds::get();
  flags_ = new (holds.flags.get() + holds.made++ % Holds::kMost * sizeof *flags_) Hold::Flags;
  // The stand-in is slow, most of all under a sanitizer.
  Hold hold{flags_, (on_stand_in() ? 60 : 5) * std::uint64_t{1'000'000'000}};
  void* argument = &hold;
  const auto visit = must(Gpu::visit(&gpu()));
  EXPECT_EQ(DRIVER(cuLaunchKernel)(holds.kernel, 1, 1, 1, 1, 1, 1, 0,
                                   static_cast<CUstream>(stream_->handle()), &argument, nullptr),
            CUDA_SUCCESS);
  if (to != nullptr) must(stream_->copy(to->span().data(), source_->span().data(), bytes.size()));
}

HeldStream::~HeldStream() {
  finish();
  if (!expired()) return;
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  EXPECT_STREQ(queues, "1") << "something has waited for a stream that it doesn't come after";
  std::puts(R"({"held_up_by_another_stream": true})");
}

bool HeldStream::expired() const { return std::atomic_ref(flags_->expired) != 0; }

void HeldStream::release() { std::atomic_ref(flags_->released) = 1; }

void HeldStream::finish() {
  release();
  EXPECT_TRUE(stream_->finish());
}

After HeldStream::after(bool as_event) {
  if (!as_event) return {.stream = stream_->handle()};
  event_ = must(stream_->record());
  return {.event = event_->handle()};
}

CacheShape random_shape(std::mt19937_64& random) {
  constexpr std::array kDTypes{DType::float32,        DType::float16,     DType::bfloat16,
                               DType::float8_e4m3fn,  DType::float8_e5m2, DType::float8_e4m3fnuz,
                               DType::float8_e5m2fnuz};
  CacheShape shape{
      .layers = between(1, 3, random),
      .planes = between(1, 2, random),
      .blocks = 12,
      .block_size = between(1, 8, random),
      .kv_heads = 2 * between(1, 3, random),
      .head_size = random() % 2 == 0 ? 16 * between(1, 4, random) : between(1, 40, random),
      .dtype = kDTypes.at(random() % kDTypes.size())};
  if (random() % 3 != 0) shape.shuffle_layout(random);
  return shape;
}

}  // namespace kvlane::test
