"""One rank's pools, described to kvlane."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.utils import dsa_tail_slot_rows
from sglang.srt.runtime_context import get_disagg, get_parallel

from .._cache import Cache, Group
from .._engine.commands import Tables
from .._engine.stages import place_stage
from .buffers import Buffer, Part, read_parts
from .kinds import Rows
from .layers import UNKNOWN, first_draft_layer
from .metadata import Metadata
from .settings import Settings, unsupported

_ANY_PROMPT = 1 << 29  # A block of so many tokens holds one.
_MOST_PLANES = 8  # In one of kvlane's layers.
# SGLang gives row 0 of a pool to no request, and has a batch's padding written there.
_PADDING = 0


def _is_own(layer: int, end: int) -> bool:
    """Whether this stage hands off the buffers of that layer, if it takes those before `end`."""
    parallel = get_parallel()
    if layer < UNKNOWN:
        return layer < end
    if parallel.pp_size > 1 and (layer == UNKNOWN or get_disagg().disaggregation_mode == "decode"):
        raise unsupported("--pp-size above 1 here, since a part of this cache belongs to no layer")
    return bool(parallel.pp_rank == parallel.pp_size - 1)  # Each stage has the same copy.


def _metadata_parts(metadata: Metadata, layers: list[int]) -> list[Part]:
    """Each of decode's stages needs the row, and may begin at any layer.

    So prefill has the row in every layer. Decode takes it in its first, and gives the others a
    window that is always empty.
    """
    used = len(layers) if get_disagg().disaggregation_mode == "prefill" else 1
    buffers = [Buffer(layer, metadata.plane(i < used)) for i, layer in enumerate(layers)]
    last_token = Rows(_ANY_PROMPT, window=1)
    no_token = last_token._replace(chunked=True)
    return [Part(None, last_token, buffers[:used]), Part(None, no_token, buffers[used:])]


def _to_table(part: Part, listed: Any, num_tokens: int) -> list[int]:
    if part.kind == StateType.DSA_TAIL:
        listed = dsa_tail_slot_rows(listed)[0]
    table: list[int] = np.asarray(listed).reshape(-1).tolist()
    length = 1 if part.rows.tokens is None else -(-num_tokens // part.rows.tokens)
    return [_PADDING] * (length - len(table)) + table


class Pool:
    def __init__(self, queue: Any, args: Any, settings: Settings) -> None:
        device = torch.empty(0, device=queue.token_to_kv_pool.device).device
        self.is_on_gpu = device.type != "cpu"
        self.page_size: int = args.page_size
        self.metadata = Metadata(queue.metadata_buffers, device, settings.drafts)
        self._parts = read_parts(queue, args, device)
        end = UNKNOWN if settings.drafts else first_draft_layer(queue.scheduler.model_config)
        for part in self._parts:
            part.buffers[:] = [each for each in part.buffers if _is_own(each.layer, end)]
        layers = sorted({buffer.layer for part in self._parts for buffer in part.buffers})
        self._groups = [*self._parts, *_metadata_parts(self.metadata, layers)]
        self._layers, members = self._arrange()
        self._scales = self._read_scales()
        first_layer, total_layers = place_stage(len(self._layers), get_parallel().pp_group)
        self.cache = Cache(
            [[buffer.plane for buffer in layer] for layer in self._layers],
            settings.model,
            tp_rank=get_parallel().attn_tp_rank,
            tp_size=get_parallel().attn_tp_size,
            first_layer=first_layer,
            total_layers=total_layers,
            scales=self._scales,
            groups=[
                Group(
                    members[index],
                    window=rows.window,
                    block_size=rows.tokens,
                    chunked=rows.chunked,
                    skips=rows.skips,
                )
                for index, (_, rows, _) in enumerate(self._groups)
            ],
        )

    def _arrange(self) -> tuple[list[list[Buffer]], dict[int, list[int]]]:
        """kvlane's layers, in an order that no staging changes, and those of each group.

        The metadata comes first, since decode's first rank then takes it from prefill's first,
        which alone sees all of a request's output.
        """
        found: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for index, part in enumerate(self._groups):
            for buffer in part.buffers:
                found[buffer.layer, -index].append(buffer)
        layers: list[list[Buffer]] = []
        members: dict[int, list[int]] = defaultdict(list)
        for (_, index), buffers in sorted(found.items()):
            for first in range(0, len(buffers), _MOST_PLANES):
                members[-index].append(len(layers))
                layers.append(buffers[first : first + _MOST_PLANES])
        return layers, members

    def _read_scales(self) -> list[list[float]]:
        return [[buffer.scale for buffer in layer] for layer in self._layers]

    def follow_scales(self) -> None:
        if (scales := self._read_scales()) != self._scales:
            self.cache.set_scales(scales)
            self._scales = scales

    def blocks(self, tables: Tables) -> list[list[int]]:
        return [tables.get(index, []) for index in range(len(self._groups))]

    def whole_tables(self, num_tokens: int, pages: Any, states: Sequence[Any], row: int) -> Tables:
        """Where SGLang lists no row for a token, the tables have the padding's."""
        lists = zip(self._groups, [pages, *states, row, ()], strict=True)
        return {i: _to_table(part, listed, num_tokens) for i, (part, listed) in enumerate(lists)}

    def padding_tables(self) -> Tables:
        """For one token."""
        return {index: [_PADDING] for index in range(len(self._groups))}

    def early_tables(self, pages: list[int]) -> Tables:
        return {index: pages for index, part in enumerate(self._parts) if part.rows.follows_pages}

    def most_early(self, num_tokens: int) -> int:
        """The tokens that can go before the last chunk, which first names a window's rows."""
        widest = max(part.rows.window or 1 for part in self._parts)
        return (num_tokens - widest) // self.page_size * self.page_size
