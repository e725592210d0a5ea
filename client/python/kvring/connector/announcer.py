"""Tells routers which blocks the host holds, from a thread of its own, so also while the engine is
idle. The thread shares the interpreter with the engine, so it works in short slices."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import kvring
from kvring.connector.descriptions import Passage
from kvring.connector.router_view import Changes, RouterView

_SLICE_BLOCKS = 128
_PAUSE_FACTOR = 3  # so it has the interpreter for at most a quarter of the time
_IDLE_SECONDS = 0.05
_GATHER_SECONDS = 0.01  # so that a save's blocks make one event
_SILENCE_SECONDS = 0.3  # without a snapshot. The sidecar is then taken to hold nothing
_RETRY_SECONDS = 1.0
_MAX_SIGHTINGS = 4096


class Outlet(Protocol):
    """An engine's way to its routers. The announcer's thread calls it."""

    def publish(self, changes: Changes) -> None: ...

    def needs_all(self) -> bool:
        """Whether a router has come, or has been made to forget, since the last call."""

    def close(self) -> None: ...


class Sighting(NamedTuple):
    """Blocks that are stored or being saved. `passage` describes a range of them."""

    keys: Sequence[bytes]  # one a block
    passage: Callable[[int, int], Passage]


class Announcer:
    def __init__(self, outlet: Outlet, group: int, rate: int, logger: logging.Logger) -> None:
        """It announces one group, and a snapshot at no more than `rate` blocks a second."""
        self._outlet, self._rate, self._logger = outlet, rate, logger
        self._view = RouterView(group)
        self._sightings: deque[Sighting] = deque(maxlen=_MAX_SIGHTINGS)
        self._cache: kvring.Cache | None = None
        self._followed: kvring.Cache | None = None
        self._subscription: kvring.Subscription | None = None
        self._sweep_at: float | None = None
        self._problem = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvring-events", daemon=True)
        self._thread.start()

    # ---- For the engine's thread ----

    def follow(self, cache: kvring.Cache | None) -> None:
        """In place of the last one, whose blocks are taken back."""
        self._cache = cache

    def saw(self, sighting: Sighting) -> None:
        self._sightings.append(sighting)

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    # ---- Its own ----

    def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                self._step()
        except Exception:
            self._logger.exception("kvring: routers are told no more")
        finally:
            self._subscribe(None)
            self._outlet.close()

    def _step(self) -> None:
        began = time.thread_time()
        if self._outlet.needs_all():
            self._view.repeat()
            self._subscribe(self._cache)
        elif self._cache is not self._followed:
            self._view.apply([kvring.BlockEvent("reset")])
            self._subscribe(self._cache)
        events = [] if self._view.has_work() else self._read()
        is_paced = not self._view.is_synced
        self._view.apply(events)
        self._watch_for_silence(events)
        for _ in range(len(self._sightings)):
            self._learn(self._sightings.popleft())
        if changes := self._view.take_changes(_SLICE_BLOCKS):
            self._outlet.publish(changes)
        told = sum(len(run.blocks) for run in changes.stored)
        self._stopping.wait(
            max(
                min(_PAUSE_FACTOR * (time.thread_time() - began), _IDLE_SECONDS),
                told / self._rate if is_paced else 0,
                _GATHER_SECONDS if 0 < len(events) < _SLICE_BLOCKS // 2 else 0,
            )
        )

    def _subscribe(self, cache: kvring.Cache | None) -> None:
        if self._subscription:
            self._subscription.close()
        self._subscription, self._followed = None, cache
        self._sweep_at = time.monotonic() + _SILENCE_SECONDS
        try:
            self._subscription = cache.subscribe(annexes=True) if cache else None
        except kvring.Error as error:  # the engine has just left that namespace
            self._logger.debug("kvring: no subscription: %s", error)

    def _read(self) -> list[kvring.BlockEvent]:
        if self._subscription is None or self._subscription.closed:
            self._stopping.wait(_IDLE_SECONDS)
            return []
        try:
            return self._subscription.read(0 if self._sightings else _IDLE_SECONDS, _SLICE_BLOCKS)
        except kvring.Error as error:
            if str(error) != self._problem:
                self._problem = str(error)
                self._logger.warning("kvring: routers are told nothing for now: %s", error)
            self._stopping.wait(_RETRY_SECONDS)
            return []

    def _watch_for_silence(self, events: list[kvring.BlockEvent]) -> None:
        """A reset is followed by nothing while the sidecar is away."""
        now = time.monotonic()
        for event in events:
            if event.kind == "synced":
                self._sweep_at = None
            elif event.kind == "reset" or self._sweep_at is not None:
                self._sweep_at = now + _SILENCE_SECONDS
        if self._sweep_at is not None and now > self._sweep_at and not self._view.has_work():
            self._sweep_at = None
            self._view.sweep()

    def _learn(self, sighting: Sighting) -> None:
        for first in range(0, len(sighting.keys), _SLICE_BLOCKS):
            names = [*map(kvring.block_id, sighting.keys[first : first + _SLICE_BLOCKS])]
            if not all(map(self._view.is_told, names)):
                described = sighting.passage(first, first + len(names)).descriptions()
                for name, description in zip(names, described, strict=True):
                    self._view.describe(name, description)
            time.sleep(0)  # the engine's turn
