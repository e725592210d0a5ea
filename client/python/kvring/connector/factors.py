"""A setting as the text of a factor. A change to any such text empties users' caches."""

from __future__ import annotations

import hashlib
import json
from typing import Any

_INCIDENTAL_CONFIG = {"_name_or_path", "_commit_hash", "transformers_version"}


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, dict):
        return {str(k): _plain(v) for k, v in value.items() if k not in _INCIDENTAL_CONFIG}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | None) else str(value)


def factor_text(value: Any) -> str:
    """Readable if it is short, and a digest if not."""
    text = json.dumps(_plain(value), sort_keys=True, separators=(",", ":"))
    return text if len(text) <= 200 else hashlib.sha256(text.encode()).hexdigest()
