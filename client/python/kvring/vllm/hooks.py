"""What vLLM has no connector call for: sleep, weights and adapters being read or changed, a reset,
holding a request back, and the moment before its admission.

This is the one place where the connector wraps vLLM's own methods. A worker's wrappers only tell
listeners, and then do what the method always did. `coverage.workers` says which methods they are.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from kvring.vllm.coverage.rules import say_unknown
from kvring.vllm.coverage.workers import METHODS, WEIGHT_WRITERS, Effect, effect_of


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


def _before_sleep(level: int = 1, *_: Any, **__: Any) -> None:
    _tell("memory_goes")
    if level > 1:
        _tell("weights_change")


def _before_discard(tags: Any = None, *_: Any, **__: Any) -> None:
    if _covers_kv(tags):
        _tell("memory_goes")
    if tags is None or "weights" in tags:
        _tell("weights_change")


def _before_wake_up(tags: Any = None, *_: Any, **__: Any) -> None:
    """The memory is mapped again only in the next step, and so after the wake-up."""
    if _covers_kv(tags):
        _tell("memory_is_back")


def _before_new_weights(*_: Any, **__: Any) -> None:
    _tell("weights_change")


_BEFORE: dict[Effect, Callable[..., None]] = {
    Effect.SLEEP: _before_sleep,
    Effect.DISCARD: _before_discard,
    Effect.WAKE_UP: _before_wake_up,
    Effect.NEW_WEIGHTS: _before_new_weights,
}


def _family(base: type) -> Iterator[type]:
    yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _family(child)


def _wrap(owner: type, name: str, before: Callable[..., None]) -> None:
    method = vars(owner).get(name)
    if not inspect.isfunction(method) or hasattr(method, "tells_kvring"):
        return

    @functools.wraps(method)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        before(*arguments, **options)
        return method(self, *arguments, **options)

    wrapper.tells_kvring = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def _wrap_worker(worker: type) -> None:
    """Its bases include its mixins and any worker extension."""
    for owner in worker.__mro__[:-1]:
        names = [name for name in vars(owner) if not name.startswith("_")]
        for name in names:
            if before := _BEFORE.get(effect_of(name)):
                _wrap(owner, name, before)
        unknown = [n for n in names if n not in METHODS and inspect.isfunction(vars(owner)[n])]
        if unknown and owner.__module__.startswith("vllm."):
            say_unknown(
                ", ".join(f"{owner.__name__}.{name}" for name in unknown),
                "only a call whose name speaks of weights counts as new weights",
            )


def listen(listener: Listener) -> None:
    """For a worker's process, where the class of its worker has been imported by now."""
    from vllm.v1.worker.worker_base import WorkerBase

    _listeners.add(listener)
    for worker in _family(WorkerBase):
        _wrap_worker(worker)
    for module, class_name, name in WEIGHT_WRITERS:
        if owner := getattr(sys.modules.get(module), class_name, None):
            _wrap(owner, name, _before_new_weights)


def rewrite_hashes(request: Any, rewrite: Callable[[int, bytes], bytes]) -> None:
    """Passes the request's block hashes, now and later, through `rewrite` with their numbers."""
    hasher, plain = request._block_hasher, list(request.block_hashes)

    def rewriting_hasher(request: Any) -> list[bytes]:
        # vLLM chains from the last hash. From a rewritten one, a block's hash would depend on
        # whether its tokens came in the prompt or were generated.
        shown = request.block_hashes
        del plain[len(shown) :]
        request.block_hashes = plain
        try:
            plain.extend(hasher(request))
        finally:
            request.block_hashes = shown
        return [rewrite(number, plain[number]) for number in range(len(shown), len(plain))]

    request.block_hashes[:] = [rewrite(number, value) for number, value in enumerate(plain)]
    request._block_hasher = rewriting_hasher


def around_prefix_cache_reset(manager: Any, around: Callable[[Callable[[], bool]], bool]) -> None:
    manager.reset_prefix_cache = functools.partial(around, manager.reset_prefix_cache)


def after_publishing(publisher: Any, after: Callable[[list[Any]], None]) -> Callable[[Any], None]:
    """`after` gets the events of each batch. Returns a way to publish that does not call it."""
    publish: Callable[[Any], None] = publisher.publish

    def wrapper(batch: Any) -> None:
        publish(batch)
        after(batch.events)

    publisher.publish = wrapper
    return publish


class _RefusedError(Exception):
    pass


def guard_admission(
    manager: Any, is_held_back: Callable[[Any], bool], may_load: Callable[[str, int], bool]
) -> None:
    """To vLLM a refused request does not fit, so it stays in the queue and none passes it.

    `may_load` gets a request's id and the tokens to be loaded, once vLLM has found that it fits.
    That is at the first call that changes anything, so a refusal there leaves nothing to undo.
    """
    allocate, adopt = manager.allocate_slots, manager.coordinator.allocate_new_computed_blocks

    def allocate_unless_refused(request: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return None if is_held_back(request) else allocate(request, *arguments, **options)
        except _RefusedError:
            return None

    def adopt_unless_refused(**options: Any) -> Any:
        tokens = options["num_external_computed_tokens"]
        if tokens and not may_load(options["request_id"], tokens):
            raise _RefusedError
        return adopt(**options)

    manager.allocate_slots = allocate_unless_refused
    manager.coordinator.allocate_new_computed_blocks = adopt_unless_refused


def cached_tokens(manager: Any, request: Any) -> int:
    """In vLLM's own cache. The manager's method for this can also publish events."""
    if not manager.enable_caching:
        return 0
    hit = manager.coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)
    return int(hit[1])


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


def around_checkpoints(around: Callable[[Any, Any, Any], Any]) -> None:
    """`around` gets a model, its ModelConfig and the tensors for it, and returns the tensors."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    read = DefaultModelLoader.get_all_weights
    if hasattr(read, "tells_kvring"):
        return

    @functools.wraps(read)
    def wrapper(self: Any, model_config: Any, model: Any) -> Any:
        return around(model, model_config, read(self, model_config, model))

    wrapper.tells_kvring = True  # type: ignore[attr-defined]
    DefaultModelLoader.get_all_weights = wrapper


def before_repacking(before: Callable[[Any, Any], None]) -> None:
    """`before` gets each model, as its loader has left it, and its ModelConfig."""
    from vllm.model_executor.model_loader import utils

    name = "process_weights_after_loading"
    repack = getattr(utils, name)
    if hasattr(repack, "tells_kvring"):
        return

    @functools.wraps(repack)
    def wrapper(model: Any, model_config: Any, *arguments: Any, **options: Any) -> Any:
        before(model, model_config)
        return repack(model, model_config, *arguments, **options)

    wrapper.tells_kvring = True  # type: ignore[attr-defined]
    for module in list(sys.modules.values()):  # loaders import it by name
        if getattr(module, "__dict__", {}).get(name) is repack:
            setattr(module, name, wrapper)
