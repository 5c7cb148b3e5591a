"""What the machine does with as many bytes in one run, unchecked."""

import ctypes
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import kvlane

from .mover import Mover
from .pools import Pools
from .workloads import Turn, Workload

CORES = min(len(os.sched_getaffinity(0)), 8)


class FlatCopy(Mover):
    """With `streaming`, by kvlane's kernel: glibc streams its stores only in very long copies."""

    flat = True

    def __init__(
        self, workload: Workload, pools: Pools, active: bool, *, threads: int, streaming: bool
    ) -> None:
        super().__init__(workload, pools, active)
        self.threads, self.streaming = threads, streaming
        self.helpers = ThreadPoolExecutor(threads)

    def connect(self, address: None) -> None:
        """There is no peer."""

    def prepare(self, turn: Turn, invitation: None) -> Callable[[], None]:
        source, target = self.pools.source[: turn.bytes], self.pools.target[: turn.bytes]
        if self.streaming:
            return lambda: kvlane.insert_blocks_to_device(
                source[None], target[None], [0], [0], threads=self.threads
            )

        def copy(part: int) -> None:
            begin, end = (turn.bytes * edge // self.threads for edge in (part, part + 1))
            ctypes.memmove(target.ctypes.data + begin, source.ctypes.data + begin, end - begin)

        def run() -> None:
            others = self.helpers.map(copy, range(1, self.threads))
            copy(0)
            list(others)

        return run

    def close(self) -> None:
        self.helpers.shutdown()


class TcpStream(Mover):
    flat = True

    def __init__(self, workload: Workload, pools: Pools, active: bool) -> None:
        super().__init__(workload, pools, active)
        self.socket = socket.socket() if active else socket.create_server(("127.0.0.1", 0))
        if not active:
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        with self.socket.accept()[0] as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := peer.recv(8, socket.MSG_WAITALL):
                peer.sendall(self.pools.source[: int.from_bytes(size)])

    def address(self) -> int:
        return int(self.socket.getsockname()[1])

    def connect(self, address: int) -> None:
        self.socket.connect(("127.0.0.1", address))

    def prepare(self, turn: Turn, invitation: None) -> Callable[[], None]:
        def run() -> None:
            self.socket.sendall(turn.bytes.to_bytes(8))
            rest = self.pools.target[: turn.bytes]
            while len(rest):
                received = self.socket.recv_into(rest, min(len(rest), 1 << 30), socket.MSG_WAITALL)
                if received == 0:
                    raise ConnectionError("the stream ended early")
                rest = rest[received:]

        return run

    def close(self) -> None:
        self.socket.close()
