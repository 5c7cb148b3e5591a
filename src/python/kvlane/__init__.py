"""Moves paged KV caches between the processes of a disaggregated LLM server."""

from . import _core
from ._agent import Agent, AgentStats
from ._blocks import insert_blocks_to_device, swap_out_blocks_to_host
from ._cache import Cache, Plane
from ._errors import Error
from ._handles import Handle, Hold, Offer, Pull

__version__: str = _core.version()

__all__ = [
    "Agent",
    "AgentStats",
    "Cache",
    "Error",
    "Handle",
    "Hold",
    "Offer",
    "Plane",
    "Pull",
    "insert_blocks_to_device",
    "swap_out_blocks_to_host",
]
