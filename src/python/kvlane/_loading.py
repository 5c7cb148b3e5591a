from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from . import _core
from ._arguments import Path, to_callable, to_dtype, to_int, to_path, to_text, to_texts
from ._errors import invalid
from ._loan import LayerLoans
from ._shard import Progress, Shard
from ._streams import current_stream, to_device

if TYPE_CHECKING:
    from typing_extensions import Unpack

Allocate: TypeAlias = Callable[[str, str, tuple[int, ...]], object]


class Options(TypedDict, total=False):
    tp_rank: int | None
    tp_size: int | None
    ep_rank: int | None
    ep_size: int | None
    quantization: str | None
    ignore: Iterable[str] | None
    execution: str | None
    layout: str | None
    compute_capability: int | tuple[int, int] | None
    fp8_dtype: object
    device: object
    version: str | None
    threads: int | None


@dataclass(frozen=True)
class ModelInfo:
    """What `inspect_model` finds. The three sizes are for one rank."""

    model_type: str
    layers: int
    dtype: str
    dialect: str
    schemes: list[str]
    kv_scales: bool
    unquantized: list[str]
    tp_sizes: list[int]
    weight_bytes: int
    kv_bytes_per_token: int
    fp8_kv_bytes_per_token: int


def _to_capability(name: str, value: Any) -> int:
    if isinstance(value, tuple) and len(value) == 2:  # As torch.cuda.get_device_capability() is.
        value = to_int(name, value[0]) * 10 + to_int(name, value[1])
    return to_int(f"{name}, as 86 or (8, 6),", value, bits=32)


# Each option's check, and what None stands for.
_OPTIONS: dict[str, tuple[Callable[[str, Any], object], object]] = {
    "tp_rank": (to_int, None),
    "tp_size": (to_int, None),
    "ep_rank": (to_int, None),
    "ep_size": (to_int, None),
    "quantization": (to_text, ""),
    "ignore": (to_texts, ()),
    "execution": (to_text, "auto"),
    "layout": (to_text, "auto"),
    "compute_capability": (_to_capability, None),
    "fp8_dtype": (to_dtype, None),
    "device": (lambda name, value: to_text(name, to_device(value)), None),
    "version": (to_text, None),
    "threads": (lambda name, value: to_int(name, value, bits=32), 0),
}


def _checked(options: Options) -> dict[str, object]:
    for name in options.keys() - _OPTIONS.keys():
        raise invalid(f"there is no option {name!r}; there are {', '.join(_OPTIONS)}")
    return {
        name: default if (value := options.get(name)) is None else check(name, value)
        for name, (check, default) in _OPTIONS.items()
    }


def _make_shard(
    make: Callable[..., _core.Shard],
    path: bytes,
    options: Options,
    allocate: Allocate | None,
    progress: Progress | None,
) -> Shard:
    given, loans, lent = to_callable("allocate", allocate), LayerLoans(), ExitStack()

    def shared(name: str, dtype: str, shape: list[int]) -> _core.Array:
        assert given is not None
        loan = loans.of(name)
        lent.enter_context(loan)
        array = loan.share(f"allocate({name!r})", given(name, dtype, tuple(shape)), written=True)
        # It may still be being filled, or be in use by the tensor that had its memory before.
        if (stream := current_stream(array.device())) is not None:
            stream.synchronize()
        return array

    with lent:
        shard = make(path, _checked(options), None if given is None else shared, progress)
        loans.check()
    return Shard(shard, loans)


def load_shard(
    folder: Path,
    *,
    allocate: Allocate | None = None,
    progress: Progress | None = None,
    **options: "Unpack[Options]",
) -> Shard:
    """Loads one rank's shard from a Hugging Face folder, or from a file that `Shard.save` wrote.

    `tp_rank` of `tp_size` and `ep_rank` of `ep_size` default to 0 of 1, or to a shard file's own.
    `quantization` is "fp8_tensor", "fp8_channel", "fp8_block" or "mxfp8"; or "fp8", for the
    config's own scheme or else "fp8_channel". By default the shard is as the checkpoint is.
    `allocate(name, dtype, shape)` returns an array for a tensor to live in.
    `progress(module, done, total)` is called as each module completes. docs/weights.md has every
    option.
    """
    path, progress = to_path("folder", folder), to_callable("progress", progress)
    return _make_shard(_core.load_shard, path, options, allocate, progress)


def create_shard(
    folder: Path, *, allocate: Allocate | None = None, **options: "Unpack[Options]"
) -> Shard:
    """Makes a shard for an update to fill. Of the folder, it needs only config.json."""
    path = to_path("folder", folder)
    return _make_shard(_core.create_shard, path, options, allocate, None)


def inspect_model(folder: Path, **options: "Unpack[Options]") -> ModelInfo:
    """Describes the shard that `create_shard` would make, without allocating it."""
    return ModelInfo(*_core.inspect_model(to_path("folder", folder), _checked(options)))


def quantize_model(
    folder: Path,
    out: Path,
    *,
    quantization: str,
    ignore: Iterable[str] | None = None,
    progress: Progress | None = None,
    threads: int | None = None,
) -> None:
    """Writes an unquantized checkpoint as an FP8 checkpoint that other engines load too.

    Its values are those that `load_shard` gives with the same options. `out` must be a new or empty
    folder, and ends up whole or as it was. `progress(tensor, done, total)` is called after each
    tensor.
    """
    options = _checked({"quantization": quantization, "ignore": ignore, "threads": threads})
    progress = to_callable("progress", progress)
    _core.quantize_model(to_path("folder", folder), to_path("out", out), options, progress)
