"""The time of an update over TCP, at ten times the tensors and at ten times the trainer's ranks."""

import json
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import kvlane

ROUNDS = 3


@dataclass(frozen=True)
class Load:
    """Its matrices are tiny and square. Each block of scales spans ranks, and takes two rounds."""

    layers: int
    experts: int
    side: int
    ranks: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        square, vector = (self.side, self.side), (self.side,)
        layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": square for x in "qkvo"}
        layer |= {"input_layernorm": vector, "post_attention_layernorm": vector}
        layer["mlp.gate"] = (self.experts, self.side)
        layer |= {f"mlp.experts.{e}.w{w}": square for e in range(self.experts) for w in "123"}
        shapes = {f"model.layers.{i}.{n}": s for i in range(self.layers) for n, s in layer.items()}
        shapes |= {"model.embed_tokens": square, "lm_head": square, "model.norm": vector}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def slices(self, rank: int) -> dict[str, kvlane.Slice]:
        slices = {}
        for name, (rows, *rest) in self.shapes().items():
            first, end = (rows * each // self.ranks for each in (rank, rank + 1))
            array = np.ones((end - first, *rest), np.float16)
            slices[name] = kvlane.Slice(array, (rows, *rest), (first, *(0 for _ in rest)))
        return slices


class Job:
    """Two agents share the trainer's ranks between them."""

    def __init__(self, load: Load, folder: Path) -> None:
        config = {"model_type": "mixtral", "num_hidden_layers": load.layers}
        config |= dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], load.side)
        config |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 1)
        config["num_local_experts"] = load.experts
        (folder / "config.json").write_text(json.dumps(config))
        self.shard = kvlane.create_shard(folder, quantization="fp8_block")
        self.server, *trainers = (kvlane.Agent(None, shared_memory=False) for _ in range(3))
        self.slices = load.ranks * len(load.shapes())
        dealt = [load.slices(rank) for rank in range(load.ranks)]
        start = time.perf_counter()
        self.offers = [trainers[i % 2].offer_weights("1", own) for i, own in enumerate(dealt)]
        self.offer_seconds = time.perf_counter() - start

    def pull(self) -> tuple[float, float]:
        """Its seconds, and the CPU's seconds on the calling thread."""
        start, own = time.perf_counter(), time.thread_time()
        with self.shard.update("1") as update:
            update.pull(self.server, [offer.ticket for offer in self.offers])
        return time.perf_counter() - start, time.thread_time() - own


def compare(load: Load, what: str) -> None:
    more = replace(load, **{what: 10 * getattr(load, what)})
    with tempfile.TemporaryDirectory(prefix="kvlane-bench-") as name:
        small, large = Job(load, Path(name)), Job(more, Path(name))
    rounds = [(small.pull(), large.pull()) for _ in range(1 + ROUNDS)][1:]
    ratios = [many[0] / few[0] for few, many in rounds]
    seconds, own = (statistics.median(many[i] for _, many in rounds) for i in range(2))
    offer, pull, caller = (1e6 * x / large.slices for x in (large.offer_seconds, seconds, own))
    print(
        f"{len(load.shapes()):,} tensors on {load.ranks} ranks, to {len(more.shapes()):,} on "
        f"{more.ranks}: {statistics.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f}) "
        f"times as long\n  microseconds for each slice: {offer:.0f} to offer it, and {pull:.1f} "
        f"to pull it, of which the calling thread works for {caller:.1f}"
    )


if __name__ == "__main__":
    compare(Load(layers=8, experts=414, side=64, ranks=2), "layers")
    compare(Load(layers=16, experts=2, side=256, ranks=25), "ranks")
