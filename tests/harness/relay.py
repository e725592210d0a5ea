"""Stands between two real sidecars, and changes, holds back or drops what they say."""

import contextlib
import socket
import struct
import threading

HELLO, ASK, GRANT, RELEASE, CONFIRM = 2, 16, 17, 18, 19
LIST, FINISH = 21, 23  # of a drain
BYTES, PLACES = 37, 38  # the links' frames: pages that follow, or where to read them
PAGE = 4096


class Relay:
    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.target = None
        self.edits = {}  # by frame type: a function from the frame's bytes to what is passed on
        self.sockets = [self.listener]
        self.gate = threading.Event()
        self.held = 0
        self.threads = []
        self.start(self.accept)

    def start(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        thread.start()
        self.threads.append(thread)

    def patch(self, kind, offset, value):
        """Overwrites part of the body of every such frame."""
        at = 8 + offset
        self.edits[kind] = lambda frame: frame[:at] + value + frame[at + len(value) :]

    def hold(self, kind, after=0):
        """Such a frame, but for the first few, and all behind it wait for release()."""
        passing = iter(range(after))

        def wait(frame):
            if next(passing, None) is None:
                self.held += 1
                self.gate.wait()
            return frame

        self.edits[kind] = wait

    def release(self):
        self.edits.clear()
        self.gate.set()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.target))
                self.sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.start(self.forward, *ends)

    def forward(self, source, sink):
        with contextlib.suppress(OSError, struct.error), source.makefile("rb") as stream:
            while header := stream.read(8):
                kind, length = struct.unpack("<II", header)
                frame = header + stream.read(length)
                if kind == BYTES:
                    frame += stream.read(struct.unpack_from("<Q", frame, 8)[0] * PAGE + 8)
                sink.sendall(self.edits.get(kind, bytes)(frame))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        """ThreadSanitizer ends the process if a socket is closed while a thread uses it."""
        self.release()
        for thread in self.threads:  # the first is the one that adds the others
            for end in self.sockets:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            thread.join(10)
        for end in self.sockets:
            end.close()
