"""The vLLM connector. Only `KvringConnector` imports vLLM, when it is first asked for.

vllm serve MODEL --kv-transfer-config '{"kv_connector": "KvringConnector", "kv_role": "kv_both"}'
"""

from __future__ import annotations

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "KvringConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvring.vllm.connector import KvringConnector

    return KvringConnector


def register() -> None:
    """vLLM calls this as a plugin, so that the connector's name is enough to find it, and so
    that the connector sees the weights being loaded."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvring.vllm import hooks, identity

    hooks.when_a_worker_is_made(identity.watch_loading)
    try:
        KVConnectorFactory.register_connector("KvringConnector", __name__, "KvringConnector")
    except ValueError:  # plugins may be loaded more than once
        return
