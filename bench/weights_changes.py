"""Measures what sending only the changed weights saves and costs, on real optimizer steps.

AdamW trains SmolLM2-135M-Instruct in float32 on this project's manual. After each step its weights
are offered as BF16, and two FP8 shards pull them over TCP on loopback: one whole, and one as
changes. The two take turns to go first.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvlane
from demo import fetch_model
from weights_load import spread

SCHEMES = ["fp8_channel", "fp8_block"]
TOKENS = 256

Weights = dict[str, torch.Tensor]


class Servers:
    def __init__(self, folder: Path, scheme: str) -> None:
        self.trainer, self.agent = (kvlane.Agent(None, shared_memory=False) for _ in range(2))
        self.shards = [kvlane.load_shard(folder, quantization=scheme) for _ in range(2)]
        self.bytes: list[float] = []
        self.seconds: list[float] = []

    def pull(self, which: int, version: str, now: Weights, before: Weights) -> tuple[int, float]:
        shard = self.shards[which]
        previous = (shard.version, before) if which else None
        offer = self.trainer.offer_weights(version, now, readers=1, previous=previous)
        start = time.perf_counter()
        with shard.update(version) as update:
            pull = update.pull(self.agent, offer.ticket)
        return pull.bytes, time.perf_counter() - start

    def take(self, step: int, now: Weights, before: Weights) -> None:
        order = (step % 2, 1 - step % 2)
        figures = {which: self.pull(which, str(step), now, before) for which in order}
        self.bytes.append(100 * figures[1][0] / figures[0][0])
        self.seconds.append(figures[1][1] / figures[0][1])
        for whole, changed in zip(*(shard.tensors.values() for shard in self.shards), strict=True):
            first, second = (torch.from_dlpack(t).view(torch.uint8) for t in (whole, changed))
            if not first.equal(second):
                raise SystemExit("the two shards differ")


def as_bf16(model: torch.nn.Module) -> Weights:
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    steps = parser.parse_args().steps
    if (folder := fetch_model()) is None:
        raise SystemExit("this benchmark needs the real model")
    text = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    for rate in (1e-6, 1e-5):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        servers = {scheme: Servers(folder, scheme) for scheme in SCHEMES}
        now = as_bf16(model)
        for step, batch in enumerate(ids.split(TOKENS, 1)[:steps]):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            before, now = now, as_bf16(model)
            for pair in servers.values():
                pair.take(step, now, before)
        for scheme, pair in servers.items():
            print(
                f"learning rate {rate}, {scheme}: the changes take {spread(pair.bytes)}% of the"
                f" bytes, and {spread(pair.seconds)} times as long"
            )


if __name__ == "__main__":
    main()
