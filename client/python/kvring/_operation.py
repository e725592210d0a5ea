"""Operations in flight, and what they give."""

from __future__ import annotations

import errno
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from kvring import _native
from kvring._errors import Error
from kvring._handle import CLOSED, Handle, slices
from kvring._native import lib

T = TypeVar("T")


class Token(NamedTuple):
    """Names a hit's lease. Any worker of the same instance can load from it."""

    boot_id: int
    number: int
    keys: int


class Sources(NamedTuple):
    """A hit by where it was found: its blocks after a lookup, and its bytes after a probe."""

    ram: int = 0
    ssd: int = 0
    peer_ram: int = 0
    peer_ssd: int = 0


@dataclass(frozen=True)
class Estimate:
    """What a lookup would give now, and what it would cost. Nothing holds the blocks."""

    known: bool = False  # not without an answer, or from a sidecar that cannot probe
    count: int = 0  # leading keys that all sources together hold
    ram_count: int = 0  # those that need no read
    bytes: Sources = Sources()  # noqa: RUF009 (a tuple)
    seconds: float = 0.0  # how long the reads should take


class Hit:
    """The first `count` keys of a lookup, pinned until `release()`.

    A hit that is dropped releases itself, unless its token was taken or it was pickled: then
    another process may be using it, and only `release()` or the sidecar's timeout ends it.
    `found` is more than `count` if reads were still under way at the lookup's timeout, or failed.
    """

    def __init__(self, token: Token, handle: Handle | None = None) -> None:
        self.count = self.found = token.keys
        self.sources = Sources()
        self._token = token
        self._handle = handle if token.number else None
        self._lent = False

    @property
    def token(self) -> Token:
        self._lent = True
        return self._token

    def release(self) -> None:
        """Loads already submitted are not affected. On an unpickled copy it does nothing."""
        handle, self._handle = self._handle, None
        if handle:
            handle.call(lib.kvr_release, _native.Lease(self._token.boot_id, self._token.number))

    def __enter__(self) -> Hit:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        if not self._lent:
            self.release()

    def __reduce__(self) -> tuple[type[Hit], tuple[Token]]:
        return Hit, (self.token,)

    def __bool__(self) -> bool:
        return self.count > 0

    def __repr__(self) -> str:
        return f"Hit(count={self.count})"


class Collector:
    """Hands results to their operations. An operation that nobody holds any more is forgotten."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        # Held from a submit until its id is filed, and from a poll until its result is.
        self.lock = threading.RLock()
        self.unreported: weakref.WeakValueDictionary[int, Operation[Any]] = (
            weakref.WeakValueDictionary()
        )

    def file(self, operation: Operation[Any], identifier: int | None = None) -> None:
        """One that ended without reaching the library gets an id below zero."""
        with self.lock:
            operation._id = identifier or -id(operation)
            self.unreported[operation._id] = operation
            if operation._ended:
                self.wake()

    def wake(self) -> None:
        """The library wakes the event loop only for results that it still holds itself."""
        self.handle.call(lib.kvr_wake)

    def ended(self) -> list[Operation[Any]]:
        with self.lock:
            return [operation for operation in list(self.unreported.values()) if operation._ended]

    def report(self) -> list[Operation[Any]]:
        """Each ended operation once."""
        if self.handle.closed:
            for operation in list(self.unreported.values()):
                operation.done()
        with self.lock:
            self._empty_library()
            ended = self.ended()
            for operation in ended:
                self.unreported.pop(operation._id, None)
            return ended

    def collect_ended(self) -> None:
        """Makes room in the library, and leaves the results for the event loop's next poll."""
        with self.lock:
            self._empty_library()
            if self.ended():
                self.wake()

    def _empty_library(self) -> None:
        result = _native.Result()
        while self.handle.call(lib.kvr_poll, result) == 1:
            if operation := self.unreported.get(result.op):
                operation._end(result)
            else:
                self.handle.call(lib.kvr_release, result.lease)


