"""Restarts the race where it is fair and safe: on NIXL's own UCX, and with no network but `lo`."""

import ctypes
import os
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

INSIDE = "KVLANE_RACE_UCX"


def _bundled_ucx() -> dict[str, Path]:
    """NIXL's wheel has renamed its libraries. By their usual names."""
    spec = find_spec("nixl_cu12")
    if spec is None or spec.origin is None:
        return {}
    folder = Path(spec.origin).parents[1] / "nixl_cu12.libs"
    return {f"{path.name[:6]}.so.0": path for path in folder.glob("libuc[mpst]-*")}


def relaunch() -> None:
    """Returns only in the restarted process, before kvlane is imported."""
    if INSIDE in os.environ:
        # By their real paths, since UCX looks for its modules beside itself.
        for library in _bundled_ucx().values():
            ctypes.CDLL(str(library))
        return
    # Mooncake listens on every interface, whatever it is told.
    apart = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    apart += ["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "-"]
    if subprocess.run([*apart, "true"], capture_output=True, check=False).returncode != 0:
        apart = []
    with tempfile.TemporaryDirectory() as links:
        for name, library in _bundled_ucx().items():
            (Path(links) / name).symlink_to(library)
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("UCX_", "MC_"))}
        environment |= {INSIDE: links, "UCX_NET_DEVICES": "lo", "OPENBLAS_NUM_THREADS": "1"}
        search = [links, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        environment["LD_LIBRARY_PATH"] = ":".join(search)
        sys.exit(subprocess.call([*apart, sys.executable, *sys.orig_argv[1:]], env=environment))


def only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def ucx_version() -> str:
    version = ctypes.CDLL("libucp.so.0").ucp_get_version_string
    version.restype = ctypes.c_char_p
    return str(version().decode())
