"""Measures what sending only the changed FP8 weights would save, on real optimizer steps.

AdamW trains SmolLM2-135M-Instruct in float32 on this project's manual, and each step's weights are
quantized from BF16. A tensor's changes would travel as the least of: its bytes; a bit for each
element, and the new values; or two bytes and a value for each change.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvlane
from demo import fetch_model

SCHEMES = ["fp8_channel", "fp8_block"]
TOKENS = 256
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def bytes_of_changes(old: torch.Tensor, new: torch.Tensor) -> int:
    changed, width = int((old != new).sum()), new.element_size()
    return min(new.nbytes, new.numel() // 8 + changed * width, changed * (2 + width))


class Server:
    """Its two agents share the cores, as the two ends of any transfer here do."""

    def __init__(self, folder: Path, scheme: str) -> None:
        self.shard = kvlane.load_shard(folder, quantization=scheme)
        self.agents = [kvlane.Agent(None, shared_memory=False) for _ in range(2)]
        self.shares: list[float] = []
        self.costs: list[float] = []

    def codes(self) -> list[torch.Tensor]:
        tensors = map(torch.from_dlpack, self.shard.tensors.values())
        return [tensor.view(INTEGERS[tensor.element_size()]) for tensor in tensors]

    def take(self, weights: dict[str, torch.Tensor]) -> None:
        old = [tensor.clone() for tensor in self.codes()]
        start = time.perf_counter()
        with self.shard.update("") as update:
            update.pull(self.agents[0], self.agents[1].offer_weights("", weights, readers=1).ticket)
        pulled = time.perf_counter()
        with self.shard.update("") as update:
            for name, tensor in weights.items():
                update.push(name, tensor)
        self.costs.append((time.perf_counter() - pulled) / (pulled - start))
        sent = sum(map(bytes_of_changes, old, self.codes()))
        self.shares.append(sent / sum(tensor.nbytes for tensor in old))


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
        servers = {scheme: Server(folder, scheme) for scheme in SCHEMES}
        for batch in ids.split(TOKENS, 1)[:steps]:
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = {name: p.detach().bfloat16() for name, p in model.named_parameters()}
            for server in servers.values():
                server.take(weights)
        for scheme, server in servers.items():
            shares = ", ".join(f"{share:.3f}" for share in server.shares)
            print(
                f"learning rate {rate}, {scheme}: the changes take {shares} of the bytes;"
                f" quantizing once more takes {statistics.median(server.costs):.2f} of a whole pull"
            )


if __name__ == "__main__":
    main()
