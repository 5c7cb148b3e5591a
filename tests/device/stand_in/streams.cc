// Streams, events and captures. A capture records nothing, and only tells whether it was spoiled.
#include <bit>
#include <utility>

#include "tests/device/stand_in/machine.h"

namespace kvlane::test::stand_in {
namespace {

constexpr std::int64_t kQueriesUntilDone = 3;

// The objects of a kind, by their handles.
template <class Handle, class Object>
CUresult add(std::map<Handle, std::unique_ptr<Object>>& all, Handle* handle, int device) {
  // Handles are never used twice, so that a stale one is refused.
  static std::uintptr_t last = 1 << 20;
  *handle = std::bit_cast<Handle>(last += 16);
  all[*handle] = std::make_unique<Object>(Object{device});
  return CUDA_SUCCESS;
}

using EventCall = std::function<CUresult(Machine&, Event&)>;

CUresult on_event(std::string_view function, Needs needs, CUevent handle, const EventCall& body) {
  return call(function, needs, [&](Machine& machine, int) {
    const auto found = machine.events.find(handle);
    return found == machine.events.end() ? CUDA_ERROR_INVALID_HANDLE
                                         : body(machine, *found->second);
  });
}

CUresult on_stream(std::string_view function, Needs needs, CUstream handle,
                   const std::function<CUresult(Machine&, Stream&)>& body) {
  return call(function, needs, [&](Machine& machine, int) {
    Stream* stream = machine.find(handle);
    return stream == nullptr ? CUDA_ERROR_INVALID_HANDLE : body(machine, *stream);
  });
}

CUresult spoil(Capture& capture, CUresult error) {
  capture.spoiled = true;
  return error;
}

// By value, since the handle may be destroyed meanwhile.
CUresult finish(Machine& machine, std::shared_ptr<Queue> queue, std::uint64_t position) {
  machine.wait_until([&, kept = std::move(queue)] { return machine.run_to(*kept, position); });
  return CUDA_SUCCESS;
}

}  // namespace

bool Queue::run_to(std::uint64_t position) {
  for (; ran < position; ++ran, operations.pop_front()) {
    if (!operations.front()()) return false;
  }
  return true;
}

bool Machine::run_to(Queue& queue, std::uint64_t position) {
  if (queue.ran >= position) return true;
  if (frozen) return false;
  open_memory(true);
  const bool done = queue.run_to(position);
  open_memory(false);
  return done;
}

Stream* Machine::find(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD)
    return &legacy_streams.at(Caller::get().contexts.back());
  const auto found = streams.find(handle);
  return found == streams.end() ? nullptr : found->second.get();
}

CUresult Machine::submit(CUstream handle, std::function<bool()> operation) {
  Stream* stream = find(handle);
  if (stream == nullptr || stream->device != Caller::get().contexts.back())
    return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture)
    return stream->capture->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  stream->queue->operations.push_back(std::move(operation));
  used_queues.insert(stream->queue);
  return CUDA_SUCCESS;
}

CUresult Machine::allow_unsafe_call() {
  const CUstreamCaptureMode mode = Caller::get().mode;
  CUresult allowed = CUDA_SUCCESS;
  for (const auto& capture : captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                                   capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (forbids) allowed = spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return allowed;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has another style
extern "C" {

// Streams that wait for the legacy stream are left out.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  return call(__func__, Needs::context, [&](Machine& machine, int device) {
    if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_NOT_SUPPORTED;
    return add(machine.streams, stream, device);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call(__func__, Needs::context, [&](Machine& machine, int) {
    return machine.streams.erase(stream) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return on_stream(__func__, Needs::safety, handle, [&](Machine& machine, Stream& stream) {
    if (stream.capture) return spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return finish(machine, stream.queue, stream.queue->end());
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned /*flags*/) {
  return on_event(__func__, Needs::context, handle, [&](Machine& machine, Event& event) {
    if (event.capture) return spoil(*event.capture, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    return machine.submit(stream, [queue = event.queue, position = event.position] {
      return queue->run_to(position);
    });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call(__func__, Needs::context,
              [&](Machine& machine, int device) { return add(machine.events, event, device); });
}

CUresult cuEventDestroy(CUevent handle) {
  return on_event(__func__, Needs::context, handle, [&](Machine& machine, Event&) {
    machine.events.erase(handle);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent handle, CUstream in) {
  return on_event(__func__, Needs::context, handle, [&](Machine& machine, Event& event) {
    const Stream* stream = machine.find(in);
    if (stream == nullptr || stream->device != event.device) return CUDA_ERROR_INVALID_HANDLE;
    if (const CUresult planted = machine.plant_fault()) return planted;
    event = {event.device, stream->queue, stream->queue->end(), 0, stream->capture};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent handle) {
  return on_event(__func__, Needs::safety, handle, [&](Machine& machine, Event& event) {
    if (event.capture) return spoil(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
    const bool done =
        event.queue->ran >= event.position ||
        (++event.asked > kQueriesUntilDone && machine.run_to(*event.queue, event.position));
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return on_event(__func__, Needs::safety, handle, [&](Machine& machine, Event& event) {
    if (event.capture) return spoil(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
    return finish(machine, event.queue, event.position);
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, Needs::init, [&](Machine&, int) {
    std::swap(*mode, Caller::get().mode);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return on_stream(__func__, Needs::context, handle, [&](Machine& machine, Stream& stream) {
    if (stream.capture || !machine.streams.contains(handle)) return CUDA_ERROR_ILLEGAL_STATE;
    stream.capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id()});
    machine.captures.insert(stream.capture);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return on_stream(__func__, Needs::context, handle, [&](Machine& machine, Stream& stream) {
    const auto capture = std::exchange(stream.capture, nullptr);
    if (machine.captures.erase(capture) == 0) return CUDA_ERROR_ILLEGAL_STATE;
    *graph = nullptr;
    return capture->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return on_stream(__func__, Needs::context, handle, [&](Machine&, Stream& stream) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream.capture)
      *status = stream.capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvlane::test::stand_in
