"""kvlane as vLLM's KV connector and weight transfer engine. docs/vllm.md has the settings."""

import vllm

_UNSUPPORTED = (
    f"KvlaneConnector doesn't support vLLM {vllm.__version__}; it is tested with 0.31, 0.32, 0.35 "
    "and 0.36"
)
# A build from a clone without tags calls itself 0.1.
if (0, 1) < vllm.__version_tuple__[:2] < (0, 31):
    raise ImportError(_UNSUPPORTED)
try:
    from ._connector import KvlaneConnector
    from ._trainer import KvlaneTrainerInitInfo
except ImportError as error:
    if not (error.name or "").startswith("vllm."):
        raise
    raise ImportError(f"{_UNSUPPORTED} ({error})") from error

__all__ = ["KvlaneConnector", "KvlaneTrainerInitInfo"]
