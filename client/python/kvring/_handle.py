"""The C client, made safe to close while other threads, or the garbage collector, use it."""

from __future__ import annotations

import ctypes
import errno
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from kvring._errors import Error
from kvring._native import lib

CLOSED = -errno.EBADF

# A signal handler runs only between calls into C, so no call waits for longer than this.
_SLICE_SECONDS = 0.1
_EXIT_SECONDS = 3.0  # a little more than the library waits for a goodbye when no copy is left


def slices(timeout: float | None) -> Iterator[int]:
    """Timeouts in nanoseconds that add up to `timeout`; at least one."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > _SLICE_SECONDS:
        yield int(_SLICE_SECONDS * 1e9)
    yield int(max(left, 0) * 1e9)


class Handle:
    def __init__(self, pointer: ctypes.c_void_p, memory: object) -> None:
        self._pointer = pointer
        self._memory = memory  # the sidecar may write to it until kvr_close() returns
        self._pid = os.getpid()
        self._callers: list[int] = []  # thread ids; appending and removing are atomic
        self._closing = threading.RLock()
        self._abandoned = False
        self.closed = False

    def call(self, function: Callable[..., int], *arguments: Any) -> int:
        """Gives CLOSED after close(). It takes no lock, so a finaliser may call it at any time."""
        thread = threading.get_ident()
        self._callers.append(thread)
        try:
            return CLOSED if self.closed else function(self._pointer, *arguments)
        finally:
            self._callers.remove(thread)

    def try_to_close(self, timeout_ns: int) -> bool:
        """True once no copy is left, also if another thread is the one that closes."""
        self.closed = True
        if os.getpid() != self._pid:
            return True
        if not self._closing.acquire(timeout=timeout_ns / 1e9):
            return False
        try:
            # No call waits for long. This thread's own can be below us only in a signal handler,
            # which Python runs outside the C call.
            while set(self._callers) - {threading.get_ident()}:
                time.sleep(0.001)
            if self._pointer and lib.kvr_shutdown(self._pointer, timeout_ns) == -errno.ETIMEDOUT:
                return False
            # Cleared first: a signal can interrupt this method, or run it again.
            pointer, self._pointer.value = self._pointer.value, None
            lib.kvr_close(pointer)
            self._memory = None
            return True
        finally:
            self._closing.release()

    def close(self) -> None:
        """Returns only once no copy is left. A frozen sidecar can hold one for ever, so a process
        that is on its way out waits only briefly, and then raises."""
        unwinding = sys.exc_info()[1]
        stop = unwinding if isinstance(unwinding, KeyboardInterrupt | SystemExit) else None
        timeout = _SLICE_SECONDS if self._abandoned else _EXIT_SECONDS if stop else None
        if not self._close_within(timeout):
            raise stop or Error(
                "the sidecar still holds a started copy; do not use its blocks again", errno.EBUSY
            )

    def _close_within(self, timeout: float | None) -> bool:
        finished = False
        try:
            finished = any(self.try_to_close(ns) for ns in slices(timeout))
        finally:
            if not finished and not self._abandoned:
                # The sidecar may yet write to the memory. Unlike a global, this reference also
                # outlasts the interpreter's exit.
                self._abandoned = True
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return finished

    def __del__(self) -> None:
        """The cache, its operations and its hits all hold the handle: it goes with the last."""
        self._close_within(_EXIT_SECONDS if sys.is_finalizing() else None)
