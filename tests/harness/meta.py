"""A real kvring-meta on a free port of loopback, and its frames."""

import os
import re
import struct

from harness import raw_wire
from harness.ports import free_port
from harness.process import ServerProcess
from harness.raw_wire import RawWire, text
from harness.sidecar import BUILD, eventually

BEGIN_EPOCH, HEARTBEAT, END_EPOCH, PUBLISH, PLAN, LIST_HOSTS, CHECK_IN, LIST_REPORTS = range(16, 24)
ERASURES = 4  # the feature that the last three need
RAM, SSD, BOTH = 1, 2, 3


class Meta(ServerProcess):
    """`with Meta(folder) as meta` starts it, and in the end sees that it stops in order."""

    def __init__(self, folder, *flags, secret=None, env=None):
        super().__init__(folder)
        self.build, self.launcher = BUILD, []
        self.flags, self.secret, self.env = list(flags), secret, env or {}
        self.address = f"127.0.0.1:{free_port()}"  # which it can have again after a kill
        self.secret_file = folder / "secret" if secret else None
        if secret:
            self.secret_file.write_text(secret + "\n")
            self.flags += ["--secret-file", self.secret_file]

    @property
    def url(self):
        return f"kvring://{self.address}"

    def start(self):
        earlier = len(self.log) if self.process else 0
        program = self.build / "bin/kvring-meta"
        self.spawn(
            [*self.launcher, program, "--listen", self.address, *self.flags],
            {**os.environ, "ASAN_OPTIONS": "", **self.env},
        )

        def listens():
            assert self.process.poll() is None, self.log
            return re.search(r"listens on (\S+) ", self.log[earlier:])

        self.address = eventually(listens, "kvring-meta starts")[1]
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        try:
            if self.process.returncode is None:
                self.stop()
            assert "Sanitizer" not in self.log, self.log
        finally:
            self.kill()

    def dial(self, features=0):
        support = {"newest": raw_wire.VERSION, "features": features} if features else {}
        wire = RawWire.dial(self.address).shake(raw_wire.DIRECTORY, self.secret, **support)
        assert wire.proved
        return wire


def epoch_body(owner, lifetime=600):
    return struct.pack("<q", int(lifetime * 1e9)) + text(owner)


def section_header(namespace, count, group=0):
    return namespace + struct.pack("<II", group, count)


def publish_body(namespace, keys, tiers, group=0):
    return section_header(namespace, len(keys), group) + b"".join(
        key + bytes([tiers]) for key in keys
    )


def question_body(namespace, keys, tiers=BOTH, group=0):
    header = section_header(namespace, len(keys), group) + struct.pack("<BBH", tiers, 0, 0)
    return header + b"".join(keys) + bytes(len(keys))


def plan_body(key_count, owners, legs):
    """A leg is (first, count, owner's place, tier)."""
    header = struct.pack("<III", key_count, len(owners), len(legs))
    return header + b"".join([*map(text, owners), *(struct.pack("<HHBB", *leg) for leg in legs)])


def check_in_body(name, address="", problem="", flags=0, erasures=b""):
    numbers = struct.pack("<QQIIII", 0, 0, flags, 1000, 0, 0)
    return numbers + text(name) + text(address) + text(problem) + erasures


def keys_covered(wire, namespace, keys, tiers=BOTH):
    return struct.unpack_from("<I", wire.ask(PLAN, question_body(namespace, keys, tiers)))[0]
