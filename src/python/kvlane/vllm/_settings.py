"""vLLM's configuration in kvlane's terms, and what of it can't be served."""

from vllm import __version__ as vllm_version
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.utils.network_utils import get_ip

from .._engine import settings
from .._errors import Error


def unsupported(what: str, way_out: str = "") -> Error:
    return Error("unsupported", f"KvlaneConnector doesn't support {what}{way_out}")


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
    """What two servers of one model have in common, wherever it is mounted."""
    model = config.model_config
    fields = {
        "layers": model.get_total_num_hidden_layers(),
        "hidden": model.get_hidden_size(),
        "kv_heads": model.get_total_num_kv_heads(),
        "head_size": model.get_head_size(),
        "vocabulary": model.get_vocab_size(),
    }
    # K is stored after RoPE, which --hf-overrides often changes.
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    fields |= {name: f"{rope[name]:g}" for name in ("rope_theta", "factor") if rope.get(name)}
    return " ".join([model.architecture, *(f"{name}={value}" for name, value in fields.items())])


class Settings(settings.Settings):
    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        _check_supported(config)
        given = config.kv_transfer_config.kv_connector_extra_config
        options = {"model": _default_label(config), **given}
        return cls.read("kv_connector_extra_config", options, get_ip)
