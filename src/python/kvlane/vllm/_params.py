"""`kv_transfer_params`: what prefill answers, and a router passes on to decode.

Any client can write them, so decode believes nothing here that its pull doesn't check.
"""

import hashlib
import re
from array import array
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.request import Request

# Later samples of a prompt get no offer, and take what they can from decode's prefix cache.
MAX_SAMPLES = 32

_STAMP = re.compile(r"[0-9]{1,10}:[0-9a-f]{32}(\+media:[0-9a-f]{32})?")


def asks_for(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def can_hand_off(request: Request) -> bool:
    """Not if decode must see the prompt itself, as for its log-probabilities."""
    must_compute = getattr(request, "skip_reading_external_kv", None)
    if must_compute is None:  # vLLM 0.32
        must_compute = request.skip_reading_prefix_cache
    return not (must_compute or request.resumable or request.sampling_params is None)


def sample_of(request: Request) -> tuple[str, int | None]:
    """vLLM runs each of a prompt's `n` samples as a request named INDEX_PARENT."""
    match = re.fullmatch(r"([0-9]{1,9})_(.+)", request.request_id, re.DOTALL)
    return (match[2], int(match[1])) if match else (request.request_id, None)


def stamp(request: Request, num_tokens: int) -> str:
    """Stands for the KV of the request's first tokens, given the model. Its media come last."""
    lora = request.lora_request and request.lora_request.lora_name
    digest = hashlib.sha256(ascii((request.num_prompt_tokens, lora)).encode())
    digest.update(array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.cpu().contiguous().view(torch.uint8).numpy())
    text = f"{num_tokens}:{digest.hexdigest()[:32]}"
    if media := [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()]:
        text += f"+media:{hashlib.sha256(ascii(media).encode()).hexdigest()[:32]}"
    return text


@dataclass(frozen=True)
class Params:
    prompt: str  # Its stamp.
    tickets: list[list[str]]  # For each sample, one for each prefill rank, or none.

    @property
    def num_tokens(self) -> int:
        return int(self.prompt.partition(":")[0])

    def format(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "kvlane_prompt": self.prompt,
            "kvlane_tickets": self.tickets,
        }

    @classmethod
    def parse(cls, params: dict[str, Any]) -> "Params | None":
        prompt, tickets = params.get("kvlane_prompt"), params.get("kvlane_tickets")
        if not (isinstance(prompt, str) and _STAMP.fullmatch(prompt)):
            return None
        if not (isinstance(tickets, list) and len(tickets) <= MAX_SAMPLES):
            return None
        for sample in tickets:
            if not (isinstance(sample, list) and all(isinstance(each, str) for each in sample)):
                return None
        return cls(prompt, tickets)
