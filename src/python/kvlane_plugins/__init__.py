"""The entry points by which serving engines find kvlane.

An engine runs them in each of its processes, whichever connector it uses. So they are apart from
the package `kvlane`, whose import loads UCX.
"""

import contextlib

_CONNECTOR = "KvlaneConnector"


def register_with_vllm() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # It is registered already.
        KVConnectorFactory.register_connector(_CONNECTOR, "kvlane.vllm", _CONNECTOR)

    # Dynamo, where it is installed, then passes prefill's answer to decode as it does NIXL's.
    with contextlib.suppress(ImportError):
        from dynamo.vllm.kv_connector_protocols import KV_CONNECTOR_PROTOCOLS

        KV_CONNECTOR_PROTOCOLS.setdefault(_CONNECTOR, KV_CONNECTOR_PROTOCOLS["NixlConnector"])
