from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, SupportsFloat, TypeAlias

from . import _core
from ._arguments import (
    to_dtype,
    to_flag,
    to_float,
    to_indices,
    to_int,
    to_list,
    to_optional_int,
    to_text,
)
from ._errors import invalid
from ._loan import Loan
from ._streams import gpu_tensors_in
from ._torch import check_readable

Scales: TypeAlias = Iterable[Iterable[SupportsFloat | Iterable[SupportsFloat]] | None] | None

_ROLES = (None, "values", "scales")  # In the order of kvlane::Role.


@dataclass(frozen=True, eq=False)
class Plane:
    """A `[block, token, head, dim]` array, with what the array itself can't say.

    `dtype` is the FP8 type that a uint8 array holds, by name or as a NumPy or PyTorch type.
    `packing` names a format inside each head that kvlane can't read; both sides must give the same.
    With it, the array may be `[block, head, dim]` or `[block, dim]`, and is copied by whole blocks.
    `kv_heads` counts this plane's heads in the whole model, if they aren't its group's. `role` is
    "values" or "scales", for a plane after an FP8 one whose shape doesn't tell which it holds.
    """

    array: object
    _: KW_ONLY
    dtype: object = None
    packing: str | None = None
    kv_heads: int | None = None
    role: Literal["values", "scales"] | None = None


@dataclass(frozen=True)
class Group:
    """Layers that share a block table, by their indices in the cache's `layers`.

    With a `window`, only a request's last so many tokens are offered and pulled. `block_size` is
    for a group in which no plane has a token axis; without it, such a group holds a state, in one
    block for each request. `kv_heads` overrides the cache's. A `chunked` window doesn't slide, but
    holds the tokens from its last multiple on. Without `dealt`, each context-parallel rank has all
    of the group's tokens. Without `skips`, a pull's `skip_tokens` don't apply to the group.
    """

    layers: Iterable[int]
    _: KW_ONLY
    window: int | None = None
    block_size: int | None = None
    kv_heads: int | None = None
    chunked: bool = False
    dealt: bool = True
    skips: bool = True


def _to_group(
    index: int, group: Group
) -> tuple[list[int], int | None, int | None, int | None, bool, bool, bool]:
    if not isinstance(group, Group):
        raise invalid(f"groups[{index}] must be a kvlane.Group, not {type(group).__name__}")
    return (
        to_indices(f"groups[{index}].layers", group.layers),
        to_optional_int("window", group.window),
        to_optional_int("block_size", group.block_size),
        to_optional_int("kv_heads", group.kv_heads),
        to_flag("chunked", group.chunked),
        to_flag("dealt", group.dealt),
        to_flag("skips", group.skips),
    )


def _to_scale(name: str, scale: Any) -> list[float]:
    """A number, or any array of them, such as `[heads, 1, 1]`."""
    check_readable(name, scale)
    value = scale.tolist() if hasattr(scale, "tolist") else scale
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [number for item in to_list(name, value) for number in _to_scale(name, item)]
    return [to_float(name, value)]


def _to_scales(scales: Scales) -> list[list[list[float]]]:
    return [
        []
        if layer is None
        else [_to_scale(f"a scale of layer {i}", x) for x in to_list(f"scales[{i}]", layer)]
        for i, layer in enumerate([] if scales is None else to_list("scales", scales))
    ]


def _to_planes(index: int, layer: object) -> list[Plane]:
    if not isinstance(layer, tuple | list):
        raise invalid(f"layer {index} must be a tuple of planes, such as (k, v) or (latent,)")
    return [item if isinstance(item, Plane) else Plane(item) for item in layer]


def _to_role(role: str | None) -> int:
    if role is not None and to_text("role", role) not in _ROLES:
        raise invalid(f'role is {role!r:.64}, but must be "values" or "scales"')
    return _ROLES.index(role)


def _share_layer(
    loan: Loan, index: int, planes: list[Plane]
) -> list[tuple[_core.Array, str | None, str, int | None, int]]:
    return [
        (
            loan.share(f"layer {index}, plane {i}", plane.array, written=True),
            None if plane.dtype is None else to_dtype("dtype", plane.dtype),
            "" if plane.packing is None else to_text("packing", plane.packing),
            to_optional_int("kv_heads", plane.kv_heads),
            _to_role(plane.role),
        )
        for i, plane in enumerate(planes)
    ]


class Cache:
    """One rank's paged KV cache. It shares the arrays' memory, and keeps them alive.

    `layers` is `[(k, v), ...]` or `[(latent,), ...]`, of `[block, token, head, dim]` arrays with
    any strides, or of `Plane`s. `model` is any label that both sides agree on. `kv_heads` counts
    the whole model's; by default all are here. `first_layer` and `total_layers` place a pipeline
    stage. `scales` is `[(k_scale, v_scale), ...]`, where real = stored * scale; each is a number
    or has one for each of this rank's heads. `groups` is for hybrid models. Under context
    parallelism, token t is on the rank `(t // cp_interleave) % cp_size`, whose blocks hold only
    its own tokens.
    """

    def __init__(
        self,
        layers: Iterable[Sequence[object]],
        model: str = "",
        *,
        kv_heads: int | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
        scales: Scales = None,
        groups: Iterable[Group] | None = None,
        cp_rank: int = 0,
        cp_size: int = 1,
        cp_interleave: int = 1,
    ) -> None:
        # An array here would be a mistake, and far too large to turn into a list.
        if hasattr(layers, "tolist"):
            raise invalid("layers must be a list of tuples of planes, not one array")
        self._loan = Loan("make a new Cache and a new Agent")
        planes = [_to_planes(*item) for item in enumerate(to_list("layers", layers))]
        shared = [_share_layer(self._loan, *item) for item in enumerate(planes)]
        self._core = _core.Cache.create(
            shared,
            to_text("model", model),
            to_optional_int("kv_heads", kv_heads),
            to_int("tp_rank", tp_rank),
            to_int("tp_size", tp_size),
            to_int("first_layer", first_layer),
            to_optional_int("total_layers", total_layers),
            _to_scales(scales),
            [
                _to_group(*item)
                for item in enumerate([] if groups is None else to_list("groups", groups))
            ],
            to_int("cp_rank", cp_rank),
            to_int("cp_size", cp_size),
            to_int("cp_interleave", cp_interleave),
        )
        self._device = shared[0][0][0].device()
        self._tensors = gpu_tensors_in([plane.array for layer in planes for plane in layer])
        self._streams: set[int] = set()  # That PyTorch knows to use those.

    def set_scales(self, scales: Scales) -> None:
        """For offers and pulls from now on; those in flight keep theirs."""
        self._core.set_scales(_to_scales(scales))

    @property
    def num_blocks(self) -> int:
        return self._core.num_blocks()

    @property
    def block_size(self) -> int:
        """In tokens; 0 for a state. Like `num_blocks`, it is that of the first layer's group."""
        return self._core.block_size()
