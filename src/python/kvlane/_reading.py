"""Pulls boxes of offered weights into any arrays, for engines that keep their own weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from . import _core
from ._agent import Agent
from ._arguments import to_float, to_indices, to_one_or_more, to_text
from ._handles import Pull
from ._loan import Loan
from ._shard import core_of
from ._streams import to_after


@dataclass(frozen=True)
class Quantization:
    granularity: Literal["tensor", "channel", "block", "group"]
    block: tuple[int, int] = (128, 128)  # For the last two. MXFP8's group is (1, 32).
    power_of_two: bool = False


@dataclass(frozen=True, eq=False)
class Box:
    """The part of the tensor `name` that begins at `offset`, and has the shape of `out`.

    The holders convert it to the dtype of `out`. With `quantization` that is float8_e4m3fn, or
    float8_e4m3fnuz for the same codes, and the box lies in one matrix.
    """

    name: str
    offset: Sequence[int]
    out: object
    quantization: Quantization | None = None
    scales: object = None  # Dense float32 on the host, for the cells that the box touches.
    rows: tuple[int, int] | None = None  # The first and the count of those that the cells lie on.
    transposed: bool = False  # The tensor's last two axes are swapped, before all the above.
    shares_scale: bool = False  # One scale per tensor covers this matrix and the last box's.
    is_previous: bool = False  # `out` should hold the offers' previous version, so changes will do.


class WeightReader:
    """One pull of the offers that `tickets` name. Its `with` block ends it, and releases those.

    `rank` and `ranks` are the worker's place in its server, by which offers count their readers.
    """

    def __init__(
        self,
        agent: Agent,
        version: str,
        tickets: str | Iterable[str],
        rank: int = 0,
        ranks: int = 1,
        timeout_seconds: float = 600,
    ) -> None:
        self._agent = agent
        self._reader = _core.Reader.open(
            core_of(agent),
            to_text("version", version),
            to_one_or_more("tickets", tickets),
            rank,
            ranks,
            to_float("timeout_seconds", timeout_seconds),
        )
        offered = self._reader.tensors().items()
        # The dtype and the whole shape of each, by its name without a trainer's wrappers.
        self.tensors = {name: (dtype, tuple(shape)) for name, (dtype, shape) in offered}
        self.previous = self._reader.previous()  # The version that all offers can compare with.
        self.pull: Pull | None = None  # Once it has succeeded.

    @property
    def has_written(self) -> bool:
        return self._reader.has_written()

    def read(self, boxes: Iterable[Box], after: object = None) -> None:
        """All are checked before the first write. It returns once all are written."""
        loan, device, arguments = Loan(), "cpu", []
        for box in boxes:
            label, how = repr(box.name), box.quantization
            out = loan.share(label, box.out, written=True)
            device = device if out.device() == "cpu" else out.device()
            arguments.append(
                (
                    box.name,
                    to_indices("offset", box.offset),
                    out,
                    "" if how is None else how.granularity,
                    (1, 1) if how is None else how.block,
                    how is not None and how.power_of_two,
                    None if box.scales is None else loan.share(label, box.scales, written=True),
                    box.rows,
                    box.transposed,
                    box.shares_scale,
                    box.is_previous,
                )
            )
        with loan:
            self._reader.read(arguments, to_after(after, device))

    def __enter__(self) -> "WeightReader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        reason = None if error is None else ascii(str(error) or type(error).__name__)[1:-1]
        if (ended := self._reader.close(reason)) is not None:
            self.pull = Pull(ended, self._agent)
