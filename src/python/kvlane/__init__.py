"""Moves paged KV caches and loads FP8 weights for disaggregated LLM serving."""

from . import _ucx  # noqa: F401

# isort: split
from . import _libraries  # noqa: F401 (It loads _core first, to explain a failure.)

# isort: split
from . import _core
from ._agent import Agent, AgentStats
from ._blocks import insert_blocks_to_device, swap_out_blocks_to_host
from ._cache import Cache, Group, Plane
from ._errors import Error
from ._fleet.update import update_servers
from ._handles import Handle, Hold, Offer, Pull
from ._loading import ModelInfo, create_shard, inspect_model, load_shard, quantize_model
from ._shard import ModuleInfo, Shard, Update, fp8_linear
from ._slices import Slice
from ._tensor import Tensor, allocate

__version__: str = _core.version()

__all__ = [
    "Agent",
    "AgentStats",
    "Cache",
    "Error",
    "Group",
    "Handle",
    "Hold",
    "ModelInfo",
    "ModuleInfo",
    "Offer",
    "Plane",
    "Pull",
    "Shard",
    "Slice",
    "Tensor",
    "Update",
    "allocate",
    "create_shard",
    "fp8_linear",
    "insert_blocks_to_device",
    "inspect_model",
    "load_shard",
    "quantize_model",
    "swap_out_blocks_to_host",
    "update_servers",
]
