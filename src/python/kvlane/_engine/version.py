"""Which weights a server has now, as a label that its offers and pulls carry."""

import hashlib
import secrets
from collections import Counter

MAX_NAME_BYTES = 512  # A prompt's stamp shares the label.


class Version:
    """Two servers agree if they have one name, and as many updates since they got it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._updates = 0
        self._unfinished = ""  # Text that no other server has.
        self._adapter_loads: Counter[str] = Counter()
        self._adapter_origins: dict[str, object] = {}

    @property
    def is_updating(self) -> bool:
        return bool(self._unfinished)

    def begin_update(self) -> None:
        self._unfinished = f" + an unfinished update {secrets.token_hex(8)}"

    def finish_update(self) -> None:
        self._unfinished = ""
        self._updates += 1

    def rename(self, name: str) -> None:
        """A name that stays the same says nothing about the updates since it was given."""
        encoded = name.encode(errors="backslashreplace")
        if len(encoded) > MAX_NAME_BYTES:
            encoded = hashlib.sha256(encoded).hexdigest().encode()
        if encoded.decode() != self._name:
            self._name, self._updates = encoded.decode(), 0

    def replace(self, name: str) -> None:
        """All weights are now those that a trainer has given that name, whatever came before."""
        self.rename(name)
        self._updates, self._unfinished = 0, ""

    def load_adapter(self, adapter: str, origin: object, is_forced: bool) -> bool:
        """Whether that has replaced other weights of the adapter."""
        if not is_forced and self._adapter_origins.get(adapter) == origin:
            return False
        self._adapter_origins[adapter] = origin
        self._adapter_loads[adapter] += 1
        return self._adapter_loads[adapter] > 1

    def label(self, adapter: str | None = None) -> str:
        text = self._name + self._unfinished
        if self._updates:
            text += f" + update {self._updates}"
        if adapter is not None and self._adapter_loads[adapter] > 1:
            text += f" + adapter load {self._adapter_loads[adapter]}"
        return text.lstrip()
