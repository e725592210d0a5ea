"""What vLLM knows when it calls the connector, and does not pass on. It is read from the stack."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def outermost_transfer_config(own: Any) -> Any:
    """A MultiConnector shows each child only its own part, though the outer one is what counts."""
    for frame in _frames():
        names = frame.f_locals
        if type(names.get("self")).__name__ == "MultiConnector":
            own = names["self"]._kv_transfer_config
        elif getattr(names.get("cls"), "__name__", "") == "MultiConnector":
            own = names["vllm_config"].kv_transfer_config
    return own


def worker() -> Any:
    """The worker that is making its connector, or None."""
    from vllm.v1.worker.worker_base import WorkerBase

    selves = (frame.f_locals.get("self") for frame in _frames())
    return next((caller for caller in selves if isinstance(caller, WorkerBase)), None)


def event_publisher() -> Any:
    """That of the scheduler which is binding its connector, or None."""
    found = (getattr(frame.f_locals.get("self"), "kv_event_publisher", None) for frame in _frames())
    return next(filter(None, found), None)


def supported_layouts() -> tuple[list[str], list[Any]] | None:
    """While vLLM chooses the KV layout: its candidates, best first, and the layers' specs."""
    for frame in _frames():
        names = frame.f_locals
        if frame.f_code.co_name == "resolve_kv_cache_layout" and "candidates" in names:
            layouts = [layout.name for layout in names["candidates"]]
            return layouts, list(names.get("kv_cache_specs") or ())
    return None
