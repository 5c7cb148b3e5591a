"""The buffers that SGLang registers with a back end, as planes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.utils import is_mla_backend
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from .._arguments import dtype_name
from .._cache import Plane
from .attention import describe_attention, find_modules
from .kinds import Rows, pages, rows_of
from .layers import find_layers, first_draft_layer
from .memory import view_rows
from .states import state_planes


class Buffer(NamedTuple):
    layer: int  # The model's.
    plane: Plane
    module: Any = None  # Which has the plane's scale, under that name.
    scale_name: str | None = None

    @property
    def scale(self) -> float:
        return (self.scale_name and getattr(self.module, self.scale_name, None)) or 1.0


class Part(NamedTuple):
    """Buffers that one list of rows addresses."""

    kind: StateType | None  # None for the KV.
    rows: Rows
    buffers: list[Buffer]


class _Reader:
    def __init__(self, queue: Any, args: Any, device: torch.device) -> None:
        scheduler, self._args, self._device = queue.scheduler, args, device
        self._allocator = scheduler.token_to_kv_pool_allocator
        self._storage = kv_storage_of(scheduler.req_to_token_pool, self._allocator)
        self._pool, self._draft = queue.token_to_kv_pool, queue.draft_token_to_kv_pool
        self._runner = scheduler.tp_worker.model_runner
        self._known = describe_attention(self._pool, self._runner)
        self._modules = {module.layer_id: module for module in find_modules(self._runner)}
        self._first_draft = first_draft_layer(scheduler.model_config)
        if self._draft is not None:
            runners = [runner for _, runner in scheduler.draft_worker.weight_update_runners()]
            runner = runners[0] if runners else self._runner
            self._known |= describe_attention(self._draft, runner)
            self._modules |= dict(enumerate(find_modules(runner), self._first_draft))

    def read(self, index: int | None) -> Part:
        kind = None if index is None else self._args.state_types[index]
        rows = rows_of(kind, self._storage, self._pool) if kind else pages(None, self._pool)
        if kind == StateType.MAMBA:
            planes = state_planes(self._allocator.state.pool, self._runner.model)
            return Part(kind, rows, [Buffer(*each) for each in planes])
        return Part(kind, rows, list(self._buffers(index, kind, rows)))

    def _buffers(self, index: int | None, kind: StateType | None, rows: Rows) -> Iterator[Buffer]:
        args = self._args
        lists = [args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens]
        if index is not None:
            states = args.state_data_ptrs, args.state_data_lens, args.state_item_lens
            lists = [each[index] for each in states]
        layers = find_layers(args, self._pool, self._draft, self._first_draft, index)
        # A layer that uses another's indexer has an empty buffer.
        arrays = [
            (layer, view_rows(address, size, item_bytes // rows.in_item, self._device))
            for layer, address, size, item_bytes in zip(layers, *lists, strict=True)
            if size
        ]
        count = min((len(array) for _, array in arrays), default=0)
        for layer, array in arrays:
            if (known := self._known.get(array.data_ptr())) and rows.tokens:
                plane = known.plane(array[:count], rows.tokens)
                yield Buffer(layer, plane, self._modules.get(layer), known.scale_name)
            else:
                yield Buffer(layer, self._opaque(array[:count], kind, rows))

    def _opaque(self, array: torch.Tensor, kind: StateType | None, rows: Rows) -> Plane:
        view = self._storage.view(self._storage.owner)
        words = [kind.value if kind else "kv", dtype_name(view.dtype), self._args.kv_layout]
        words += [getattr(view, "kv_cache_layout", None)]
        tag = " ".join(filter(None, words))
        if rows.is_replicated or is_mla_backend(view):
            return Plane(array.unsqueeze(1), packing=tag, kv_heads=1)
        return Plane(array, packing=tag)


def read_parts(queue: Any, args: Any, device: torch.device) -> list[Part]:
    """The KV, and then each of SGLang's states."""
    reader = _Reader(queue, args, device)
    return [reader.read(index) for index in (None, *range(len(args.state_types)))]
