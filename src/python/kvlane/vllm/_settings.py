"""vLLM's configuration in kvlane's terms, and what of it can't be served."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from vllm import __version__ as vllm_version
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.utils.network_utils import get_ip

from .._agent import Agent
from .._arguments import to_float, to_text
from .._errors import Error, invalid

_AGENT_OPTIONS = tuple(inspect.signature(Agent).parameters)[1:]
_OWN_OPTIONS = ("model", "weights_version", "timeout_seconds")
_MAX_VERSION_BYTES = 512  # The prompt's stamp shares its label.
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


def unsupported(what: str, way_out: str = "") -> Error:
    return Error("unsupported", f"KvlaneConnector doesn't support {what}{way_out}")


def _check_supported(config: VllmConfig) -> None:
    for phase in ("decode", "prefill"):
        if getattr(config.parallel_config, f"{phase}_context_parallel_size") > 1:
            raise unsupported(f"--{phase}-context-parallel-size above 1")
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


def _add_to_port(name: str, address: str, offset: int) -> str:
    """A port of 0, or none, stays so. The agent judges the rest of the address."""
    match = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", to_text(name, address))
    if match is None or int(match[2]) == 0:
        return address
    port = int(match[2]) + offset
    if port > 65535:
        raise invalid(f"{name} is {address!r}, so worker {offset} would need port {port}")
    return f"{match[1]}:{port}"


@dataclass(frozen=True)
class Settings:
    model: str
    weights_version: str
    timeout_seconds: float
    agent: dict[str, Any]

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        _check_supported(config)
        given = config.kv_transfer_config.kv_connector_extra_config
        known = (*_OWN_OPTIONS, *_AGENT_OPTIONS)
        if unknown := [name for name in given if name not in known]:
            raise invalid(
                f"kv_connector_extra_config has {', '.join(map(repr, unknown))}; "
                f"KvlaneConnector takes {', '.join(known)}"
            )
        version = to_text("weights_version", given.get("weights_version", ""))
        if len(version.encode()) > _MAX_VERSION_BYTES:
            raise invalid(f"weights_version may have up to {_MAX_VERSION_BYTES} bytes")
        timeout = to_float("timeout_seconds", given.get("timeout_seconds", 30))
        if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise invalid(
                f"timeout_seconds is {timeout}; it must be above 0 and at most "
                f"{_MAX_TIMEOUT_SECONDS}"
            )
        model = to_text("model", given["model"]) if "model" in given else _default_label(config)
        agent = {name: given[name] for name in _AGENT_OPTIONS if name in given}
        return cls(model, version, timeout, agent)

    def agent_options(self, worker: int) -> dict[str, Any]:
        """For the worker with that number, which counts through all data-parallel ranks."""
        options = dict(self.agent)
        for name in ("listen", "advertise"):
            if options.get(name) is not None:
                options[name] = _add_to_port(name, options[name], worker)
        devices = options.get("devices")
        if isinstance(devices, list) and devices and all(isinstance(x, list) for x in devices):
            options["devices"] = devices[worker % len(devices)]
        # Workers share one configuration, but may be on several hosts.
        everywhere = str(options.get("listen")).startswith(("0.0.0.0:", "[::]:"))
        if everywhere and not options.get("advertise"):
            host = get_ip()
            options["advertise"] = f"[{host}]" if ":" in host else host
        return options
