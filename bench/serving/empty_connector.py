"""A connector that does nothing. It shows what vLLM spends on having any connector at all."""

from __future__ import annotations

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


class NoCommands(KVConnectorMetadata):
    pass


class EmptyConnector(KVConnectorBase_V1, SupportsHMA):
    def get_num_new_matched_tokens(self, *_: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *_: Any) -> NoCommands:
        return NoCommands()

    def request_finished_all_groups(self, *_: Any) -> tuple[bool, None]:
        return False, None

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _ignore
    save_kv_layer = wait_for_save = _ignore
