"""Following which blocks the host holds."""

from __future__ import annotations

import ctypes
import errno
import struct
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from kvring import _arguments, _native
from kvring._errors import Error
from kvring._handle import CLOSED, Handle, slices
from kvring._native import lib

_EVENT = struct.Struct(_native.EVENT_FORMAT)
_MAX_EVENTS = 2048  # more than the sidecar sends at once
_TIERS = ("ram", "ssd")


class BlockEvent(NamedTuple):
    """After "reset", forget every block. "synced" ends a snapshot. Those two name no block."""

    kind: Literal["reset", "stored", "removed", "synced"]
    tier: Literal["ram", "ssd"] | None = None
    group: int = 0
    id: bytes = b""  # see `block_id`
    parent: bytes | None = None  # "stored": the block before it in its group, if that is known
    annex: bytes = b""  # "stored": empty if it has none, or none was asked for


def block_id(key: _arguments.Key) -> bytes:
    """The 16 bytes by which events name the block of this key."""
    content = _arguments.one_key(key)
    folded = ctypes.create_string_buffer(_native.BLOCK_ID_BYTES)
    _native.check(lib.kvr_block_id(content, len(content), folded))
    return folded.raw


def _event(fields: Any) -> BlockEvent:
    kind, tier, group, has_parent, name, parent, annex, annex_bytes, _ = fields
    word: Any = _native.EVENT_KINDS[kind]
    if word in ("reset", "synced"):
        return BlockEvent(word)
    place: Any = _TIERS[tier]
    content = ctypes.string_at(annex, annex_bytes) if annex_bytes else b""
    return BlockEvent(word, place, group, name, parent if has_parent else None, content)


class Subscription:
    """`Cache.subscribe` makes one. One thread at a time reads it, and any may close it."""

    def __init__(self, handle: Handle, pointer: ctypes.c_void_p) -> None:
        self._handle = handle
        self._pointer = pointer
        self._buffer = ctypes.create_string_buffer(_MAX_EVENTS * _EVENT.size)
        # Nobody waits for these, so a finaliser or a signal handler may close at any time.
        self._reading = threading.Lock()
        self._closing = threading.Lock()
        self._stopped = False

    @property
    def closed(self) -> bool:
        return self._closing.locked() or self._handle.closed

    def read(self, timeout: float | None = None, limit: int = 1024) -> list[BlockEvent]:
        """Up to `limit` events, as soon as there are any. Empty at the timeout, or once closed.

        It raises `Error` with EOPNOTSUPP while the sidecar is too old to have subscriptions, and
        with EUSERS while it has too many. A later read may succeed.
        """
        limit = min(_native.whole_number("limit", limit, 1, 2**63), _MAX_EVENTS)
        _native.check_timeout(timeout)
        if not self._reading.acquire(blocking=False):
            if self.closed:
                return []
            raise Error("another thread is reading this subscription", errno.EBUSY)
        try:
            return self._wait(timeout, limit)
        finally:
            self._reading.release()
            self._free_if_stopped()

    def close(self) -> None:
        """A read that waits returns at once."""
        if self._closing.acquire(blocking=False):
            self._call(lib.kvr_subscription_stop)
            self._stopped = True
            self._free_if_stopped()

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _call(self, function: Callable[..., Any]) -> int:
        """Through the handle, since closing the client frees the subscription too."""
        return self._handle.call(lambda _: function(self._pointer) or 0)

    def _wait(self, timeout: float | None, limit: int) -> list[BlockEvent]:
        events: list[BlockEvent] = []

        def read(_: object, timeout_ns: int) -> int:
            count: int = lib.kvr_subscription_read(self._pointer, self._buffer, limit, timeout_ns)
            rows = ctypes.string_at(self._buffer, max(count, 0) * _EVENT.size)
            events.extend(map(_event, _EVENT.iter_unpack(rows)))
            return count

        for timeout_ns in slices(timeout):
            code = CLOSED if self.closed else self._handle.call(read, timeout_ns)
            if code in (CLOSED, -errno.ESHUTDOWN) or _native.check(code) > 0:
                break
        return events

    def _free_if_stopped(self) -> None:
        """It keeps the lock, so nothing is read or freed again."""
        if self._stopped and self._reading.acquire(blocking=False):
            self._call(lib.kvr_unsubscribe)
