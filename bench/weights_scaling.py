"""The time of an update at ten times the tensors, from two trainer ranks over TCP."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import kvlane

ROUNDS, EXPERTS, SIDE = 3, 414, 64


def shapes_of(layers: int) -> dict[str, tuple[int, ...]]:
    square = (SIDE, SIDE)
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": square for x in "qkvo"}
    layer |= {"input_layernorm": (SIDE,), "post_attention_layernorm": (SIDE,)}
    layer["mlp.gate"] = (EXPERTS, SIDE)
    layer |= {f"mlp.experts.{e}.w{w}": square for e in range(EXPERTS) for w in "123"}
    shapes = {f"model.layers.{i}.{n}": shape for i in range(layers) for n, shape in layer.items()}
    shapes |= {"model.embed_tokens": square, "lm_head": square, "model.norm": (SIDE,)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class Job:
    """Each block of scales spans both ranks, so each matrix takes a round of maxima too."""

    def __init__(self, layers: int, folder: Path) -> None:
        config = {"model_type": "mixtral", "num_hidden_layers": layers, "num_attention_heads": 1}
        config |= dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], SIDE)
        config |= {"num_key_value_heads": 1, "num_local_experts": EXPERTS}
        (folder / "config.json").write_text(json.dumps(config))
        self.shard = kvlane.create_shard(folder, quantization="fp8_block")
        self.server, *self.trainers = (kvlane.Agent(None, shared_memory=False) for _ in range(3))
        self.ranks = [
            {
                name: kvlane.Slice(
                    np.ones((rows // 2, *rest), np.float16),
                    (rows, *rest),
                    (rank * rows // 2, *(0 for _ in rest)),
                )
                for name, (rows, *rest) in shapes_of(layers).items()
            }
            for rank in range(2)
        ]

    def seconds(self) -> tuple[float, float]:
        """Of one rank's offer, and of the pull."""
        start = time.perf_counter()
        offers = [
            agent.offer_weights("1", slices)
            for agent, slices in zip(self.trainers, self.ranks, strict=True)
        ]
        offered = time.perf_counter()
        with self.shard.update("1") as update:
            update.pull(self.server, [offer.ticket for offer in offers])
        pulled = time.perf_counter()
        for offer in offers:
            offer.cancel()
        return (offered - start) / 2, pulled - offered


def compare_tensors() -> None:
    with tempfile.TemporaryDirectory(prefix="kvlane-bench-") as name:
        small, large = Job(8, Path(name)), Job(80, Path(name))
    rounds = [(small.seconds(), large.seconds()) for _ in range(1 + ROUNDS)][1:]
    count = len(large.ranks[0])
    for index, what in enumerate(["offer", "pull"]):
        ratios = [many[index] / few[index] for few, many in rounds]
        each = statistics.median(many[index] for _, many in rounds) / count
        print(
            f"{what} of weights, {len(small.ranks[0]):,} to {count:,} tensors: "
            f"{statistics.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f}) times as long; "
            f"{each * 1e6:.0f} us for each tensor"
        )


if __name__ == "__main__":
    compare_tensors()
