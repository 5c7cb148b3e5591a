"""Decode finds prefill's agents at prefill's bootstrap server, where each rank has registered."""

import dataclasses
import itertools
import logging
from typing import Any

import requests
from sglang.srt.disaggregation.common.conn import PrefillServerInfo

from .._errors import Error

_ALL = dict.fromkeys(["prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank"], -1)
_LOOPBACK = "127.0.0.1:"


class Prefills:
    def __init__(self, servers: dict[str, PrefillServerInfo], log: logging.Logger) -> None:
        """SGLang takes a server out of `servers` when its heartbeats stop."""
        self._servers = servers
        self._log = log
        self._ranks: dict[str, dict[int, tuple[str, ...]]] = {}

    def learn(self, address: str) -> bool:
        """In place of SGLang's own, which refuses another page size or dtype by ending decode."""
        if address in self._servers:
            return True
        try:
            answer = requests.get(f"http://{address}/route", _ALL, timeout=5)
            answer.raise_for_status()
            known = {field.name for field in dataclasses.fields(PrefillServerInfo)}
            fields = {name: value for name, value in answer.json().items() if name in known}
            self._servers[address] = PrefillServerInfo(**fields)
        except Exception as error:  # A client names the address, so anything may answer.
            self._log.error("No prefill has answered at %r: %s", address, error)
            return False
        self._ranks[address] = {}
        return True

    def find(self, receiver: Any, dp_rank: int) -> tuple[str, ...]:
        """The introductions of that data-parallel rank's agents."""
        address = receiver.bootstrap_addr
        if (server := self._servers.get(address)) is None:
            raise Error("peer_lost", f"the prefill at {address} has stopped answering")
        if server.transfer_backend != "kvlane":
            raise Error(
                "mismatch",
                f"the prefill at {address} uses {server.transfer_backend}; give both servers "
                "--disaggregation-transfer-backend kvlane",
            )
        if dp_rank not in self._ranks[address]:
            places = itertools.product(range(server.attn_tp_size), range(server.pp_size))
            rows = [receiver._get_bootstrap_info_from_server(dp_rank, 0, *each) for each in places]
            if not all(rows):
                raise Error("peer_lost", f"the prefill at {address} lacks ranks for DP {dp_rank}")
            self._ranks[address][dp_rank] = tuple(str(row.get("rank_ip")) for row in rows)
        return self._ranks[address][dp_rank]

    def doubt(self, address: str, ranks: tuple[str, ...]) -> str:
        """Forgets agents that may have restarted. Returns any advice on why they failed."""
        self._ranks.get(address, {}).clear()
        if address.startswith(_LOOPBACK) or not any(_LOOPBACK in rank for rank in ranks):
            return ""
        return "; prefill listens on loopback, so to cross hosts set KVLANE_SECRET_FILE on both"
