"""The envelope in which vLLM and SGLang carry an orchestrator's wishes for a request."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from kvring.connector.retention import TERMS, unreadable_terms

ACTION_TYPE, ACTION_VERSION = "kvring.hint", "1"


def with_kv_hints(
    params: Mapping[str, Any], request: Any, warn: Callable[[str], None]
) -> dict[Any, Any]:
    """They override the caller's `params`, but a null takes no erase tag or time to live away."""
    given = dict(params)
    actions = getattr(getattr(request, "kv_hints", None), "actions", None)
    for action in actions if isinstance(actions, list | tuple) else ():
        if getattr(action, "action_type", None) != ACTION_TYPE:
            continue
        if action.action_version == ACTION_VERSION and isinstance(action.payload, Mapping):
            for name, value in action.payload.items():
                if value is not None or name not in TERMS:
                    given[name] = value
        else:
            given |= unreadable_terms(action.payload)
            warn(
                f"a request's {ACTION_TYPE} action is ignored: it must be of version "
                f"'{ACTION_VERSION}', with an object as its payload"
            )
    return given
