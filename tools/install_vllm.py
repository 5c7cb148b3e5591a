"""Installs a vLLM wheel with what it needs on a CPU: install_vllm.py REQUIREMENT [PYTHON].

pip alone would add several GB of CUDA packages, and replace the PyTorch that is already there.
The wheel goes into this Python's environment. So does what it needs, unless PYTHON names another.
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


def install(python: str, *arguments: str) -> None:
    # The tests import a small part of all this, so compiling the rest would be wasted.
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    subprocess.run(command, check=True)


def main(requirement: str, python: str = sys.executable) -> None:
    install(sys.executable, "--no-deps", "--only-binary", ":all:", requirement)
    needed = requires(requirement.partition("==")[0]) or []
    wanted = [line for line in needed if "extra ==" not in line and not _LEFT_OUT.match(line)]
    install(python, "--no-warn-conflicts", *wanted)


if __name__ == "__main__":
    main(*sys.argv[1:])
