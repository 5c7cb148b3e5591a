"""The best that plain TCP sockets do with as many bytes in one run, unchecked."""

import ctypes
import fcntl
import itertools
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .mover import Mover
from .pools import POISON, Pools
from .workloads import MIB, Array, Turn, Workload

_CORES = sorted(os.sched_getaffinity(0))
_ANY_CORE = -1
_REQUEST = struct.Struct("qqq?")  # The first byte, their count, a core, and whether to lend pages.
_TRIAL_BYTES = 64 * MIB
_libc = ctypes.CDLL(None, use_errno=True)


class Setup(NamedTuple):
    streams: int
    buffer_bytes: int  # 0 leaves them to the kernel.
    cores_apart: int | None  # From a stream's sender to its receiver. None pins neither.
    lends_pages: bool  # To the kernel, which then sends without a copy.

    def core(self, stream: int, receives: bool) -> int:
        if self.cores_apart is None:
            return _ANY_CORE
        return _CORES[(stream + receives * self.cores_apart) % len(_CORES)]


SETUPS = [
    Setup(*each)
    for each in itertools.product(
        sorted({1, 2, min(len(_CORES), 8)}), (0, 128 << 10, MIB), (None, 0, 1), (False, True)
    )
]


def _run_on(core: int) -> None:
    os.sched_setaffinity(0, _CORES if core == _ANY_CORE else [core])


def _lend(source: Array, peer: socket.socket) -> None:
    outlet, inlet = os.pipe()
    fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, MIB)
    while len(source):
        piece = (ctypes.c_size_t * 2)(source.ctypes.data, min(len(source), MIB))
        lent = _libc.vmsplice(inlet, piece, 1, 0)
        if lent < 0:
            raise OSError(ctypes.get_errno(), "vmsplice failed")
        source = source[lent:]
        while lent:
            lent -= os.splice(outlet, peer.fileno(), lent)
    os.close(outlet)
    os.close(inlet)


def _size_buffers(end: socket.socket, size: int) -> None:
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF) if size else ():
        end.setsockopt(socket.SOL_SOCKET, option, size)


class Sockets(Mover):
    """It tries every set-up when it connects, and then keeps to the fastest."""

    flat = True

    def __init__(self, workload: Workload, pools: Pools, active: bool) -> None:
        super().__init__(workload, pools, active)
        self.sockets: dict[Setup, list[socket.socket]] = {}
        self.receivers = ThreadPoolExecutor(max(setup.streams for setup in SETUPS))
        self.setup = SETUPS[0]
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                peer = self.listener.accept()[0]
            except OSError:  # It has been closed.
                return
            threading.Thread(target=self._serve, args=(peer,), daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        with peer:
            _size_buffers(peer, int.from_bytes(peer.recv(8, socket.MSG_WAITALL)))
            while request := peer.recv(_REQUEST.size, socket.MSG_WAITALL):
                first, count, core, lends_pages = _REQUEST.unpack(request)
                _run_on(core)
                if lends_pages:
                    _lend(self.pools.source[first : first + count], peer)
                else:
                    peer.sendall(self.pools.source[first : first + count])

    def address(self) -> int:
        return int(self.listener.getsockname()[1])

    def connect(self, address: int) -> None:
        setups = SETUPS[:1] if self.workload.first_contact else SETUPS
        for setup in setups:
            self.sockets[setup] = [socket.socket() for _ in range(setup.streams)]
            for end in self.sockets[setup]:
                _size_buffers(end, setup.buffer_bytes)
                end.connect(("127.0.0.1", address))
                end.sendall(setup.buffer_bytes.to_bytes(8))
        size = min(self.workload.bytes, _TRIAL_BYTES)
        while len(setups) > 1:
            setups = sorted(setups, key=lambda setup: self._time(setup, size))[: len(setups) // 2]
            self.pools.target[:size] = POISON
        self.setup = setups[0]

    def _time(self, setup: Setup, size: int) -> float:
        start = time.perf_counter()
        self._move(setup, size)
        return time.perf_counter() - start

    def _move(self, setup: Setup, size: int) -> None:
        def receive(stream: int) -> None:
            end = self.sockets[setup][stream]
            first, last = (size * edge // setup.streams for edge in (stream, stream + 1))
            _run_on(setup.core(stream, receives=True))
            core = setup.core(stream, receives=False)
            end.sendall(_REQUEST.pack(first, last - first, core, setup.lends_pages))
            rest = self.pools.target[first:last]
            while len(rest):
                received = end.recv_into(rest, min(len(rest), 1 << 30), socket.MSG_WAITALL)
                if received == 0:
                    raise ConnectionError("the stream ended early")
                rest = rest[received:]

        list(self.receivers.map(receive, range(setup.streams)))

    def prepare(self, turn: Turn, invitation: None) -> Callable[[], None]:
        return lambda: self._move(self.setup, turn.bytes)

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        for end in (self.listener, *itertools.chain(*self.sockets.values())):
            end.close()
        self.receivers.shutdown()
