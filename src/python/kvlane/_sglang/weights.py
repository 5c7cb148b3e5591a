"""Follows SGLang's updates of the weights. Each method hears a request, and SGLang's answer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_disagg, get_lora, get_serving

from .._engine.version import Version


def _origin_of(path: str) -> object:
    """SGLang also loads an adapter again after evicting it, which changes nothing."""
    return path, {file.name: file.stat().st_mtime_ns for file in Path(path).glob("adapter_*")}


class Weights:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._version = Version("")
        self._on_change = on_change
        self._name: object = None
        self._is_in_session = False
        self._is_replaced = False
        self._has_old_prefixes = False
        self._adapters: dict[str, str] = {}  # A name by its id, which differs between servers.
        for adapter in get_lora().lora_paths or ():
            self._adapters[adapter.lora_id] = adapter.lora_name
            self._version.load_adapter(adapter.lora_name, _origin_of(adapter.lora_path), False)
        self.follow_name()

    def follow_name(self) -> None:
        """A name that comes in mid-update is that of the update's result."""
        if (name := get_serving().weight_version) != self._name and not self._version.is_updating:
            self._version.rename(str(name))
            self._name = name

    def label(self, req: Any) -> str:
        self.follow_name()
        adapter = self._adapters.get(req.lora_id, req.lora_id)
        label = self._version.label(adapter)
        if self._has_old_prefixes:
            label += " + a prefix cache that needs /flush_cache"
        return label if adapter is None else f"{label} + adapter {adapter:.100}"

    def session_began(self, _: Any, answer: Any) -> None:
        if answer.success:
            self._is_in_session = True
            self._version.begin_update()
            self._on_change()

    def replaced(self) -> None:
        """The session has brought all of a trainer's weights, so their name says which they are."""
        self._is_replaced = True

    def session_ended(self, _: Any, answer: Any) -> None:
        if self._is_replaced and answer.success:
            self._version.replace(str(get_serving().weight_version))
        elif self._is_in_session and answer.success:
            self._version.finish_update()
        self._is_in_session = self._is_replaced = False
        self._on_change()

    def loaded(self, request: Any, outcome: tuple[bool, str]) -> None:
        """While it has requests, SGLang keeps its prefix cache beside the new weights."""
        if request.flush_cache and not outcome[0] and get_disagg().disaggregation_mode == "prefill":
            self._has_old_prefixes = True
        if not self._is_in_session:
            self._version.finish_update()
            self._on_change()

    def flushed(self, _: Any, has_succeeded: bool) -> None:
        self._has_old_prefixes &= not has_succeeded

    def ipc_ended(self, _: Any, outcome: tuple[bool, str]) -> None:
        """Unlike a load from disk, one that has failed is not rolled back."""
        if not outcome[0]:
            self._version.begin_update()
            self._on_change()

    def adapter_loaded(self, request: Any, answer: Any) -> None:
        if answer.success:
            path = getattr(request, "lora_path", None)
            self._adapters[request.lora_id] = request.lora_name
            self._version.load_adapter(request.lora_name, path and _origin_of(path), not path)
