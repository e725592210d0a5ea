"""Stands between two real sidecars, and changes, holds back or drops what they say."""

import contextlib
import struct
import time

from harness import raw_wire
from harness.proxy import Proxy

HELLO, ASK, GRANT, RELEASE, CONFIRM = 2, 16, 17, 18, 19
LIST, FINISH = 21, 23  # of a drain
SESSION, JOIN, CHUNK = 28, 29, 30  # of streams
BYTES, PLACES = 37, 38  # the links' frames: pages that follow, or where to read them
PAGE = 4096
STREAMS_FEATURE, FEATURES_OFFSET = 32, 28  # in a hello


def hide_streams(hello):
    at = FEATURES_OFFSET
    return hello[:at] + bytes([hello[at] & ~STREAMS_FEATURE]) + hello[at + 1 :]


class Relay(Proxy):
    def __init__(self):
        self.secret = None  # the hosts' own
        self.allows_streams = True  # if not, each host takes the other for one that has none
        self.pause_per_page = 0  # in seconds
        self.edits = {}  # by frame type: a function from the frame's bytes to what is passed on
        super().__init__()

    def patch(self, kind, offset, value):
        """Overwrites part of the body of every such frame."""
        at = 8 + offset
        self.edits[kind] = lambda frame: frame[:at] + value + frame[at + len(value) :]

    def hold(self, kind, after=0):
        """Such a frame, but for the first few, and all behind it wait for release().

        BYTES stands for pages, on streams too.
        """
        passing = iter(range(after))

        def wait(frame):
            if next(passing, None) is None:
                self.wait_for_release()
            return frame

        self.edits |= dict.fromkeys({kind, CHUNK} if kind == BYTES else {kind}, wait)

    def release(self):
        self.edits.clear()
        super().release()

    def shake_without_streams(self, kind, body, side, hellos):
        """A proof covers the hellos as its receiver saw them."""
        if kind == HELLO:
            hellos[side][:] = body
            return hide_streams(body)
        seen = (hide_streams(hellos[at]) if at == side else hellos[at] for at in (0, 1))
        return raw_wire.proof(self.secret, side, b"".join(seen))

    def send(self, sink, data):
        while self.pause_per_page and len(data) > PAGE:
            sink.sendall(data[:PAGE])
            data = data[PAGE:]
            time.sleep(self.pause_per_page)
        sink.sendall(data)

    def forward(self, flow, side, source, sink):
        with contextlib.suppress(struct.error), source.makefile("rb") as stream:
            while header := stream.read(8):
                kind, length = struct.unpack("<II", header)
                frame = header + stream.read(length)
                if kind in (BYTES, CHUNK):
                    frame += stream.read(int.from_bytes(frame[-8:], "little") * PAGE + 8)
                if kind in (HELLO, raw_wire.PROOF) and not self.allows_streams:
                    frame = header + self.shake_without_streams(kind, frame[8:], side, flow.passed)
                self.send(sink, self.edits.get(kind, bytes)(frame))
