from typing import Any

from . import _core
from ._arguments import Blocks, to_indices, to_int, to_tables
from ._cache import Cache
from ._errors import invalid
from ._loan import Loan
from ._streams import current_stream, gpu_tensors_in, keep_for, to_after


def _share_all(
    loan: Loan, name: str, cache: object, written: bool
) -> _core.Array | list[_core.Array | None]:
    if not isinstance(cache, tuple | list):
        return loan.share(name, cache, written=written)
    return [
        None if array is None else loan.share(f"{name}[{i}]", array, written=written)
        for i, array in enumerate(cache)
    ]


def _order(after: object, src: str, dst: str) -> tuple[int, int]:
    """Between two GPUs, `after` is the destination's, and the source's stream is waited for."""
    named = to_after(after, src if dst == "cpu" else dst)
    if dst not in ("cpu", src) and (stream := current_stream(src)) is not None:
        stream.synchronize()
    return named


def _gpu_among(cache: _core.Array | list[_core.Array | None]) -> str:
    arrays = cache if isinstance(cache, list) else [cache]
    return next((x.device() for x in arrays if x is not None and x.device() != "cpu"), "cpu")


def _copy_caches(
    src: Cache,
    dst: Cache,
    indices: tuple[Blocks, Blocks],
    options: tuple[int, int, int],
    after: object,
) -> None:
    with src._loan, dst._loan:
        _core.copy_cache_blocks(
            src._core,
            dst._core,
            to_tables("src_block_indices", indices[0]),
            to_tables("dst_block_indices", indices[1]),
            *options,
            _order(after, src._device, dst._device),
        )
    for cache in (src, dst):
        keep_for(after, cache._tensors, cache._streams)


def _copy_arrays(
    src_cache: object,
    dst_cache: object,
    indices: tuple[Any, Any],
    options: tuple[int, int, int],
    after: object,
) -> None:
    loan = Loan()
    src = _share_all(loan, "src_cache", src_cache, written=False)
    dst = _share_all(loan, "dst_cache", dst_cache, written=True)
    with loan:
        _core.copy_array_blocks(
            src,
            dst,
            to_indices("src_block_indices", indices[0]),
            to_indices("dst_block_indices", indices[1]),
            *options,
            _order(after, _gpu_among(src), _gpu_among(dst)),
        )
    keep_for(after, gpu_tensors_in(src_cache) + gpu_tensors_in(dst_cache), set())


def insert_blocks_to_device(
    src_cache: object,
    dst_cache: object,
    src_block_indices: Blocks,
    dst_block_indices: Blocks,
    *,
    block_axis: int | tuple[int, int] = 0,
    threads: int = 0,
    after: object = None,
) -> None:
    """Copies block `src_block_indices[i]` onto block `dst_block_indices[i]`, as bytes.

    A cache is an array, or a tuple of arrays in which an entry may be None on both sides. An array
    that meets a tuple is read as its members stacked on axis 0. `block_axis`, or a `(src, dst)`
    pair of them, is always the members' axis. `threads=0` takes one a core, up to 8.

    Both may instead be `Cache`s, whose arrays are then all copied and needn't be shared anew. With
    several groups, each of the two lists of indices has a list for each group.

    With a GPU the copy runs in the stream `after`, or in PyTorch's current one after that event.
    Within a GPU it is only queued; otherwise it is done on return. Between two GPUs, the stream is
    the destination's, and the source's current stream is waited for too.

    Raises `kvlane.Error` before anything is written.
    """
    axes = block_axis if isinstance(block_axis, tuple | list) else (block_axis, block_axis)
    if len(axes) != 2:
        raise invalid(f"block_axis must be an int or a (src, dst) pair, not {len(axes)} values")
    indices = src_block_indices, dst_block_indices
    options = (
        to_int("block_axis", axes[0], bits=32),
        to_int("block_axis", axes[1], bits=32),
        to_int("threads", threads, bits=32),
    )
    if isinstance(src_cache, Cache) and isinstance(dst_cache, Cache):
        _copy_caches(src_cache, dst_cache, indices, options, after)
    elif isinstance(src_cache, Cache) or isinstance(dst_cache, Cache):
        raise invalid("one side is a kvlane.Cache, so the other must be one too")
    else:
        _copy_arrays(src_cache, dst_cache, indices, options, after)


def swap_out_blocks_to_host(
    src_cache: object,
    dst_cache: object,
    src_block_indices: Blocks,
    dst_block_indices: Blocks,
    *,
    block_axis: int | tuple[int, int] = 0,
    threads: int = 0,
    after: object = None,
) -> None:
    """The same copy as `insert_blocks_to_device`, under the engines' name for the way back."""
    insert_blocks_to_device(
        src_cache,
        dst_cache,
        src_block_indices,
        dst_block_indices,
        block_axis=block_axis,
        threads=threads,
        after=after,
    )
