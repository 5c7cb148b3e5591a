"""Arrays, streams and events on the stand-in driver, as another library would make them."""

import contextlib
import ctypes
import functools
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np

from support import ROOT

LIBRARY = ROOT / "build/tests/stand_in/libcuda.so.1"


@functools.cache
def load():
    """From then on, kvlane finds it under the driver's name."""
    library = ctypes.CDLL(str(LIBRARY))
    library.stand_in_calls.restype = c_int64
    assert library.cuInit(0) == 0
    return library


def call(function, *arguments, device=0):
    context = c_void_p()
    assert load().cuDevicePrimaryCtxRetain(byref(context), device) == 0
    assert load().cuCtxPushCurrent_v2(context) == 0
    status = getattr(load(), function)(*arguments)
    assert load().cuCtxPopCurrent_v2(None) == 0
    assert status == 0, (function, status)


def make(function, *arguments, device=0):
    handle = c_void_p()
    call(function, byref(handle), *arguments, device=device)
    return handle


@contextlib.contextmanager
def counting(function):
    counts = []
    before = load().stand_in_calls(function.encode())
    yield counts
    counts.append(load().stand_in_calls(function.encode()) - before)


class Stream:
    def __init__(self, device=0):
        self.index = device
        self.handle = make("cuStreamCreateWithPriority", 1, 0, device=device)

    def __cuda_stream__(self):
        return 0, self.handle.value

    def record(self):
        event = make("cuEventCreate", 0, device=self.index)
        call("cuEventRecord", event, self.handle, device=self.index)
        return event.value

    def synchronize(self):
        call("cuStreamSynchronize", self.handle, device=self.index)


def pinned(values):
    address = make("cuMemHostAlloc", c_size_t(values.nbytes), 0).value
    array = np.frombuffer((c_uint8 * values.nbytes).from_address(address), values.dtype)
    array[:] = values.ravel()
    return array.reshape(values.shape)


class ManagedTensor(ctypes.Structure):
    """DLPack's, without a deleter."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p * 2),
    )


class Array:
    """Of float32. Its memory is never freed."""

    def __init__(self, shape, device=0):
        self.shape, self.index = tuple(shape), device
        self.nbytes = 4 * int(np.prod(shape))
        self.address = make("cuMemAlloc_v2", c_size_t(self.nbytes), device=device)
        self.claimed = (2, device)
        self._exports = []
        self.write(np.zeros(shape, np.float32)).synchronize()

    def __dlpack_device__(self):
        return self.claimed

    def __dlpack__(self, **options):
        shape = (c_int64 * len(self.shape))(*self.shape)
        tensor = ManagedTensor(self.address, self.claimed, len(self.shape), 2, 32, 1, shape)
        self._exports.append(tensor)
        new = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(byref(tensor), b"dltensor", None)

    def _copy(self, dst, src, stream):
        stream = stream or Stream(self.index)
        call("cuMemcpyAsync", dst, src, c_size_t(self.nbytes), stream.handle, device=self.index)
        return stream

    def write(self, values, stream=None):
        """It is only queued, and runs when someone waits for the stream."""
        return self._copy(self.address, c_void_p(pinned(values).ctypes.data), stream)

    def read(self, stream=None):
        values = pinned(np.zeros(self.shape, np.float32))
        self._copy(c_void_p(values.ctypes.data), self.address, stream).synchronize()
        return values
