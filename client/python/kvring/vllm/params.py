"""A request's `kv_transfer_params`, and the names in them that are not hints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvring.connector.retention import ERASE_TAG, TTL

SAVED_TOKENS = "kvring_saved_tokens"  # from the engine that prefilled
OTHER_PARAMS = (ERASE_TAG, TTL, SAVED_TOKENS)


def transfer_params(request: Any) -> Mapping[str, Any]:
    return request.kv_transfer_params or {}
