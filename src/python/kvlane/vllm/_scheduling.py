"""What the connector's parts in the scheduler share."""

from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request

from .._engine.commands import Command
from .._engine.params import Identity
from .._engine.version import Version
from ._groups import BlockGroup
from ._metrics import Stats
from ._requests import adapter_of, can_hand_off
from ._settings import Settings

logger = init_logger("vllm.kvlane")


@dataclass(frozen=True)
class Scheduling:
    config: VllmConfig
    settings: Settings
    groups: list[BlockGroup]
    stats: Stats
    version: Version
    identity: Identity
    commands: list[Command] = field(default_factory=list)  # For the next step.

    @property
    def can_rewind(self) -> bool:
        """A state or a window is valid only where its request has stopped."""
        return not any(group.is_state or group.window for group in self.groups)

    def tokens_to_hand_off(self, request: Request) -> int:
        """Decode computes the last token for its logits, and those that a drafter must yet see."""
        tokens = int(request.num_prompt_tokens - max(1, self.config.num_prefill_lookahead_tokens))
        places = (item.mm_position for item in request.mm_features or ())
        if not self.can_rewind and any(each.offset + each.length > tokens for each in places):
            return 0
        return max(0, tokens) if can_hand_off(request) else 0

    def version_of(self, request: Request, stamp: str) -> str:
        """With the stamp, the agents compare the prompts, which never come to the workers."""
        return f"{self.version.label(adapter_of(request))} (prompt {stamp})".lstrip()
