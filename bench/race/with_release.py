"""The latest release of kvlane, loaded beside this one under another name."""

import functools
import importlib.util
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .pools import Pools
from .with_kvlane import Kvlane
from .workloads import Array, Workload

FOLDER = os.environ.get("KVLANE_RACE_RELEASE")  # That holds its Python package.


@functools.cache
def load_release() -> ModuleType:
    file = Path(FOLDER or "", "kvlane/__init__.py")
    spec = importlib.util.spec_from_file_location("released_kvlane", file)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


class Released(Kvlane):
    def __init__(
        self, workload: Workload, pools: Pools, active: bool, mapped: bool = False, **options: Any
    ) -> None:
        self.package = load_release()
        if mapped and not active:
            # It lets peers map only what it has allocated itself.
            source: Array = np.asarray(self.package.allocate((workload.pool_bytes,), "uint8"))
            source[:] = pools.source[: workload.pool_bytes]
            pools = replace(pools, source=source)
        super().__init__(workload, pools, active, **options)
