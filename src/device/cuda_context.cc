#include "device/cuda_context.h"

namespace kvlane {
namespace {

class CudaEvent final : public Event {
 public:
  CudaEvent(const CudaContext& context, CUevent event, bool owned)
      : context_(context), event_(event), owned_(owned) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    if (owned_) context_.clean_up([&] { return KVLANE_CUDA(cuEventDestroy, event_); });
  }

  Result<bool> done() override {
    return context_.enter([&]() -> Result<bool> {
      const CUresult status = Driver::get()->cuEventQuery(event_);
      if (status == CUDA_ERROR_NOT_READY) return false;
      KVLANE_TRY(Driver::get()->check(status, "cuEventQuery"));
      return true;
    });
  }
  Result<> wait() override {
    return context_.enter([&] { return KVLANE_CUDA(cuEventSynchronize, event_); });
  }
  void* handle() override { return event_; }

 private:
  const CudaContext& context_;
  CUevent event_;
  bool owned_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(const CudaContext& context, CUstream stream, bool owned)
      : context_(context), stream_(stream), owned_(owned) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override {
    if (owned_) context_.clean_up([&] { return KVLANE_CUDA(cuStreamDestroy, stream_); });
  }

  Result<> copy(std::byte* dst, const std::byte* src, std::size_t bytes) override {
    return context_.enter([&] {
      return KVLANE_CUDA(cuMemcpyAsync, address_of(dst), address_of(src), bytes, stream_);
    });
  }

  Result<> zero(std::byte* dst, std::size_t bytes) override {
    return context_.enter(
        [&] { return KVLANE_CUDA(cuMemsetD8Async, address_of(dst), 0, bytes, stream_); });
  }

  Result<> launch(const cuda::Kernel& kernel, std::uint32_t blocks) override {
    void* argument = std::visit(
        [](const auto& k) { return const_cast<void*>(static_cast<const void*>(&k)); }, kernel);
    return context_.enter([&] {
      return KVLANE_CUDA(cuLaunchKernel, context_.kernels[kernel.index()], blocks, 1, 1,
                         cuda::kThreads, 1, 1, 0, stream_, &argument, nullptr);
    });
  }

  Result<> wait_for(void* event) override {
    return context_.enter(
        [&] { return KVLANE_CUDA(cuStreamWaitEvent, stream_, static_cast<CUevent>(event), 0); });
  }

  Result<SharedEvent> record() override {
    return context_.enter([&]() -> Result<SharedEvent> {
      CUevent handle = nullptr;
      KVLANE_TRY(KVLANE_CUDA(cuEventCreate, &handle, CU_EVENT_DISABLE_TIMING));
      SharedEvent event = std::make_shared<CudaEvent>(context_, handle, /*owned=*/true);
      KVLANE_TRY(KVLANE_CUDA(cuEventRecord, handle, stream_));
      return event;
    });
  }

  Result<> record(Event& event) override {
    return context_.enter(
        [&] { return KVLANE_CUDA(cuEventRecord, static_cast<CUevent>(event.handle()), stream_); });
  }

  Result<> finish() override {
    return context_.enter([&] { return KVLANE_CUDA(cuStreamSynchronize, stream_); });
  }

  void* handle() override { return stream_; }

 private:
  const CudaContext& context_;
  CUstream stream_;
  bool owned_;
};

}  // namespace

SharedEvent wrap_event(const CudaContext& context, CUevent event, bool owned) {
  return std::make_shared<CudaEvent>(context, event, owned);
}

std::unique_ptr<Stream> wrap_stream(const CudaContext& context, CUstream stream, bool owned) {
  return std::make_unique<CudaStream>(context, stream, owned);
}

}  // namespace kvlane
