"""A trainer's offers, read as the tensors of the served checkpoint.

with WeightReader(agent, version, tickets, rank=rank, ranks=ranks) as reader:
    incoming = Incoming(Checkpoint(folder), reader)  # Refuses what doesn't fit.
    model.load_weights(incoming.whole_tensors())
"""

import importlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy

from .._errors import Error
from .._reading import Box, Quantization, WeightReader
from .checkpoint import E8M0, FP8, Checkpoint, Form, Shape, block_of, grid_of
from .matching import Part, Rows, match
from .places import plain_name

BATCH_BYTES = 256 << 20

_COMPARED_ROWS = 64
_USUAL_BLOCK_ROWS = 128
_WIDE = ("float32", "float16", "bfloat16")
_TABLES = ("int64", "bool")  # No offer can have them.
_LAYER = re.compile(r"layers\.(\d+)\.")

Empty: TypeAlias = Callable[[Shape, str], Any]
Region: TypeAlias = tuple[Shape, Any]  # A corner in a served tensor, and the array for that box.
_Share: TypeAlias = tuple[Part, Shape, Any]  # The same, in one part of a tensor.


def torch_empty(shape: Shape, dtype: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")


class _Scales(NamedTuple):
    name: str
    quantization: Quantization
    block: tuple[int, int]  # What a stored scale covers.
    grid: Shape  # [experts, down, across]
    transposed: bool

    def fill(self, grid: Any, rows: Rows, at: Shape, cells: Any) -> None:
        """With the scales of a box whose corner lies `at` those rows."""
        down, across = block_of(self.quantization, *rows.shape)
        first = (rows.first + at[0] // down * down) // self.block[0]
        end = -(-(rows.first + rows.shape[0]) // self.block[0])
        cells = cells.repeat(max(down // self.block[0], 1), 0)[: end - first]
        view = grid[rows.expert or 0, first:, at[1] // across :]
        view[: cells.shape[0], : cells.shape[1]] = cells


def _in_layers_order(name: str) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in name.split(".")]


class Incoming:
    """`empty(shape, dtype)` makes an array on the host, by default PyTorch's."""

    def __init__(
        self, checkpoint: Checkpoint, reader: WeightReader, empty: Empty = torch_empty
    ) -> None:
        self._checkpoint, self._reader, self._empty = checkpoint, reader, empty
        served, offered = (
            {name: form for name, form in forms.items() if not self._is_for_drafter(name)}
            for forms in (checkpoint.forms, reader.tensors)
        )
        # Of what no optimizer changes, the checkpoint's own serves unless the trainer has some.
        is_constant = checkpoint.places.is_constant
        constants = {
            plain_name(x) for x, (dtype, _) in served.items() if is_constant(x) or dtype in _TABLES
        }
        offered = {
            x: y for x, y in offered.items() if not is_constant(x) or plain_name(x) in constants
        }
        constants -= set(map(plain_name, offered))
        self._kept = {
            name: checkpoint.read(name) for name in served if plain_name(name) in constants
        }
        made = set(self._kept)
        if not any(dtype == FP8 for dtype, _ in offered.values()):
            made |= {checkpoint.scale_of(x) for x, (dtype, _) in served.items() if dtype == FP8}
        wanted = {name: form for name, form in served.items() if name not in made}

        # By served tensor, and then by its expert if it is a stack.
        self._parts: dict[str, dict[int | None, list[Part]]] = {
            x: defaultdict(list) for x in wanted
        }
        self._modules: dict[Part, list[Part]] = {}
        self._scales: dict[str, _Scales] = {}
        for module in match(wanted, offered, checkpoint, self._look_alike):
            for part in module:
                self._parts[part.served.tensor][part.served.expert].append(part)
                self._modules[part] = module
                self._check(part, made)

        # What the engine's loader gets. An FP8 weight's scales follow it.
        self.forms: dict[str, Form] = {}
        for name in sorted((*wanted, *self._kept), key=_in_layers_order):
            self.forms[name] = served[name]
            if (scale := self.scale_of(name)) is not None:
                # Rounded to 16 bits, as some files have them, they would not fit the codes.
                dtype, shape = served[scale]
                self.forms[scale] = dtype if dtype in E8M0 else "float32", shape

    def _is_for_drafter(self, name: str) -> bool:
        config, plain = self._checkpoint.config, plain_name(name)
        layer = _LAYER.match(plain)
        if layer is None or (past := int(layer[1]) - config.get("num_hidden_layers", math.inf)) < 0:
            return plain.startswith("mtp.")
        is_announced = past < (config.get("num_nextn_predict_layers") or 0)
        return is_announced or self._checkpoint.places.is_constant(name)

    def _look_alike(self, *names: str) -> bool:
        """By their first rows, which tell a head that was trained apart from a tied one."""
        shape, other = (self._reader.tensors[name][1] for name in names)
        if shape != other or not shape:
            return False
        rows = numpy.empty((2, min(shape[0], _COMPARED_ROWS), *shape[1:]), "float32")
        self._reader.read([Box(x, (0,) * len(shape), rows[i]) for i, x in enumerate(names)])
        return bool((rows[0] == rows[1]).all())

    def _check(self, part: Part, made: set[str]) -> None:
        name, source = part.served.tensor, part.offered.tensor
        dtype, their_dtype = self._checkpoint.forms[name][0], self._reader.tensors[source][0]
        if dtype == their_dtype or (dtype in _WIDE and their_dtype in _WIDE):
            return
        is_matrix = len(part.served.shape) == 2 and dtype == FP8 and their_dtype in _WIDE
        if not is_matrix or self._checkpoint.scale_of(name) not in made:
            raise Error(
                "mismatch",
                f"{source!r} is offered as {their_dtype}, which kvlane can't convert to the served "
                f"checkpoint's {dtype}",
            )
        if name not in self._scales:
            self._scales[name] = self._plan_scales(name, part)
        scales = self._scales[name]
        if scales.quantization.granularity != "tensor" and part.served.first % scales.block[0]:
            raise Error("unsupported", f"{source!r} begins within a block of the served {name!r}")

    def _plan_scales(self, name: str, part: Part) -> _Scales:
        shape = self._checkpoint.forms[name][1]
        size = shape[:-3:-1] if part.served.transposed else shape[-2:]
        scheme = self._checkpoint.quantization_of(name, *size)
        block, grid = block_of(scheme, *size), (math.prod(shape[:-2]), *grid_of(scheme, *size))
        # Where members begin within the usual blocks, `quantize_model` repeats their scales.
        starts = (each.served.first for each in self._modules[part])
        if scheme.granularity == "block" and block[0] == math.gcd(_USUAL_BLOCK_ROWS, *starts):
            scheme = Quantization("block", (_USUAL_BLOCK_ROWS, block[1]), scheme.power_of_two)
        return _Scales(self._checkpoint.scale_of(name), scheme, block, grid, part.served.transposed)

    def scale_of(self, name: str) -> str | None:
        """The tensor that `read` makes beside that one."""
        return self._scales[name].name if name in self._scales else None

    @property
    def weights(self) -> list[str]:
        """The tensors of `forms` that `read` takes. The others are scales, or are kept."""
        return [name for name in self.forms if name in self._parts]

    def _cut(self, name: str, corner: Shape, out: Any) -> Iterator[_Share]:
        """The parts that a region meets, each with its share, and that share's corner in it."""
        parts = self._parts[name]
        if None in parts:
            matrices = [(parts[None], out)]
        else:
            matrices = [(parts[corner[0] + i], out[i]) for i in range(out.shape[0])]
            corner = corner[1:]
        for in_matrix, matrix in matrices:
            at = corner
            if in_matrix[0].served.transposed:
                at, matrix = corner[::-1], matrix.swapaxes(0, 1)
            if not at:
                yield in_matrix[0], at, matrix
            for part in in_matrix if at else ():
                first = max(at[0], part.served.first)
                end = min(at[0] + matrix.shape[0], part.served.first + part.served.shape[0])
                if first < end:
                    share = matrix[first - at[0] : end - at[0]]
                    yield part, (first - part.served.first, *at[1:]), share

    def _box(self, part: Part, at: Shape, out: Any, **quantized: Any) -> Box:
        offered = part.offered
        if at:
            at = offered.first + at[0], *at[1:]
        if offered.expert is not None:
            at, out = (offered.expert, *at), out[None]
        return Box(offered.tensor, at, out, transposed=offered.transposed, **quantized)

    def read(
        self, regions: Mapping[str, Sequence[Region]], previous: Container[str] = ()
    ) -> dict[str, Any]:
        """Fills regions of those weights, in arrays of the checkpoint's dtypes.

        The arrays of the weights in `previous` should hold the offers' previous version.
        Returns the FP8 weights' scales, each whole, but 1 wherever no region touches it.
        """
        boxes = []
        by_module: dict[Part, list[_Share]] = defaultdict(list)
        for name, wanted in regions.items():
            for share in (share for region in wanted for share in self._cut(name, *region)):
                if name in self._scales:
                    by_module[self._modules[share[0]][0]].append(share)
                else:
                    boxes.append((name, self._box(*share)))
        found = [each for shares in by_module.values() for each in self._quantize(shares)]
        boxes += [(rows.tensor, box) for rows, _, box in found]
        if boxes:
            self._reader.read(replace(box, is_previous=name in previous) for name, box in boxes)
        grids = {
            x: numpy.ones(self._scales[x].grid, "float32") for x in regions if x in self._scales
        }
        for rows, at, box in found:
            if rows.tensor in grids:
                self._scales[rows.tensor].fill(grids[rows.tensor], rows, at, box.scales)
        return {self._scales[x].name: self._store(self._scales[x], grids[x]) for x in grids}

    def _quantize(self, shares: list[_Share]) -> Iterator[tuple[Rows, Shape, Box]]:
        """The boxes for shares of one module, each with the place of its scales."""
        first = shares[0][0]
        is_shared = self._scales[first.served.tensor].quantization.granularity == "tensor"
        if is_shared:  # One element of a member is enough for its maximum to count.
            absent = set(self._modules[first]) - {part for part, _, _ in shares}
            quantized = (part for part in absent if part.served.tensor in self._scales)
            shares = shares + [(part, (0, 0), self._empty((1, 1), FP8)) for part in quantized]
        for i, (part, at, out) in enumerate(shares):
            scheme = self._scales[part.served.tensor].quantization
            spans = zip(at, out.shape, block_of(scheme, *part.served.shape), strict=True)
            cells = [(x + count - 1) // size + 1 - x // size for x, count, size in spans]
            box = self._box(
                part,
                at,
                out,
                quantization=scheme,
                scales=numpy.empty(cells, "float32"),
                rows=(part.offered.first, part.offered.shape[0]),
                shares_scale=is_shared and i > 0,
            )
            yield part.served, at, box

    def _from_bytes(self, name: str, data: Any) -> Any:
        dtype, shape = self.forms[name]
        out = self._empty((len(data),), "uint8")
        numpy.asarray(out)[:] = data
        return out.view(self._empty((0,), dtype).dtype).reshape(shape)

    def _store(self, scales: _Scales, grid: Any) -> Any:
        grid = (grid.swapaxes(1, 2) if scales.transposed else grid).ravel()
        if self.forms[scales.name][0] in E8M0:
            grid = (grid.view("uint32") >> 23).astype("uint8")
        return self._from_bytes(scales.name, grid.view("uint8"))

    def whole_tensors(
        self, names: Iterable[str] | None = None, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[tuple[str, Any]]:
        """Those of `forms`, by default all, each in a new array. A weight brings its scales.

        It reads ahead by no more than `batch_bytes` and one tensor.
        """
        batch: dict[str, Any] = {}
        held = 0
        for name in self.forms if names is None else names:
            if name in self._kept:
                batch[name] = self._from_bytes(name, numpy.frombuffer(self._kept[name], "uint8"))
            elif name in self._parts:
                dtype, shape = self.forms[name]
                batch[name] = self._empty(shape, dtype)
                held += batch[name].nbytes
            if held >= batch_bytes:
                yield from self._fill(batch)
                held = 0
        yield from self._fill(batch)

    def _fill(self, batch: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        wanted = {x: [((0,) * out.ndim, out)] for x, out in batch.items() if x in self._parts}
        scales = self.read(wanted)
        for name in list(batch):
            yield name, batch.pop(name)
            if (scale := self.scale_of(name)) is not None:
                yield scale, scales.pop(scale)
