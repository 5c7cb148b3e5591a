"""The weight transfer back end `kvlane`, in a trainer that uses vLLM's own interface."""

import secrets
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from .._agent import Agent
from .._errors import invalid
from .._fleet.ranks import gather, while_offered
from .._slices import Slice

_RUN = secrets.token_hex(4)  # So that a trainer that starts again repeats no version's name.


@dataclass
class KvlaneTrainerInitInfo(base.TrainerInitInfo):
    """`group` is the torch.distributed group of the ranks that hold the weights, if several do."""

    backend: ClassVar[str] = "kvlane"

    agent: Agent
    group: Any = None
    timeout_seconds: float = 300


def _to_slice(piece: Any, described: Any, rank: int) -> Slice:
    """Each axis of the mesh cuts what the axes before it have left, as torch.chunk does."""
    offset, lengths = [0] * len(described.shape), list(described.shape)
    index, stride = described.owners.index(rank), len(described.owners)
    for size, placement in zip(described.mesh_shape, described.placements, strict=True):
        stride //= size
        if (axis := getattr(placement, "dim", None)) is not None:
            chunk = -(-lengths[axis] // size)
            first = min(index // stride % size * chunk, lengths[axis])
            offset[axis] += first
            lengths[axis] = min(chunk, lengths[axis] - first)
    return Slice(piece, shape=described.shape, offset=offset)


def list_held(source: Any, rank: int) -> dict[str, Any]:
    if type(source) is base.ModuleSource:
        return dict(source._module.state_dict())  # With its buffers, and gathering nothing.
    if hasattr(source, "iter_local") and source.implements_iter_local():
        described = {each.name: each for each in source.metadata}
        return {
            name: _to_slice(piece, described[name], rank) if described[name].placements else piece
            for name, piece in source.iter_local()
        }
    # A source may reuse a whole tensor's memory for the next.
    whole = source.iter_full() if hasattr(source, "iter_full") else source
    return {name: each.detach().to("cpu", copy=True) for name, each in whole if each is not None}


class KvlaneTrainerEngine(base.TrainerWeightTransferEngine[KvlaneTrainerInitInfo]):
    init_info_cls = KvlaneTrainerInitInfo

    def __init__(self, info: KvlaneTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender)
        self._info = info
        self._run = gather(info.group, lambda: _RUN)[0]
        self._updates = 0

    @classmethod
    def trainer_init(
        cls, init_info: KvlaneTrainerInitInfo, *, client: Any, source: Any = None
    ) -> "KvlaneTrainerEngine":
        if source is None:
            raise invalid("kvlane's trainer engine needs a source, such as ModuleSource(model)")
        if init_info.group is None and not init_info.is_sender:
            raise invalid(f"rank is {init_info.rank}, so give the ranks' torch.distributed group")
        return cls(init_info, client, source)

    def send_weights(self, version: str | None = None) -> None:
        """Every rank calls it. The caller pauses the servers, as for vLLM's own back ends."""
        info = self._info
        self._updates += 1
        name = f"{self._run}-{self._updates}" if version is None else version

        def send(tickets: list[str]) -> None:
            self.client.start_weight_update()
            self.client.update_weights(
                {"version": name, "tickets": tickets, "timeout_seconds": info.timeout_seconds}
            )
            self.client.finish_weight_update(name)

        while_offered(info.agent, name, list_held(self.source, info.rank), info.group, send)


# A trainer loads no plug-ins, but it has imported this module for the class above.
WeightTransferTrainerFactory.register_engine("kvlane", KvlaneTrainerEngine)
