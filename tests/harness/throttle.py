"""Stands before a real sidecar, and passes what that sends at a given rate. It reads no frames."""

import contextlib
import socket
import threading
import time

from harness.relay import Relay

CHUNK = 16384


class Throttle(Relay):
    def __init__(self, rate):
        self.rate = rate  # bytes a second, for all connections together; None for no limit
        self.link = threading.Lock()
        super().__init__()

    def forward(self, source, sink, *_):
        with contextlib.suppress(OSError):
            is_limited = source.getpeername()[1] == self.target
            while chunk := source.recv(CHUNK):
                if is_limited and (rate := self.rate):
                    with self.link:
                        time.sleep(len(chunk) / rate)
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def release(self):
        self.rate = None
