"""The connector's settings, from `kv_connector_extra_config`."""

from __future__ import annotations

from dataclasses import dataclass

from kvring.connector.settings import ServerSettings, read_switch, setting


@dataclass(frozen=True)
class Settings(ServerSettings):
    WHERE = "kv_connector_extra_config"

    layer_by_layer: bool = setting(read_switch, False)
    cache_media: bool = setting(read_switch, True)
    share_across_tp: bool = setting(read_switch, False)
    block_major: bool | None = setting(read_switch)  # by default wherever it is known to be safe
