"""Events for which vLLM has no connector call: sleep, new weights, an adapter being read, a reset.

This is the one place where the connector wraps vLLM's own methods. Each wrapper only tells
listeners, and then does what the method always did.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol


class Listener(Protocol):
    def memory_goes(self) -> None: ...
    def memory_is_back(self) -> None: ...
    def weights_change(self) -> None: ...


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def _tell(event: str, *arguments: Any) -> None:
    for listener in list(_listeners):
        getattr(listener, event)(*arguments)


def _covers_kv(tags: Any = None) -> bool:
    return tags is None or "kv_cache" in tags


def _before_sleep(*_: Any, **__: Any) -> None:
    _tell("memory_goes")


def _before_discard(tags: Any = None) -> None:
    if _covers_kv(tags):
        _tell("memory_goes")


def _before_wake_up(tags: Any = None) -> None:
    """The memory is mapped again only in the next step, and so after the wake-up."""
    if _covers_kv(tags):
        _tell("memory_is_back")


def _before_new_weights(*_: Any, **__: Any) -> None:
    _tell("weights_change")


_WORKER_METHODS: dict[str, Callable[..., None]] = {
    "sleep": _before_sleep,
    "discard": _before_discard,
    "wake_up": _before_wake_up,
    "reload_weights": _before_new_weights,
    "update_weights": _before_new_weights,
    "finish_weight_update": _before_new_weights,
}


def _family(base: type) -> Iterator[type]:
    yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _family(child)


def _wrap(owner: type, name: str, before: Callable[..., None]) -> None:
    method = vars(owner).get(name)
    if method is None or hasattr(method, "tells_kvring"):
        return

    @functools.wraps(method)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        before(*arguments, **options)
        return method(self, *arguments, **options)

    wrapper.tells_kvring = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def listen(listener: Listener) -> None:
    """For a worker's process, where the class of its worker has been imported by now."""
    from vllm.v1.worker.worker_base import WorkerBase

    _listeners.add(listener)
    for owner in _family(WorkerBase):
        for name, before in _WORKER_METHODS.items():
            _wrap(owner, name, before)


def around_prefix_cache_reset(manager: Any, around: Callable[[Callable[[], bool]], bool]) -> None:
    manager.reset_prefix_cache = functools.partial(around, manager.reset_prefix_cache)


def refuse_blocks(manager: Any, is_refused: Callable[[Any], bool]) -> None:
    """To vLLM such a request does not fit, so it stays in the queue and none passes it."""
    allocate = manager.allocate_slots

    def allocate_unless_refused(request: Any, *arguments: Any, **options: Any) -> Any:
        return None if is_refused(request) else allocate(request, *arguments, **options)

    manager.allocate_slots = allocate_unless_refused


def around_adapters(
    manager: Any,
    read: Callable[[Any, Callable[[], Any]], Any],
    removed: Callable[[int], None],
) -> None:
    """For a worker's LoRA manager. `read` gets the request, and vLLM's own way to read it."""
    load_adapter, remove_adapter = manager._load_adapter, manager.remove_adapter

    def load(lora_request: Any) -> Any:
        return read(lora_request, lambda: load_adapter(lora_request))

    def remove(adapter_id: int) -> Any:
        removed(adapter_id)
        return remove_adapter(adapter_id)

    manager._load_adapter, manager.remove_adapter = load, remove


def when_a_worker_is_made(before: Callable[..., None]) -> None:
    """`before` gets the arguments of its constructor."""
    from vllm.v1.worker.worker_base import WorkerBase

    _wrap(WorkerBase, "__init__", before)


def before_repacking(before: Callable[[Any, Any], None]) -> None:
    """`before` gets each model, as its loader has left it, and its ModelConfig."""
    from vllm.model_executor.model_loader import utils

    repack = utils.process_weights_after_loading
    if hasattr(repack, "tells_kvring"):
        return

    @functools.wraps(repack)
    def wrapper(model: Any, model_config: Any, *arguments: Any, **options: Any) -> Any:
        before(model, model_config)
        return repack(model, model_config, *arguments, **options)

    wrapper.tells_kvring = True  # type: ignore[attr-defined]
    for module in list(sys.modules.values()):  # loaders import it by name
        if getattr(module, "__dict__", {}).get(repack.__name__) is repack:
            setattr(module, repack.__name__, wrapper)
