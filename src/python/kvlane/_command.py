"""The `kvlane` command of an installed package, which is a program beside this file."""

import os
import signal
import sys
from pathlib import Path

from . import _ucx
from ._libraries import explain_missing


def main() -> None:
    program = Path(__file__).parent / "bin/kvlane"
    if _ucx.FOLDER is not None:
        search = filter(None, [str(_ucx.FOLDER), os.environ.get("LD_LIBRARY_PATH")])
        os.environ["LD_LIBRARY_PATH"] = ":".join(search)
    if explanation := explain_missing(program):
        sys.exit(explanation)
    # Python ignores these, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])
