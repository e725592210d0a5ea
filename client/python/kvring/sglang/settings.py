"""The connector's settings, and what its other files share."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from kvring.connector.settings import ServerSettings

logger = logging.getLogger("sglang.kvring")


class UnsupportedError(Exception):
    """Says why this engine's KV cannot be cached."""


@dataclass(frozen=True)
class Settings(ServerSettings):
    WHERE = "linker_extra_config"
