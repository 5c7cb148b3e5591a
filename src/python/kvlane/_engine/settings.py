"""What an operator sets for all of a server's workers, and what follows for each of them."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from .._agent import Agent
from .._arguments import to_float, to_text
from .._errors import invalid

MAX_SECONDS = 7 * 24 * 3600

_AGENT_PARAMETERS = inspect.signature(Agent).parameters
AGENT_OPTIONS = tuple(name for name in _AGENT_PARAMETERS if name not in ("cache", "device"))

_Self = TypeVar("_Self", bound="Settings")


def option(default: object, check: Callable[[str, Any], object]) -> Any:
    return field(default=default, metadata={"check": check})


def bracketed(host: str) -> str:
    """As a host stands before a port, where an IPv6 address needs brackets."""
    return f"[{host.strip('[]')}]" if ":" in host else host


def _add_to_port(name: str, address: str, offset: int) -> str:
    """A port of 0, or none, stays so. The agent judges the rest of the address."""
    match = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", to_text(name, address))
    if match is None or int(match[2]) == 0:
        return address
    port = int(match[2]) + offset
    if port > 65535:
        raise invalid(f"{name} is {address!r}, so worker {offset} would need port {port}")
    return f"{match[1]}:{port}"


def without_ports(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a worker's second agent, which only pulls, and so leaves any fixed port to the first."""
    ends = {"listen": ":0", "advertise": ""}
    return {
        name: re.sub(r":[0-9]+$", ends[name], value)
        if name in ends and isinstance(value, str)
        else value
        for name, value in options.items()
    }


def label_model(architecture: str, sizes: dict[str, int], rope: Mapping[str, Any] | None) -> str:
    """What two servers of one model have in common, wherever it is mounted."""
    # K is stored after RoPE, which operators often override.
    turns = {
        name: f"{rope[name]:g}" for name in ("rope_theta", "factor") if rope and rope.get(name)
    }
    return " ".join([architecture, *(f"{name}={value}" for name, value in (sizes | turns).items())])


@dataclass(frozen=True)
class Settings:
    """An engine's own settings are further fields, each made by `option`."""

    agent: dict[str, Any]
    find_host: Callable[[], str]  # This host's address, as the engine tells it to others.
    model: str = option("", to_text)

    @classmethod
    def read(
        cls: type[_Self], where: str, given: Mapping[str, Any], find_host: Callable[[], str]
    ) -> _Self:
        """`where` tells an operator where the options were given."""
        checks = {each.name: each.metadata["check"] for each in fields(cls) if each.metadata}
        known = (*checks, *AGENT_OPTIONS)
        if unknown := [name for name in given if name not in known]:
            raise invalid(
                f"{where} has {', '.join(map(repr, unknown))}; kvlane takes {', '.join(known)}"
            )
        own = {name: check(name, given[name]) for name, check in checks.items() if name in given}
        agent = {name: given[name] for name in AGENT_OPTIONS if name in given}
        return cls(agent, find_host, **own)

    @property
    def lease_seconds(self) -> float:
        default = _AGENT_PARAMETERS["lease_seconds"].default
        return to_float("lease_seconds", self.agent.get("lease_seconds", default))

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
            options["advertise"] = bracketed(self.find_host())
        return options
