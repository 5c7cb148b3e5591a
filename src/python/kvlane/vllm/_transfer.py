"""The weight transfer back end `kvlane`, in a worker.

A whole update happens within `update_weights`, so one that is refused has touched nothing.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import base
from vllm.utils.network_utils import get_ip

from .._agent import Agent
from .._engine.checkpoint import Checkpoint, find_folder
from .._engine.incoming import Incoming
from .._engine.settings import AGENT_OPTIONS, Settings, without_ports
from .._errors import Error
from .._fleet.ranks import together
from .._reading import WeightReader
from ._reload import Reload
from ._scheduling import logger
from ._settings import number_worker


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    """The server's own flags say all that is needed."""


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: str
    tickets: list[str]
    timeout_seconds: float = 600


def _connectors_options(config: VllmConfig) -> dict[str, Any]:
    """Those of kvlane's KV connector that suit a second agent."""
    flags = [vars(config.kv_transfer_config)] if config.kv_transfer_config else []
    for flag in flags:
        given = flag.get("kv_connector_extra_config") or {}
        flags.extend(given.get("connectors", ()))  # A MultiConnector's.
        if flag.get("kv_connector") == "KvlaneConnector":
            return without_ports({name: given[name] for name in AGENT_OPTIONS if name in given})
    return {}


class KvlaneWeightTransferEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        config = self.vllm_config
        own = config.additional_config if isinstance(config.additional_config, dict) else {}
        given = _connectors_options(config) | own.get("kvlane", {})
        self._rank, number = number_worker(config)
        self._options = Settings.read("additional_config", given, get_ip).agent_options(number)
        model = self.model_config
        folder = find_folder(model.model, model.revision, config.load_config.download_dir)
        self._checkpoint = Checkpoint(folder, model.hf_config.to_dict())
        self._reload = Reload(self.model, self.model_config, self.device)
        self._agent: Agent | None = None
        self._open()
        self.objection: Error | None = None  # That of the engine's core, to the next update.
        self.is_half_written = False
        self._version: str | None = None  # Of the last update, unless that has failed.

    def _open(self) -> Agent:
        if self._agent is None:
            self._agent = Agent(None, device=self.device, **self._options)
        return self._agent

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._open()

    def start_weight_update(self) -> None:
        """Nothing may change before the offers are checked."""

    def finish_weight_update(self) -> None:
        """`receive_weights` has left nothing to do."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # vLLM's own then waits for an accelerator, which a CPU build lacks.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """The workers of one model all succeed, or all raise. They may have several cores."""
        workers = get_world_group().cpu_group
        with contextlib.ExitStack() as stack:
            with together(workers):
                if self.objection is not None:
                    raise self.objection
                reader = WeightReader(
                    self._open(),
                    update_info.version,
                    update_info.tickets,
                    rank=self._rank,
                    ranks=self.parallel_config.world_size,
                    timeout_seconds=update_info.timeout_seconds,
                )
                incoming = Incoming(self._checkpoint, stack.enter_context(reader))
            is_previous = self._version is not None and self._version == reader.previous
            self.is_half_written, self._version = True, None
            with together(workers):
                self._reload.write(incoming, is_previous)
            self.is_half_written, self._version = False, update_info.version
        if (pull := reader.pull) is not None:
            pulled = update_info.version, pull.bytes, pull.transport
            logger.info("Weights %r: pulled %d bytes over %s", *pulled)

    def shutdown(self) -> None:
        if self._agent is not None:
            self._agent.close()
            self._agent = None
