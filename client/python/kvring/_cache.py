"""Attaching, and submitting operations."""

from __future__ import annotations

import ctypes
import errno
import json
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvring import _arguments, _layout, _native
from kvring._arguments import Key, Keys
from kvring._errors import Error, UsageError
from kvring._handle import CLOSED, Handle
from kvring._native import lib
from kvring._operation import (
    Collector,
    Hint,
    Hit,
    Load,
    Lookup,
    Operation,
    Prefetch,
    Probe,
    Save,
    Token,
)
from kvring._subscription import Subscription

_ROOM_SECONDS = 1.0  # how long a submit waits for room among the operations in flight


@dataclass(frozen=True)
class Status:
    connected: bool
    problem: str  # why it is not connected
    instance: str
    route: str  # "shared", "cuda-ipc", "cuda-vmm", "staged", or "none" for a scheduler
    staged_because: str
    layers: int
    attaches: int
    protocol_version: int = 0  # as agreed with the sidecar
    # What the sidecar can do: "probe", "prefetch", "ram_only", "cancel", "retire", "erase", "hint",
    # "subscribe".
    features: frozenset[str] = frozenset()
    era: int = 0  # grows with each erasure; see `Cache.save`


class Cache:
    """An attached client; `attach` makes one. Any thread may use it.

    In each call `timeout` is in seconds. It is the time that the SSD and peers may take for a
    lookup (default 0.5), a prefetch or a hint (10), that the directory may take for a probe (0.5),
    and that a copy may take to start (5). A GPU copy waits for what `stream` has been given so far:
    a torch stream or a handle, by default torch's current.
    """

    def __init__(self, handle: Handle, groups: Sequence[_layout.Group]) -> None:
        self._handle = handle
        self._collector = Collector(handle)
        self._spans = [group.span for group in groups]
        self._current_stream = _layout.current_stream_of(groups)
        self._subscriptions: list[weakref.ref[Subscription]] = []
        self._layers = self.status().layers

    def probe(self, keys: Keys, *, timeout: float | None = None) -> Probe:
        """Tells what a lookup would give and cost. It reads and pins nothing, and is not a use."""
        operation = Probe(self._collector)
        self._submit(lib.kvr_probe, _search_request(keys, timeout), operation)
        return operation

    def prefetch(self, keys: Keys, *, timeout: float | None = None) -> Prefetch:
        """Reads the prefix into the sidecar's RAM at low priority, and leaves it unpinned.

        It goes on if the operation is dropped.
        """
        operation = Prefetch(self._collector)
        self._submit(lib.kvr_prefetch, _search_request(keys, timeout), operation)
        return operation

    def hint(
        self,
        keys: Keys,
        *,
        keep: float | None = None,
        rolling: bool = False,
        soon: bool = False,
        over: bool = False,
        ended: Literal["tool_call", "end_of_turn"] | None = None,
        timeout: float | None = None,
    ) -> Hint:
        """Says what is known of the conversation with these keys, once their saves have ended.

        `keep` holds the prefix in RAM for so many seconds, within the tenant's budget. It replaces
        the keep of the same keys, so 0 ends that. A `rolling` keep replaces the rolling ones of any
        leading part. `soon` says that the next request is about to come, and prefetches. `over`
        says that none will, and ends the rolling keep. `ended` is why the last answer ended.

        It goes on if the operation is dropped.
        """
        request = _search_request(keys, timeout)
        _arguments.put_hints(request, keep, ended, rolling=rolling, soon=soon, over=over)
        operation = Hint(self._collector)
        self._submit(lib.kvr_hint, request, operation)
        return operation

    def lookup(self, keys: Keys, *, timeout: float | None = None, ram_only: bool = False) -> Lookup:
        """Finds and pins the longest prefix of `keys` that can be loaded.

        With `ram_only`, nothing is read from the SSD or from peers.
        """
        request = _search_request(keys, timeout)
        request.flags = _native.RAM_ONLY if ram_only else 0
        operation = Lookup(self._collector)
        self._submit(lib.kvr_lookup, request, operation)
        return operation

    def save(
        self,
        keys: Keys,
        blocks: Any,
        parent: Key | None = None,
        *,
        timeout: float | None = None,
        fenced: bool = False,
        stream: Any = None,
        erase_tag: str | None = None,
        ttl: float | None = None,
        era: int = 0,
        annexes: Sequence[Key | None] | None = None,
    ) -> Save:
        """Stores `blocks` under `keys`. Leave them unchanged until the operation ends.

        `blocks` is a list of indices, or one such list for each group; None leaves a position out.
        `parent` is the key before `keys[0]`. With `fenced`, nothing is read before `signal()`.

        Its new blocks can be erased by `erase_tag`, and live at most `ttl` seconds. Give the `era`
        that `status()` had when these data came to be, and it stores nothing that was erased since.

        `annexes` has up to 16 KiB for each key, or None, for subscribers. A block keeps that of the
        key that names it. A sidecar without the feature "subscribe" stores the blocks alone.
        """
        request = self._copy_request(timeout, fenced, stream)
        if erase_tag is not None or ttl is not None or era:
            _arguments.put_terms(request, erase_tag, ttl, era)
        _arguments.put_keys(request, keys, parent)
        if annexes is not None:
            _arguments.put_annexes(request, annexes)
        lists, _ = _arguments.block_lists(blocks, len(self._spans))
        _arguments.put_blocks(request, lists, self._spans)
        operation = Save(self._collector)
        self._submit(lib.kvr_save, request, operation)
        return operation

    def load(
        self,
        hit: Hit | Token,
        blocks: Any,
        *,
        first: int = 0,
        by_layer: bool = False,
        timeout: float | None = None,
        fenced: bool = False,
        stream: Any = None,
    ) -> Load:
        """Writes the hit into `blocks`, from its key number `first` for as far as both go.

        With `by_layer`, each layer is finished in all blocks before the next one begins.
        """
        if not isinstance(hit, Hit | Token):
            raise UsageError(f"a load needs a Hit or its token, not {type(hit).__name__}")
        token = hit._token if isinstance(hit, Hit) else hit
        lists, nested = _arguments.block_lists(blocks, len(self._spans))
        first = _native.whole_number("first", first)
        asked = max(span * len(indices) for span, indices in zip(self._spans, lists, strict=True))
        count = max(min(asked, token.keys - first), 0)
        if count < asked:
            lists = [
                indices[: count // span] for span, indices in zip(self._spans, lists, strict=True)
            ]
        request = self._copy_request(timeout, fenced, stream)
        request.flags |= _native.BY_LAYER if by_layer else 0
        request.lease = _native.Lease(token.boot_id, token.number)
        request.first_key, request.key_count = first, count
        _arguments.put_blocks(request, lists, self._spans)
        groups = list(zip(self._spans, lists, strict=True))
        operation = Load(self._collector, groups, nested, self._layers)
        if count > 0:
            self._submit(lib.kvr_load, request, operation)
        else:
            operation._end(_native.Result())
            self._collector.file(operation)
        return operation

    def subscribe(self, annexes: bool = False) -> Subscription:
        """Follows which blocks of this namespace the host holds, in RAM and on SSD.

        It succeeds without a sidecar, and before the last shard has attached.
        """
        if not isinstance(annexes, bool):
            raise UsageError(f"annexes is {annexes!r}; give True or False")
        pointer = ctypes.c_void_p()
        flags = _native.WITH_ANNEXES if annexes else 0
        self._check(self._handle.call(lib.kvr_subscribe, flags, pointer))
        subscription = Subscription(self._handle, pointer)
        self._subscriptions.append(weakref.ref(subscription, self._subscriptions.remove))
        return subscription

    def retire(self) -> None:
        """Says that no engine will enter this namespace again, as when its weights are replaced.

        If this instance is the last to leave, its blocks are evicted first, until one attaches.
        """
        self._check(self._handle.call(lib.kvr_retire))

    def poll(self) -> list[Operation[Any]]:
        """The operations that have ended since the last call and were not waited for."""
        return self._collector.report()

    def fileno(self) -> int:
        """For an event loop: `poll()`, then sleep on this until there may be more."""
        descriptor = self._check(self._handle.call(lib.kvr_fd))
        if self._collector.ended():
            self._collector.wake()
        return descriptor

    def status(self) -> Status:
        status = _native.Status(ctypes.sizeof(_native.Status))
        self._check(self._handle.call(lib.kvr_get_status, status))
        return Status(
            connected=bool(status.connected),
            problem=status.problem.decode(errors="replace"),
            instance=status.instance.decode(),
            route=_native.ROUTES[status.route],
            staged_because=status.staged_because.decode(errors="replace"),
            layers=status.layer_count,
            attaches=status.attaches,
            protocol_version=status.protocol_version,
            era=status.era,
            features=frozenset(
                name for bit, name in enumerate(_native.FEATURES) if status.features >> bit & 1
            ),
        )

    def close(self) -> None:
        """Cancels what has not started, waits for what has, and releases every hit.

        Ctrl-C ends the wait for a copy that a frozen sidecar holds. The attached tensors are then
        never freed, and the blocks of that copy must not be used again.
        """
        for reference in self._subscriptions.copy():
            if subscription := reference():
                subscription.close()
        self._collector.collect_ended()
        self._handle.close()

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _copy_request(self, timeout: float | None, fenced: bool, stream: Any) -> _native.Request:
        request = _new_request(timeout)
        request.flags = _native.FENCED if fenced else 0
        handle = (
            self._current_stream() if stream is None else getattr(stream, "cuda_stream", stream)
        )
        request.stream = _native.whole_number("stream", handle, most=2**64 - 1)
        return request

    @staticmethod
    def _check(code: int) -> int:
        if code == CLOSED:
            raise Error("the cache is closed", -code)
        return _native.check(code)

    def _submit(
        self, function: Callable[..., int], request: _native.Request, operation: Operation[Any]
    ) -> None:
        identifier = ctypes.c_uint64()
        give_up = time.monotonic() + _ROOM_SECONDS
        with self._collector.lock:
            pause = 0.0
            while (code := self._handle.call(function, request, identifier)) == -errno.EAGAIN:
                if time.monotonic() > give_up:
                    break
                time.sleep(pause)
                pause = 0.0005
                self._collector.collect_ended()
            if code in (-errno.EAGAIN, -errno.ENOTCONN):
                operation._fail(code, "too many operations wait for the sidecar")
            else:
                self._check(code)
            self._collector.file(operation, identifier.value)


def _new_request(timeout: float | None) -> _native.Request:
    return _native.Request(ctypes.sizeof(_native.Request), timeout_ns=_native.nanoseconds(timeout))


def _search_request(keys: Keys, timeout: float | None) -> _native.Request:
    request = _new_request(timeout)
    _arguments.put_keys(request, keys)
    return request


def _factor(name: Any, value: Any) -> _native.Factor:
    """Anything but text goes as JSON: str() of an object could hold its address, or too little."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        raise UsageError(
            f"factor {name!r} is {value!r}; give text, a number or JSON data"
        ) from None
    return _native.Factor(
        _native.c_text("a factor's name", name), _native.c_text(f"factor {name!r}", text)
    )


def attach(
    tensors: Any = None,
    factors: Mapping[str, Any] | None = None,
    *,
    socket: str | os.PathLike[str] | None = None,
    instance: str | None = None,
    shard: int = 0,
    shards: int = 1,
    timeout: float | None = None,
) -> Cache:
    """Attaches an engine's KV memory to the sidecar. It succeeds without a sidecar too.

    `tensors` is a numpy or torch tensor with blocks along axis 0, a list or dict of them with one
    entry a layer, a list of `Group`, or None for a scheduler. `factors` names everything that
    decides the bytes under a key. The `shards` workers of one start of one engine, and its
    scheduler, give the same `instance`. `timeout` bounds the wait for the sidecar.
    """
    if not isinstance(factors, Mapping | None):
        raise UsageError(f"factors is a dict of names and values, not {type(factors).__name__}")
    groups = _layout.groups_of(tensors)
    pairs = [_factor(name, value) for name, value in (factors or {}).items()]
    options = _native.AttachOptions(
        size=ctypes.sizeof(_native.AttachOptions),
        socket=None if socket is None else os.fsencode(socket),
        instance=None if instance is None else _native.c_text("instance", instance),
        factors=(_native.Factor * len(pairs))(*pairs),
        factor_count=len(pairs),
        groups=(_native.Group * len(groups))(*map(_layout.native_group, groups)),
        group_count=len(groups),
        shard=_native.whole_number("shard", shard),
        shard_count=_native.whole_number("shards", shards, 1),
        timeout_ns=_native.nanoseconds(timeout),
    )
    pointer = ctypes.c_void_p()
    _native.check(lib.kvr_attach(options, pointer))
    return Cache(Handle(pointer, groups), groups)
