"""Chooses between the system's UCX and the one that a wheel brings, before `_core` is loaded."""

import ctypes
import os
import subprocess
from pathlib import Path

_BROUGHT = Path(__file__).parent / "ucx"


def _is_loaded() -> bool:
    try:
        ctypes.CDLL("libucs.so.0", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _load() -> Path | None:
    # The parts of two copies would be mixed up, since they have the same names.
    if not _BROUGHT.exists() or _is_loaded():
        return None
    judge = _BROUGHT.with_name("bin") / "judge-ucx"
    if subprocess.run([judge], capture_output=True, check=False).returncode == 0:
        return None
    ctypes.CDLL(str(_BROUGHT / "libucp.so.0"))  # It takes its other parts from that folder.
    return _BROUGHT


FOLDER = _load()  # None if the system's is used.
