"""The routers at an engine's ZeroMQ publisher, and when they must be told everything again.

vLLM's publisher and SGLang's are alike. Neither gives a way to do these two things, so this module
uses two of their private members.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import zmq

_SUBSCRIBED_WITHIN_SECONDS = 0.2  # of the handshake. What is sent before that is lost
_MIN_REPEAT_SECONDS = 1.0


def is_known(publisher: Any) -> bool:
    return hasattr(publisher, "_seq_gen") and getattr(publisher, "_pub", None) is not None


class Subscribers:
    """Make it before anything is published, while the publisher's thread uses neither member."""

    def __init__(self, publisher: Any) -> None:
        # Dynamo ignores a restarted engine until its batches' numbers pass the old engine's.
        publisher._seq_gen = itertools.count(time.time_ns() // 1000)
        self._monitor = publisher._pub.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        # One may have come before the monitor.
        self._greet_at: float | None = time.monotonic() + _SUBSCRIBED_WITHIN_SECONDS
        self._greeted_at = 0.0
        self._engine_has_stored = False
        self.were_cleared = False

    def engine_published(self, has_cleared: bool, has_stored: bool = True) -> None:
        """Any thread may call it. Routers clear every tier, whichever the engine meant."""
        self._engine_has_stored |= has_stored
        if has_cleared:
            self.were_cleared = True

    def need_all(self, send: Callable[[list[Any]], None], cleared: Callable[[], Any]) -> bool:
        now = time.monotonic()
        while self._monitor.poll(0):
            self._monitor.recv_multipart()
            soonest = max(now + _SUBSCRIBED_WITHIN_SECONDS, self._greeted_at + _MIN_REPEAT_SECONDS)
            self._greet_at = soonest
        if self._greet_at is not None and now >= self._greet_at:
            self._greet_at, self._greeted_at = None, now
            send([])  # a router may drop the batch at which it notices a gap
            if not self._engine_has_stored:  # it may still have those of the engine's last start
                send([cleared()])
            return True
        if self.were_cleared:
            self.were_cleared = False
            return True
        return False

    def close(self) -> None:
        self._monitor.close(linger=0)
