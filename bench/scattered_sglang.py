"""SGLang's server, whose free pages are shuffled at each flush while a certain file exists.

So they lie as they do after long use. Its subprocesses import this module too.
"""

import os
import runpy
from pathlib import Path
from typing import Any

import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator


def shuffle_after(clear: Any) -> Any:
    def shuffled(allocator: Any) -> None:
        clear(allocator)
        if Path(os.environ["KVLANE_BENCH_SCATTER"]).exists():
            allocator.free_pages = allocator.free_pages[torch.randperm(len(allocator.free_pages))]

    return shuffled


for kind in (PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator):
    kind.clear = shuffle_after(kind.clear)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
