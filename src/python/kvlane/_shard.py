from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, SupportsIndex, TypeAlias

from . import _core
from ._arguments import (
    Path,
    to_callable,
    to_flag,
    to_float,
    to_int,
    to_one_or_more,
    to_optional_int,
    to_path,
    to_text,
)
from ._errors import Error, invalid
from ._handles import Pull
from ._loan import LayerLoans, Loan
from ._streams import to_after
from ._tensor import Tensor

if TYPE_CHECKING:
    from ._agent import Agent

Progress: TypeAlias = Callable[[str, int, int], object]


@dataclass(frozen=True)
class ModuleInfo:
    """What a kernel must know of one matrix, beside its tensors."""

    rows: int  # Outputs and inputs on this rank, before any padding for Marlin.
    columns: int
    block_rows: int  # What one stored scale covers. 0 if the module isn't FP8.
    block_columns: int
    activations: Literal["dynamic", "static", "wide"]
    activation_scale_ub: float | None
    first_expert: int
    experts: int  # On this rank. 0 for a module that isn't a stack of experts.
    activation_group: int = 0  # The columns under one dynamic scale. 0: all of a token's.
    power_of_two_scales: bool = False  # New scales, of weights and groups, are rounded up to one.


def core_of(agent: "Agent") -> _core.Agent:
    core = getattr(agent, "_core", None)
    if not isinstance(core, _core.Agent):
        raise invalid(f"agent must be a kvlane.Agent, not {type(agent).__name__}")
    return core


class Update:
    """Writes new weights into a shard's storage. A `with` block commits it, or else aborts it.

    An error that is found before a call's first write leaves the update as it was. Any other
    aborts it.
    """

    def __init__(self, update: _core.Update, progress: Progress | None, loans: LayerLoans) -> None:
        self._update = update
        self._loans = loans
        self._progress = progress  # The C++ side only borrows it.
        self._ended = False

    def push(self, name: str, tensor: object, *, after: object = None) -> None:
        """One whole tensor, unsharded, under its name in the checkpoint. It isn't kept."""
        name, pushed = to_text("name", name), Loan()
        array = pushed.share(repr(name), tensor)
        with self._loans.of(name), pushed:
            self._update.push(name, array, to_after(after, array.device()))

    def load(self, folder: Path) -> None:
        """Every tensor of a checkpoint, which may hold only some of the model's."""
        with self._loans.all():
            self._update.load(to_path("folder", folder))

    def pull(
        self,
        agent: "Agent",
        tickets: str | Iterable[str],
        *,
        timeout_seconds: float = 600,
        partial: bool = False,
    ) -> Pull:
        """This rank's slices, from the offers of all ranks of a trainer or of a running server.

        It returns the pull once that has succeeded. With `partial`, the offers may lack weights,
        which then stay as they are.
        """
        arguments = (
            core_of(agent),
            to_one_or_more("tickets", tickets),
            to_float("timeout_seconds", timeout_seconds),
            to_flag("partial", partial),
        )
        with self._loans.all():
            return Pull(self._update.pull(*arguments), agent)

    def commit(self) -> None:
        """Gives the shard the update's version. Aborts if a module is left half written."""
        try:
            self._loans.check()
        except Error:
            self.abort()
            raise
        with self._loans.all():
            self._update.commit()
        self._ended = True

    def abort(self) -> None:
        """If anything was written, the shard is unusable until an update has rewritten that."""
        self._update.abort()
        self._ended = True

    def __enter__(self) -> "Update":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        elif not self._ended:
            self.commit()


class Shard:
    """One rank's weights, from `load_shard` or `create_shard`. No address in it ever changes."""

    def __init__(self, shard: _core.Shard, loans: LayerLoans) -> None:
        self._shard = shard
        self._loans = loans
        self._tensors = MappingProxyType(
            {k: Tensor(v, loans.of(k)) for k, v in shard.tensors().items()}
        )
        self._modules = MappingProxyType({k: ModuleInfo(*v) for k, v in shard.modules().items()})
        self._device = next(iter(self._tensors.values())).device

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """Views of the live storage. Raises after an update that failed midway."""
        if not self.usable:
            self._shard.tensors()
        return self._tensors

    @property
    def modules(self) -> Mapping[str, ModuleInfo]:
        """By the name that a module's tensors begin with."""
        return self._modules

    @property
    def layout(self) -> str:
        return self._shard.layout()

    @property
    def version(self) -> str:
        return self._shard.version()

    @property
    def usable(self) -> bool:
        """Whether the storage holds all of one version, and nothing of another."""
        return self._shard.usable()

    def update(
        self, version: str, *, progress: Progress | None = None, after: object = None
    ) -> Update:
        """Begins an update, one at a time. The caller pauses inference meanwhile."""
        progress = to_callable("progress", progress)
        point = to_after(after, self._device)
        with self._loans.all():
            update = self._shard.update(to_text("version", version), progress, point)
        return Update(update, progress, self._loans)

    def save(self, file: Path) -> None:
        """Atomically: `file` ends up as the whole shard, or as it was."""
        with self._loans.all():
            self._shard.save(to_path("file", file))


def fp8_linear(
    shard: Shard, module: str, x: object, *, expert: SupportsIndex | None = None, threads: int = 0
) -> Tensor:
    """`x @ weight.T + bias` in float32, on the CPU, by the shard's execution path.

    `x` is `[tokens, columns]`. `expert` counts over the whole model.
    """
    if not isinstance(shard, Shard):
        raise invalid(f"shard must be a kvlane.Shard, not {type(shard).__name__}")
    name = to_text("module", module)
    # A tied head is the embedding. The C++ side names any other that is unknown.
    rows = shard.modules.get(name, shard.modules["model.embed_tokens"]).rows
    number = to_optional_int("expert", expert)
    lent = Loan()
    array = lent.share("x", x)
    with shard._loans.of(name), lent:
        return Tensor(
            shard._shard.linear(name, array, rows, number, to_int("threads", threads, bits=32))
        )
