from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import SupportsFloat

from . import _core
from ._arguments import to_float, to_int, to_list, to_text
from ._arrays import dtype_name, share
from ._errors import invalid


@dataclass(frozen=True, eq=False)
class Plane:
    """A `[block, token, head, dim]` array, with what the array itself can't say.

    `dtype` is the FP8 type that a uint8 array holds, by name or as a NumPy or PyTorch type.
    `packing` names a format inside each head that kvlane can't read; both sides must give the same.
    """

    array: object
    _: KW_ONLY
    dtype: object = None
    packing: str | None = None


def _share_layer(index: int, layer: object) -> list[tuple[_core.Array, str | None, str]]:
    if not isinstance(layer, tuple | list):
        raise invalid(f"layer {index} must be a tuple of planes, such as (k, v) or (latent,)")
    planes = [item if isinstance(item, Plane) else Plane(item) for item in layer]
    return [
        (
            share(f"layer {index}, plane {i}", plane.array),
            None if plane.dtype is None else to_text("dtype", dtype_name(plane.dtype)),
            "" if plane.packing is None else to_text("packing", plane.packing),
        )
        for i, plane in enumerate(planes)
    ]


class Cache:
    """One rank's paged KV cache. It shares the arrays' memory, and keeps them alive.

    `layers` is `[(k, v), ...]` or `[(latent,), ...]`, of `[block, token, head, dim]` arrays with
    any strides, or of `Plane`s. `model` is any label that both sides agree on. `kv_heads` counts
    the whole model's; by default all are here. `first_layer` and `total_layers` place a pipeline
    stage. `scales` is `[(k_scale, v_scale), ...]`, where real = stored * scale.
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
        scales: Iterable[Iterable[SupportsFloat]] | None = None,
    ) -> None:
        # An array here would be a mistake, and far too large to turn into a list.
        if hasattr(layers, "tolist"):
            raise invalid("layers must be a list of tuples of planes, not one array")
        self._core = _core.Cache.create(
            [_share_layer(i, layer) for i, layer in enumerate(to_list("layers", layers))],
            to_text("model", model),
            None if kv_heads is None else to_int("kv_heads", kv_heads),
            to_int("tp_rank", tp_rank),
            to_int("tp_size", tp_size),
            to_int("first_layer", first_layer),
            None if total_layers is None else to_int("total_layers", total_layers),
            [
                [to_float(f"a scale of layer {i}", x) for x in to_list(f"scales[{i}]", layer)]
                for i, layer in enumerate([] if scales is None else to_list("scales", scales))
            ],
        )

    @property
    def num_blocks(self) -> int:
        return self._core.num_blocks()

    @property
    def block_size(self) -> int:
        """In tokens."""
        return self._core.block_size()
