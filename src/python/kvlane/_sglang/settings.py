"""SGLang's configuration in kvlane's terms, and what of it can't be served."""

import json
import os
from dataclasses import dataclass
from typing import Any

from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_ib_devices_for_gpu,
)
from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.runtime_context import draft_attn_tp_size, get_memory, get_parallel
from sglang.srt.utils.network import get_local_ip_auto

from .._arguments import to_flag
from .._engine import settings
from .._engine.settings import bracketed, label_model, option
from .._errors import Error, invalid

OPTIONS = "SGLANG_KVLANE_OPTIONS"


def unsupported(what: str, way_out: str = "") -> Error:
    return Error("unsupported", f"the kvlane back end doesn't support {what}{way_out}")


def check_supported(kv_args: Any) -> None:
    parallel, memory = get_parallel(), get_memory()
    refused = {
        "--enable-hisparse, whose cache is partly on the host": memory.enable_hisparse,
        "--enable-unified-memory, which moves pages in mid-request": memory.enable_unified_memory,
        "--dcp-size above 1": parallel.attn_dcp_size > 1,
        "context parallelism in which a rank keeps only a part of the cache": (
            parallel.enable_kv_cache_sharding
            or parallel.enable_dsa_cache_layer_split
            or parallel.enable_cp_tp_group_sharing
            or is_cp_sharded_padded()
            or (kv_args.draft_kv_head_num and draft_attn_tp_size() != parallel.attn_tp_size)
        ),
    }
    for what, is_set in refused.items():
        if is_set:
            raise unsupported(what)


def _default_label(model: Any) -> str:
    sizes = {
        "layers": model.num_hidden_layers,
        "hidden": model.hidden_size,
        "kv_heads": model.get_total_num_kv_heads(),
        "head_size": model.head_dim,
        "vocabulary": model.vocab_size,
    }
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    return label_model(model.hf_config.architectures[0], sizes, rope)


def _read_options() -> dict[str, Any]:
    try:
        given = json.loads(os.environb.get(OPTIONS.encode(), b"").strip() or "{}")
    except ValueError as error:
        raise invalid(f"{OPTIONS} is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise invalid(f'{OPTIONS} must be a JSON object, such as {{"lanes": 2}}')
    return given


@dataclass(frozen=True)
class Settings(settings.Settings):
    drafts: bool = option(True, to_flag)

    @classmethod
    def of(cls, model: Any, ib_device: str | None, gpu_id: int) -> "Settings":
        given, defaults = _read_options(), dict[str, Any](model=_default_label(model))
        # Like SGLang's own back ends it listens on the network, but only if it can tell its peers.
        secret = os.getenv("KVLANE_SECRET_FILE") or os.getenv("KVLANE_SECRET")
        if secret or given.get("secret_file") or given.get("allow_unauthenticated"):
            defaults["listen"] = f"{bracketed(get_local_ip_auto())}:0"
        if cards := get_ib_devices_for_gpu(ib_device, gpu_id):
            names = [name.strip() for name in cards.split(",")]
            defaults["devices"] = [name if ":" in name else f"{name}:1" for name in names if name]
        return cls.read(OPTIONS, defaults | given, get_local_ip_auto)
