"""The part of PyTorch's CUDA interface that kvlane uses. The GPU check has the real one."""

from types import SimpleNamespace

import numpy as np

import stand_in


class Device(str):
    type = property(lambda self: self.partition(":")[0])


class GenericStream:
    def __init__(self, stream_id, device_index, device_type=1):
        self.stream_id, self.device_index, self.device_type = stream_id, device_index, device_type
        self.device = Device(f"cuda:{device_index}" if device_type == 1 else "cpu")


class CudaStream(GenericStream):
    def __init__(self, device_index=0, stream_id=None, device_type=1):
        if stream_id is None:
            stream_id = len(POOL)
            POOL.append(stand_in.Stream(device_index))
        super().__init__(stream_id, device_index, device_type)
        self.real = POOL[stream_id]
        self.cuda_stream = self.real.handle.value
        self.synchronize = self.real.synchronize


POOL = []


class GenericEvent:
    device = Device("cuda")

    def __init__(self, stream=None):
        self.event_id = 0 if stream is None else stream.real.record()


class CudaEvent:
    def __init__(self, stream=None):
        self.cuda_event = 0 if stream is None else stream.real.record()


class Tensor:
    dtype, is_cpu, is_cuda, _base = "torch.float32", False, True, None

    def __init__(self, shape, device=0):
        self.real = stand_in.Array(shape, device)
        self.shape, self.device = shape, Device(f"cuda:{device}")
        self.__dlpack_device__ = self.real.__dlpack_device__
        self.streams = []
        self.record_stream = self.streams.append
        self.storage = SimpleNamespace(
            _cdata=id(self.real),
            device=self.device,
            data_ptr=self.data_ptr,
            nbytes=lambda: self.real.nbytes,
        )

    def data_ptr(self):
        return self.real.address.value

    def untyped_storage(self):
        return self.storage

    def stride(self):
        return np.empty(self.shape, np.uint8).strides

    def numel(self):
        return int(np.prod(self.shape))

    def storage_offset(self):
        return 0

    def element_size(self):
        return 4

    def is_contiguous(self):
        return True

    def is_neg(self):
        return False

    def detach(self):
        return self


def make_torch():
    current = {f"cuda:{index}": CudaStream(index) for index in (0, 1)}
    current["cuda"] = current["cuda:1"]
    return SimpleNamespace(
        Tensor=Tensor,
        Stream=GenericStream,
        Event=GenericEvent,
        cuda=SimpleNamespace(
            Stream=CudaStream,
            Event=CudaEvent,
            is_initialized=lambda: True,
            current_stream=current.__getitem__,
        ),
        utils=SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=lambda t: t.real.__dlpack__())),
    )
