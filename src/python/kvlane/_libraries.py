"""Names the system libraries that a binary lacks, with the packages that hold them."""

import re
import subprocess
from pathlib import Path

# Where Debian doesn't name the package after the library.
_PACKAGES = {"libcrypto": "libssl", **{f"libuc{part}": "libucx" for part in "mpst"}}


def _package_of(stem: str, version: str) -> str:
    name = _PACKAGES.get(stem, stem)
    return f"{name}-{version}" if name[-1].isdigit() else name + version


def explain_missing(binary: Path) -> str | None:
    """None if it lacks nothing, or if there is no ldd to ask."""
    try:
        listed = subprocess.run(["ldd", binary], capture_output=True, check=False).stdout
    except OSError:
        return None
    found = re.findall(r"(\S+)\.so\.(\S+) => not found", listed.decode(errors="replace"))
    if not found:
        return None
    libraries = dict.fromkeys(f"{stem}.so.{version}" for stem, version in found)
    packages = dict.fromkeys(_package_of(stem, version) for stem, version in found)
    return (
        f"kvlane needs {', '.join(libraries)}, which the system's loader can't find. "
        f"On Debian and Ubuntu, run: apt-get install {' '.join(packages)}"
    )


try:
    from . import _core  # noqa: F401
except ImportError as error:
    if error.path is not None and (explanation := explain_missing(Path(error.path))):
        raise ImportError(explanation, name=error.name, path=error.path) from error
    raise
