"""A TCP proxy that reads no frames, and that can forget connections or hold some bytes back."""

import contextlib
import socket
import threading
import time

from harness.proxy import Proxy


class Flow:
    def __init__(self):
        self.active_at = time.monotonic()
        self.is_forgotten = False


class Middlebox(Proxy):
    """A forgotten connection stays open at both ends, and whatever is sent on it is lost."""

    def __init__(self, target, host="127.0.0.1", port=0):
        self.target = target.rsplit(":", 1)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = socket.create_server((host, port), family=family)
        self.port = self.listener.getsockname()[1]
        self.idle_limit = None  # in seconds; a connection that was idle for longer is forgotten
        self.is_silent = False
        self.markers = []  # bytes with one of these, and all behind them, wait for release()
        self.held = 0
        self.gate = threading.Event()
        self.flows, self.sockets, self.threads = [], [self.listener], []
        self.start(self.accept)

    def forget_all(self):
        for flow in self.flows:
            flow.is_forgotten = True

    def release(self):
        self.gate.set()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                self.sockets.append(near)
                far = socket.create_connection(self.target)
                self.sockets.append(far)
                self.flows.append(Flow())
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.start(self.forward, self.flows[-1], *ends)

    def passes(self, flow):
        now = time.monotonic()
        if self.is_silent or (self.idle_limit and now - flow.active_at > self.idle_limit):
            flow.is_forgotten = True
        flow.active_at = now
        return not flow.is_forgotten

    def forward(self, flow, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if any(marker in data for marker in self.markers):
                    self.held += 1
                    self.gate.wait()
                if self.passes(flow):
                    sink.sendall(data)
            if self.passes(flow):
                sink.shutdown(socket.SHUT_RDWR)
