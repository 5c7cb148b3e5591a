"""vLLM's configuration in kvlane's terms, and what of it can't be served."""

from dataclasses import dataclass
from functools import partial

from vllm import __version__ as vllm_version
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.utils.network_utils import get_ip

from .._arguments import to_flag, to_int, to_seconds, to_text
from .._engine import settings
from .._engine.settings import MAX_SECONDS, label_model, option
from .._engine.version import MAX_NAME_BYTES
from .._errors import Error, invalid


def unsupported(what: str, way_out: str = "") -> Error:
    return Error("unsupported", f"KvlaneConnector doesn't support {what}{way_out}")


def number_worker(config: VllmConfig) -> tuple[int, int]:
    """Among the workers of its scheduler, and among those of all data-parallel ranks."""
    parallel = config.parallel_config
    rank = parallel.rank % parallel.world_size
    return rank, parallel.data_parallel_index * parallel.world_size + rank


def _check_supported(config: VllmConfig) -> None:
    warned_of_sleep = hasattr(KVConnectorBase_V1, "unregister_kv_caches")
    if config.model_config.enable_sleep_mode and not warned_of_sleep:
        raise unsupported(f"--enable-sleep-mode on vLLM {vllm_version}")
    # vLLM compares whole blocks of one type, so it would fail short prompts, windows and
    # conversions. A MultiConnector's child sees the server's own setting only in the current one.
    for each in filter(None, (config, get_current_vllm_config_or_none())):
        if getattr(each.kv_transfer_config, "enable_kv_checksum", False):
            raise unsupported("enable_kv_checksum", "; leave it out")


def _default_label(config: VllmConfig) -> str:
    model = config.model_config
    sizes = {
        "layers": model.get_total_num_hidden_layers(),
        "hidden": model.get_hidden_size(),
        "kv_heads": model.get_total_num_kv_heads(),
        "head_size": model.get_head_size(),
        "vocabulary": model.get_vocab_size(),
    }
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    return label_model(model.architecture, sizes, rope)


_to_seconds = partial(to_seconds, most=MAX_SECONDS)


def _to_version(name: str, value: str) -> str:
    if len(to_text(name, value).encode()) > MAX_NAME_BYTES:
        raise invalid(f"{name} may have up to {MAX_NAME_BYTES} bytes")
    return value


def _to_mode(name: str, value: str) -> str:
    if to_text(name, value) not in ("pull", "push"):
        raise invalid(f"{name} is {value!r}; it must be 'pull' or 'push'")
    return value


@dataclass(frozen=True)
class Settings(settings.Settings):
    weights_version: str = option("", _to_version)
    timeout_seconds: float = option(30, _to_seconds)
    transfer_mode: str = option("pull", _to_mode)
    push_timeout_seconds: float = option(300, _to_seconds)
    bidirectional_kv_xfer: bool = option(False, to_flag)
    decoder_kv_blocks_ttl: float = option(480, _to_seconds)
    kv_recompute_threshold: int = option(64, to_int)

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        _check_supported(config)
        given = config.kv_transfer_config.kv_connector_extra_config
        options = {"model": _default_label(config), **given}
        return cls.read("kv_connector_extra_config", options, get_ip)
