"""TCP proxies on loopback that read no frames. The one that does is in relay.py."""

import contextlib
import socket
import threading
import time

from harness.ports import free_port

TOWARDS, BACK = 0, 1  # seen from whoever dials


class Flow:
    """One connection through a proxy. `passed` is for the proxy's own notes, by direction."""

    def __init__(self):
        self.passed = (bytearray(), bytearray())
        self.active_at = time.monotonic()
        self.is_forgotten = False


class Proxy:
    """Passes every byte on, with a thread for each direction. Subclasses override `carry`."""

    piece_bytes = 1 << 16

    def __init__(self, target=None, host="127.0.0.1", port=None):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.port = port or free_port()
        self.listener = socket.create_server((host, self.port), family=family)
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.target = target  # a port of 127.0.0.1
        self.refuses = False  # new connections
        self.gate, self.held = threading.Event(), 0
        self.flows, self.sockets, self.threads = [], [self.listener], []
        self.start(self.accept)

    def start(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        thread.start()
        self.threads.append(thread)

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.connect(self.listener.accept()[0])

    def connect(self, near):
        try:
            if self.refuses:
                raise ConnectionRefusedError
            far = socket.create_connection(("127.0.0.1", self.target))
        except OSError:
            near.close()
            return
        self.sockets += [near, far]
        self.flows.append(flow := Flow())
        for direction, (source, sink) in enumerate([(near, far), (far, near)]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.start(self.serve, flow, direction, source, sink)

    def serve(self, flow, direction, source, sink):
        with contextlib.suppress(OSError):
            self.forward(flow, direction, source, sink)
        if not flow.is_forgotten:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def forward(self, flow, direction, source, sink):
        while data := source.recv(self.piece_bytes):
            if passed := self.carry(flow, direction, data):
                sink.sendall(passed)

    def carry(self, flow, direction, data):
        """Returns what to pass on."""
        return data

    def wait_for_release(self):
        self.held += 1
        self.gate.wait()

    def release(self):
        self.gate.set()

    def close(self):
        """ThreadSanitizer ends the process if a socket is closed while a thread uses it."""
        for thread in self.threads:  # the first is the one that adds the others
            for end in self.sockets:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            self.release()  # only now, so that what was held is lost
            thread.join(10)
        for end in self.sockets:
            end.close()


class Tap(Proxy):
    """Keeps what crossed, and can alter a byte of it."""

    def __init__(self):
        self.masks = {}  # by (direction, offset in the connection): the bits to flip
        super().__init__()

    def shows(self, part):
        return any(part in bytes(crossed) for flow in self.flows for crossed in flow.passed)

    def carry(self, flow, direction, data):
        crossed = flow.passed[direction]
        start = len(crossed)
        crossed += data
        for (way, offset), mask in self.masks.items():
            if way == direction and start <= offset < len(crossed):
                crossed[offset] ^= mask
        return crossed[start:]


class Throttle(Proxy):
    """Passes what its target sends at a given rate, until release()."""

    piece_bytes = 16384

    def __init__(self, rate):
        self.rate = rate  # bytes a second, for all connections together
        self.link = threading.Lock()
        super().__init__()

    def carry(self, flow, direction, data):
        if direction == BACK:
            with self.link:
                self.gate.wait(len(data) / self.rate)
        return data


class Middlebox(Proxy):
    """Forgets connections, which stay open at both ends and lose whatever is sent on them."""

    def __init__(self, address, *where):
        self.is_silent = False  # if so, it forgets each connection that is used
        self.markers = []  # bytes with one of these, and all behind them, wait for release()
        super().__init__(int(address.rsplit(":", 1)[1]), *where)

    def forget_all(self):
        for flow in self.flows:
            flow.is_forgotten = True

    def carry(self, flow, direction, data):
        if any(marker in data for marker in self.markers):
            self.wait_for_release()
        flow.is_forgotten |= self.is_silent
        flow.active_at = time.monotonic()
        return b"" if flow.is_forgotten else data
