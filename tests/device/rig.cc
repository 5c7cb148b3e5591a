#include "tests/device/rig.h"

#include <dlfcn.h>

#include <chrono>
#include <cstdlib>
#include <thread>

namespace kvlane::test {

LateGpu* late_gpu() {
  static LateGpu* const late = []() -> LateGpu* {
    if (std::getenv("KVLANE_TEST_GPU") != nullptr) return nullptr;
    auto* made = new LateGpu(0);
    Gpu::install(*made);
    return made;
  }();
  return late;
}

Gpu& gpu() { return late_gpu() != nullptr ? *late_gpu() : *must(Gpu::open({DeviceKind::cuda})); }

DeviceBytes::DeviceBytes(std::span<const std::byte> bytes, std::size_t shift, Memory memory)
    : memory_(must(gpu().allocate(memory, std::max<std::size_t>(1, shift + bytes.size())))),
      span_(memory_.get() + shift, bytes.size()) {
  write(bytes);
}

namespace {

// With the copy engine, so that no kernel under test takes part.
void transfer(std::byte* on_gpu, std::span<std::byte> on_host, bool uploads) {
  if (on_host.empty()) return;
  const auto stream = must(gpu().make_stream());
  Work work(gpu(), *stream);
  std::byte* pinned = must(work.stage(on_host.size())).host;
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

PlacedCache::PlacedCache(const CacheShape& shape, Place place, bool aligned)
    : host(shape), place_(place) {
  if (place == Place::pageable) return;
  const auto first = static_cast<std::byte*>(host.layers()[0][0].array.data) - host.memory().data();
  placed_.emplace(host.memory(), aligned ? -first & 15 : 0,
                  place == Place::pinned ? Memory::pinned : Memory::device);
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

HeldStream::HeldStream() : stream_(must(gpu().make_stream())) {
  if (late_gpu() != nullptr) {
    late_gpu()->hold(*stream_, released_);
    return;
  }
  // A function on the host, which the stream waits for.
  using Launch = int (*)(void* stream, void (*function)(void*), void* argument);
  const auto launch =
      reinterpret_cast<Launch>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchHostFunc"));
  const auto wait = [](void* released) {
    while (!*static_cast<std::atomic<bool>*>(released))
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  };
  EXPECT_EQ(launch(stream_->handle(), wait, released_.get()), 0);
}

HeldStream::~HeldStream() { finish(); }

void HeldStream::finish() {
  release();
  auto end = stream_->record();
  EXPECT_TRUE(end && (*end)->wait());
}

void HeldStream::write(std::span<const std::byte> bytes, const DeviceBytes& to) {
  must(stream_->copy(to.span().data(), sources_.emplace_back(bytes).span().data(), bytes.size()));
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
