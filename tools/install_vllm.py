"""Installs a vLLM wheel with what it needs on a CPU: install_vllm.py REQUIREMENT.

pip alone would add several GB of CUDA packages, and replace the PyTorch that is already there.
"""

import re
import subprocess
import sys
from importlib.metadata import requires

_LEFT_OUT = re.compile(
    r"torch|triton|nvidia-|nvtx|pynv|flashinfer|tilelang|quack-|tokenspeed-|humming-"
    r"|fastsafetensors|instanttensor",
    re.IGNORECASE,
)


def install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


def main(requirement: str) -> None:
    install("--no-deps", "--only-binary", ":all:", requirement)
    needed = requires(requirement.partition("==")[0]) or []
    wanted = [line for line in needed if "extra ==" not in line and not _LEFT_OUT.match(line)]
    install("--no-warn-conflicts", *wanted)


if __name__ == "__main__":
    main(sys.argv[1])
