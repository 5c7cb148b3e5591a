"""Times an update from two trainer ranks to a server of TP 2, over TCP on loopback.

The other way gathers each tensor, broadcasts it as BF16 with torch.distributed, and quantizes each
rank's slice with PyTorch. The four ranks are processes, the weights are synthetic, and the rounds
are interleaved. A last pass checks that both ways left the same FP8 weights.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import kvlane
from weights_load import (
    MIB,
    QUANTIZATIONS,
    memory,
    modules,
    quantize,
    spread,
    tensor_shapes,
    write_config,
)

TRAINERS, SERVERS = [0, 1], [2, 3]
BY_COLUMNS = ("o_proj", "down_proj")


def loopback_bytes() -> int:
    """With every header and control message."""
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.split(":")[1].split()[0])


def gathered(value: object) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Rank:
    def __init__(self, rank: int, folder: Path, layers: int) -> None:
        self.rank, self.folder, self.layers = rank, folder, layers
        self.shapes = {n: s for file in tensor_shapes(layers).values() for n, s in file.items()}
        self.agent = kvlane.Agent(None, shared_memory=False)
        self.audience = dist.new_group([TRAINERS[0], *SERVERS])
        mesh = DeviceMesh("cpu", TRAINERS)
        torch.manual_seed(rank)
        self.weights = {
            name: DTensor.from_local(
                torch.empty(shape[0] // 2, *shape[1:], dtype=torch.bfloat16).uniform_(-0.05, 0.05),
                mesh,
                [Shard(0)],
            )
            for name, shape in self.shapes.items()
            if rank in TRAINERS
        }
        self.shard: Any = None
        self.theirs: dict[str, torch.Tensor] = {}

    def serve(self, quantization: str) -> None:
        self.quantization, self.theirs = quantization, {}
        if self.rank in SERVERS:
            self.shard = kvlane.create_shard(
                self.folder,
                quantization=quantization,
                tp_rank=SERVERS.index(self.rank),
                tp_size=2,
                allocate=lambda _, dtype, shape: torch.zeros(shape, dtype=getattr(torch, dtype)),
            )

    def with_kvlane(self) -> None:
        offer = self.agent.offer_weights("1", self.weights, readers=1) if self.weights else None
        tickets = gathered(offer and offer.ticket)[: len(TRAINERS)]
        if offer is not None:
            offer.wait()
            return
        with self.shard.update("1") as update:
            update.pull(self.agent, tickets)

    def receive(self, name: str) -> torch.Tensor:
        whole = torch.empty(self.shapes[name], dtype=torch.bfloat16)
        dist.broadcast(whole, TRAINERS[0], self.audience)
        return whole

    def keep(self, name: str, values: torch.Tensor) -> None:
        if name not in self.theirs:
            self.theirs[name] = torch.empty(values.shape, dtype=values.dtype)
        self.theirs[name].copy_(values)

    def with_pytorch(self) -> None:
        fused = dict(module for layer in range(self.layers) for module in modules(layer))
        members = [name for parts in fused.values() for name in parts]
        rest = [name for name in self.shapes if name not in members]
        if self.weights:
            for name in members + rest:
                whole = self.weights[name].full_tensor()
                if self.rank == TRAINERS[0]:
                    dist.broadcast(whole, TRAINERS[0], self.audience)
            return
        rank = SERVERS.index(self.rank)
        for module, parts in fused.items():
            axis = 1 if module.endswith(BY_COLUMNS) else 0
            own = torch.cat([self.receive(name).chunk(2, axis)[rank] for name in parts])
            # As engines do. Where a scale should span the ranks, it then covers only this slice.
            codes, scales = quantize(own, self.quantization)
            self.keep(f"{module}.weight", codes)
            self.keep(f"{module}.weight_scale", scales)
        for name in rest:
            whole = self.receive(name)
            self.keep(name, whole if whole.ndim == 1 else whole.chunk(2)[rank])

    def measure(self, update: Callable[[], None]) -> tuple[float, int, int]:
        """Seconds, the bytes on the wire, and the most memory that any rank has added."""
        Path("/proc/self/clear_refs").write_text("5")  # That resets the peak.
        before = memory("VmRSS")
        dist.barrier()
        start, sent = time.perf_counter(), loopback_bytes()
        update()
        dist.barrier()
        seconds, sent = time.perf_counter() - start, loopback_bytes() - sent
        return seconds, sent, max(gathered(memory("VmHWM") - before))

    def verify(self) -> None:
        """Of the weights whose scales the other way gets right."""
        for name, theirs in self.theirs.items():
            spans_ranks = "_proj" in name and (
                self.quantization == "fp8_tensor"
                or (self.quantization == "fp8_channel" and any(n in name for n in BY_COLUMNS))
            )
            ours = torch.from_dlpack(self.shard.tensors[name]).view(torch.uint8)
            if not spans_ranks and not ours.flatten().equal(theirs.view(torch.uint8).flatten()):
                raise SystemExit(f"{self.quantization}: {name} differs from PyTorch's")


def report(quantization: str, folder: Path, runs: dict[str, list[tuple[float, int, int]]]) -> None:
    shards = 2 * kvlane.inspect_model(folder, quantization=quantization, tp_size=2).weight_bytes
    print(quantization)
    for way, figures in runs.items():
        seconds, sent, added = zip(*figures, strict=True)
        print(
            f"  {way:<8} {spread(list(seconds))} s; {max(sent) / shards:.3f} of the shards' bytes"
            f" on the wire; {max(added) // MIB} MiB more memory"
        )
    ratios = [b[0] / a[0] for a, b in zip(runs["kvlane"], runs["PyTorch"], strict=True)]
    print(f"  kvlane's speed is {spread(ratios)} times", flush=True)


def run_rank(rank: int, folder: Path, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    own = Rank(rank, folder, options.layers)
    for quantization in options.quantization or QUANTIZATIONS:
        own.serve(quantization)
        ways = [("kvlane", own.with_kvlane), ("PyTorch", own.with_pytorch)]
        first = own.measure(own.with_kvlane)  # The very first also makes the links and the staging.
        own.with_pytorch()  # Its first allocates what it fills.
        runs = defaultdict(list)
        for turn in range(options.rounds):
            for way, update in ways[:: 1 if turn % 2 else -1]:
                runs[way].append(own.measure(update))
        own.verify()
        if rank == 0:
            report(quantization, folder, runs)
            print(f"  kvlane's first took {first[0]:.2f} s, and {first[2] // MIB} MiB more memory")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=5, help="of 0.5 GB each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantization", choices=QUANTIZATIONS, action="append")
    options = parser.parse_args()
    threads = max(1, len(os.sched_getaffinity(0)) // 2)  # The two servers quantize at once.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        UCX_NET_DEVICES="lo",
        FI_TCP_IFACE="lo",
        OMP_NUM_THREADS=str(threads),
    )
    with tempfile.TemporaryDirectory(prefix="kvlane-bench-") as name:
        write_config(Path(name), options.layers)
        print(f"{kvlane.inspect_model(name).weight_bytes / 1e9:.2f} GB of BF16", flush=True)
        torch.multiprocessing.spawn(run_rank, (Path(name), options), nprocs=4)


if __name__ == "__main__":
    main()