class Operation(Generic[T]):
    """Something submitted. Once it has ended, `error` says why it fell short, and `seconds` how
    long the work took, however late that was noticed."""

    def __init__(self, collector: Collector) -> None:
        self.error: Error | None = None
        self.seconds = 0.0
        self._collector = collector
        self._id = 0
        self._ended = False
        self._count = 0
        self._collecting = threading.Lock()
        self._result = _native.Result()

    def done(self) -> bool:
        return self._collect(0)

    def wait(self, timeout: float | None = None) -> T:
        """The result. After `timeout` seconds it raises TimeoutError, and the operation goes on."""
        if not self._ended and not any(self._collect(ns) for ns in slices(timeout)):
            raise TimeoutError(f"the operation has not ended after {timeout} s")
        self._collector.unreported.pop(self._id, None)
        return self._value()

    def cancel(self) -> bool:
        """True if that ended it. False if it had ended, or if its copy has started."""
        return self._collector.handle.call(lib.kvr_cancel, self._id) == 0

    def signal(self) -> None:
        """Lets an operation that was submitted with `fenced=True` start."""
        self._collector.handle.call(lib.kvr_signal, self._id)

    def _value(self) -> T:
        raise NotImplementedError

    def _end(self, result: _native.Result) -> None:
        self._count = result.count
        self.seconds = result.elapsed_ns / 1e9
        if result.status:
            self.error = Error(result.reason.decode(), -result.status)
        self._ended = True

    def _fail(self, code: int, reason: str) -> None:
        self._end(_native.Result(status=code, reason=reason.encode()))

    def _collect(self, timeout_ns: int) -> bool:
        if self._ended or not self._collecting.acquire(timeout=timeout_ns / 1e9):
            return self._ended
        try:
            # Kept here, since a KeyboardInterrupt can come between the call and the next line.
            result = self._result
            handle = self._collector.handle
            code = 0 if result.op else handle.call(lib.kvr_wait, self._id, timeout_ns, result)
            if code == CLOSED and not handle.try_to_close(timeout_ns):
                return False  # a started copy may still be running
            if code == 0:
                self._end(result)
            elif code != -errno.ETIMEDOUT:
                with self._collector.lock:  # a poll on another thread may have taken the result
                    if not self._ended:
                        self._fail(code, "the cache is closed, or belongs to the parent process")
            return self._ended
        finally:
            self._collecting.release()

    def __del__(self) -> None:
        if self._id > 0 and not self._ended:
            self._collector.handle.call(lib.kvr_forget, self._id)


class Probe(Operation[Estimate]):
    """`wait()` gives an Estimate, which is not `known` if the probe failed."""

    def _end(self, result: _native.Result) -> None:
        self._estimate = Estimate()
        if result.status == 0:
            self._estimate = Estimate(
                known=True,
                count=result.count,
                ram_count=result.ram_count,
                bytes=Sources(*(pages * _native.PAGE_BYTES for pages in result.hit_blocks)),
                seconds=result.expected_ns / 1e9,
            )
        super()._end(result)

    def _value(self) -> Estimate:
        return self._estimate


class _Fetching(Operation[int]):
    """A count of keys, beside the count that the cache has anywhere."""

    found = 0

    def _end(self, result: _native.Result) -> None:
        self.found = result.found
        super()._end(result)

    def _value(self) -> int:
        return self._count


class Prefetch(_Fetching):
    """`wait()` gives the number of leading keys that were in RAM when it ended.

    `found` is then more than that if reads were still under way at the timeout, or failed.
    """


class Hint(_Fetching):
    """`wait()` gives the number of leading keys that are now kept, or in RAM after `soon` alone.

    `found` is then the number that the cache has anywhere, unless the tenant may keep nothing.
    """


class Lookup(Operation[Hit]):
    """`wait()` gives a Hit, with a count of 0 if the lookup failed."""

    def _end(self, result: _native.Result) -> None:
        token = Token(result.lease.boot_id, result.lease.number, result.count)
        self._hit = Hit(token, self._collector.handle)
        self._hit.sources = Sources(*result.hit_blocks)
        self._hit.found = result.found
        super()._end(result)

    def _value(self) -> Hit:
        return self._hit


class Save(Operation[int]):
    """`wait()` gives the number of leading keys that the cache now holds for this shard."""

    def _value(self) -> int:
        return self._count


class Load(Operation[int]):
    """`wait()` gives the number of keys loaded, or raises Error with the blocks that failed."""

    def __init__(
        self, collector: Collector, blocks: list[tuple[int, list[Any]]], nested: bool, layers: int
    ) -> None:
        super().__init__(collector)
        self._blocks = blocks  # each group's span and list
        self._nested = nested
        self._layers = layers

    @property
    def layers_done(self) -> int:
        """Leading layers that are whole in every block. It rises in steps only `by_layer`."""
        return self._look_at_layers(0, 0)

    def wait_layers(self, count: int, timeout: float | None = None) -> None:
        """Returns once the first `count` layers may be used. Raises as `wait()` does."""
        count = min(_native.whole_number("count", count), self._layers)
        for ns in slices(timeout):
            if self._look_at_layers(count, ns) >= count:
                return
            if self._ended:
                self._value()
        raise TimeoutError(f"{count} layers were not loaded after {timeout} s")

    def _look_at_layers(self, count: int, timeout_ns: int) -> int:
        call = self._collector.handle.call
        layers = CLOSED if self._ended else call(lib.kvr_wait_layers, self._id, count, timeout_ns)
        if layers >= 0:
            return layers
        return self._layers if self.done() and not self.error else 0

    def _value(self) -> int:
        if not self.error:
            return self._count
        failed = [
            [block for block in blocks[self._count // span :] if block is not None]
            for span, blocks in self._blocks
        ]
        shown = [block for blocks in failed for block in blocks]
        raise Error(
            f"{len(shown)} blocks were not loaded ({', '.join(map(str, shown[:8]))}"
            f"{', ...' * (len(shown) > 8)}): {self.error}",
            self.error.errno,
            failed if self._nested else failed[0],
        )
