from collections.abc import Sequence
from typing import TypeAlias, final

from ._errors import Error

_Arrays: TypeAlias = Array | Sequence[Array | None]

def version() -> str: ...

@final
class Array:
    def __init__(self, source: object, dtype: str | None) -> None: ...

def insert_blocks_to_device(
    src: _Arrays,
    dst: _Arrays,
    src_indices: Sequence[int],
    dst_indices: Sequence[int],
    src_axis: int,
    dst_axis: int,
    threads: int,
    /,
) -> None: ...

@final
class Cache:
    @staticmethod
    def create(
        layers: Sequence[Sequence[tuple[Array, str | None, str]]],
        model: str,
        kv_heads: int | None,
        tp_rank: int,
        tp_size: int,
        first_layer: int,
        total_layers: int | None,
        scales: Sequence[Sequence[float]],
    ) -> Cache: ...
    def num_blocks(self) -> int: ...
    def block_size(self) -> int: ...

@final
class Handle:
    def kind(self) -> int: ...
    def id(self) -> int: ...
    def request_id(self) -> str: ...
    def done(self) -> bool: ...
    def cancel(self, wait: bool, /) -> None: ...
    def wait_for(self, seconds: float, /) -> None: ...
    def error(self) -> Error | None: ...
    def ticket(self) -> str: ...
    def bytes(self) -> int: ...
    def transport(self) -> str: ...

@final
class Agent:
    @staticmethod
    def create(
        cache: Cache,
        listen: str,
        advertise: str,
        transport: str,
        shared_memory: bool,
        lease_seconds: float,
        peer_timeout_seconds: float,
        staging_bytes: int,
        /,
    ) -> Agent: ...
    def address(self) -> str: ...
    def offer(
        self,
        request_id: str,
        blocks: Sequence[int],
        num_tokens: int,
        readers: int,
        weights_version: str,
        /,
    ) -> Handle: ...
    def hold(self, tickets: Sequence[str], timeout_seconds: float, /) -> Handle: ...
    def pull(
        self,
        tickets: Sequence[str],
        blocks: Sequence[int],
        num_tokens: int,
        skip_tokens: int,
        weights_version: str,
        timeout_seconds: float,
        /,
    ) -> Handle: ...
    def poll(self) -> list[Handle]: ...
    def stats(self) -> tuple[int, int, int]: ...
    def close(self) -> None: ...
