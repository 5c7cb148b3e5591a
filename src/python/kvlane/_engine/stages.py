"""Where a pipeline stage's part of the cache lies in the whole model's."""

from typing import Protocol


class Stages(Protocol):
    """An engine's process group, with one member for each stage."""

    rank_in_group: int
    world_size: int

    def broadcast_object(self, obj: int, src: int) -> int: ...


def place_stage(layers: int, stages: Stages | None) -> tuple[int, int]:
    """Its first layer, and those of all stages. A model's layer may have no cache, or several."""
    if stages is None or stages.world_size == 1:
        return 0, layers
    counts = [stages.broadcast_object(layers, src) for src in range(stages.world_size)]
    return sum(counts[: stages.rank_in_group]), sum(counts)
