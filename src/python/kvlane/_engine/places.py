"""Where a tensor belongs in a model, whatever a trainer or a checkpoint calls it.

The weight loader's tables say so for its families. Any other model must use the usual names, or
else the same names on both sides.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import _core
from .._errors import Error

_MEMBERS = {
    "q_proj": ("qkv_proj", 0),
    "k_proj": ("qkv_proj", 1),
    "v_proj": ("qkv_proj", 2),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
_SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PREFIXES = re.compile(r"((model|language_model|transformer|backbone)\.)*")
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_STACK = re.compile(r"(.*\.experts\.(?:gate_up|gate|up|down)_proj)(?:\.weight)?")
_CONSTANT = re.compile(
    r".*[._]((input|activation|output|[qkv]|kv|prob)_scale(_ub)?|zero_point|_amax"
    r"|inv_freq|(cos|sin)_cached)|(.*\.)?h\.\d+\.attn\.(masked_)?bias"
)


class Place(NamedTuple):
    tensor: str  # That of the module, with all members that engines fuse.
    member: int  # The first of those that it holds.
    expert: int | None
    is_stack: bool  # Of all experts.
    rows: Sequence[int] = ()  # Those of each member that it holds, if they are known.


def plain_name(name: str) -> str:
    words = _PREFIXES.sub("", name, count=1).split(".")
    return ".".join(_SYNONYMS.get(word, word) for word in words)


def _find_usual(name: str, axes: int) -> Place:
    name = plain_name(name)
    stack, expert = _STACK.fullmatch(name) if axes == 3 else None, _EXPERT.search(name)
    words, member = (f"{stack[1]}.weight" if stack else _EXPERT.sub("", name)).split("."), 0
    if axes and len(words) > 1 and words[-2] in _MEMBERS:
        words[-2], member = _MEMBERS[words[-2]]
    return Place(".".join(words), member, int(expert[1]) if expert else None, stack is not None)


class Places:
    def __init__(self, folder: Path) -> None:
        self._tables: _core.Places | None = None
        with contextlib.suppress(Error):  # The loader doesn't read this model.
            self._tables = _core.Places.read(os.fsencode(folder))

    def find(self, name: str, shape: tuple[int, ...]) -> Place:
        known = self._tables and self._tables.find(name)
        place = Place(*known) if known else None
        # A stack of another shape is left for the comparison of the two sides to refuse.
        if place is None or (place.is_stack and len(shape) != 3):
            return _find_usual(name, len(shape))
        return place

    def is_constant(self, name: str) -> bool:
        """A calibrated scale, a cache that some checkpoints store, or what the model never uses."""
        return bool(_CONSTANT.fullmatch(name) or (self._tables and self._tables.is_unused(name)))
