"""What both sides must read alike from one of vLLM's requests."""

import hashlib
import re
from array import array

import torch
from vllm import envs
from vllm.v1.request import Request, RequestStatus

from .._engine.params import text_in, to_id


def asks_for(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def can_hand_off(request: Request) -> bool:
    """Not if decode must see the prompt itself, as for its log-probabilities."""
    must_compute = getattr(request, "skip_reading_external_kv", None)
    if must_compute is None:  # vLLM 0.32
        must_compute = request.skip_reading_prefix_cache
    return not (must_compute or request.resumable or request.sampling_params is None)


def has_answered(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def adapter_of(request: Request) -> str | None:
    return None if request.lora_request is None else str(request.lora_request.lora_name)


def sample_of(request: Request) -> tuple[str, int | None]:
    """vLLM runs each of a prompt's `n` samples as a request named INDEX_PARENT."""
    match = re.fullmatch(r"([0-9]{1,9})_(.+)", request.request_id, re.DOTALL)
    return (match[2], int(match[1])) if match else (request.request_id, None)


def hand_off_of(request: Request, remote_id: str = "") -> str:
    """The router's id for both legs, or else the request's own as its client knows it.

    A router's `remote_id` is only its part of prefill's id, to which vLLM adds on each side alike.
    """
    own = sample_of(request)[0]
    if not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
        own = re.sub(r"-[0-9a-f]{8}\Z", "", own)
    if transfer_id := text_in(request.kv_transfer_params, "transfer_id"):
        later_prompt = re.fullmatch(r"cmpl-.*(-[1-9][0-9]*)", own, re.DOTALL)
        return to_id(transfer_id + (later_prompt[1] if later_prompt else ""))
    return to_id(own if remote_id in own else remote_id)


def stamp(request: Request, num_tokens: int) -> str:
    """Stands for the KV of the request's first tokens, given the model. Its media come last."""
    digest = hashlib.sha256(ascii((request.num_prompt_tokens, adapter_of(request))).encode())
    digest.update(array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.cpu().contiguous().view(torch.uint8).numpy())
    text = f"{num_tokens}:{digest.hexdigest()[:32]}"
    if media := [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()]:
        text += f"+media:{hashlib.sha256(ascii(media).encode()).hexdigest()[:32]}"
    return text


def turn_stamp(request: Request) -> str | None:
    """What a turn's KV depends on beside its tokens, or None if that can't be said in short."""
    if request.mm_features or request.prompt_embeds is not None:
        return None
    return f"turn:{hashlib.sha256(ascii(adapter_of(request)).encode()).hexdigest()[:32]}"
