"""kvlane as vLLM's KV connector. docs/vllm.md has the flag and the settings."""

import vllm

try:
    from ._connector import KvlaneConnector
except ImportError as error:
    if not (error.name or "").startswith("vllm."):
        raise
    raise ImportError(
        f"KvlaneConnector doesn't support vLLM {vllm.__version__}; it is tested with 0.31, "
        f"0.32, 0.35 and 0.36 ({error})"
    ) from error

__all__ = ["KvlaneConnector"]
