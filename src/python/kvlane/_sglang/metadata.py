"""The row that goes with each request's KV: its first token, log-probabilities and the like.

SGLang keeps it in a dozen arrays on the host, and a cache is on one device. So the row travels as
one plane beside the KV, and is copied to and from those arrays.
"""

from typing import Any

import torch

from .._cache import Plane
from .memory import view_rows

_NO_HIDDEN_STATE_BYTES = 64  # What a server without a draft model keeps in its place.


class Metadata:
    def __init__(self, buffers: Any, device: torch.device, has_drafts: bool) -> None:
        self._arrays = []
        for address, size, row_bytes in zip(*buffers.get_buf_infos(), strict=True):
            array = view_rows(address, size, row_bytes, buffers.output_ids.device)
            if address == buffers.output_hidden_states.data_ptr() and not has_drafts:
                array = array[:, :_NO_HIDDEN_STATE_BYTES]
            # SGLang's checksum holds only if both caches are alike, and kvlane has its own.
            if buffers.kv_checksum is None or address != buffers.kv_checksum.data_ptr():
                self._arrays.append(array)
        self._sizes = [array.shape[1] for array in self._arrays]
        shape = len(self._arrays[0]), 1, sum(self._sizes)
        self._rows = torch.zeros(shape, dtype=torch.uint8, device=device)
        # SGLang's own stream may be waiting for a forward pass.
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream()

    def plane(self, is_used: bool) -> Plane:
        tag = f"SGLang's metadata, in arrays of {self._sizes} bytes"
        return Plane(self._rows if is_used else self._rows[:1].clone(), packing=tag, kv_heads=1)

    def pack(self, row: int) -> None:
        with self._streams.stream(self._stream):
            self._rows[row, 0].copy_(torch.cat([array[row] for array in self._arrays]))

    def unpack(self, row: int) -> None:
        with self._streams.stream(self._stream):
            parts = self._rows[row, 0].cpu().split(self._sizes)
            for array, part in zip(self._arrays, parts, strict=True):
                array[row].copy_(part)
