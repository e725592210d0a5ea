"""The cluster's frames and handshake, spoken by hand: as dialler or listener, to either service."""

import contextlib
import hashlib
import hmac
import os
import socket
import struct

MAGIC, VERSION = b"kvrc", 1
PEER, DIRECTORY = 1, 2
GOODBYE, HELLO, PROOF, FIRST_SERVICE_FRAME = 1, 2, 3, 16
DIALLER, LISTENER = 0, 1
TIMEOUT = 30


class Closed(Exception):
    """The other side has closed. The argument is the reason that it gave, or ""."""


def frame(kind, body=b"", length=None):
    return struct.pack("<II", kind, len(body) if length is None else length) + body


def text(value):
    return value.encode() + b"\0"


def proof(secret, side, hellos):
    key = hashlib.blake2b(secret.encode(), digest_size=32).digest() if secret else bytes(32)
    return hmac.digest(key, struct.pack("<I", side) + hellos, "sha512")[:32]


class RawWire:
    def __init__(self, connection, side):
        self.socket, self.side = connection, side
        self.socket.settimeout(TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def dial(cls, address):
        host, port = address.rsplit(":", 1)
        return cls(socket.create_connection((host.strip("[]"), int(port)), TIMEOUT), DIALLER)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def send_bytes(self, data):
        """If the other side has closed, the next read tells why."""
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(data)

    def send(self, kind, body=b""):
        self.send_bytes(frame(kind, body))

    def receive_bytes(self, count):
        data = bytearray()
        while len(data) < count:
            try:
                more = self.socket.recv(count - len(data))
            except ConnectionError:
                more = b""
            if not more:
                raise Closed("")
            data += more
        return bytes(data)

    def receive(self):
        kind, length = struct.unpack("<II", self.receive_bytes(8))
        body = self.receive_bytes(length)
        if kind == GOODBYE:
            raise Closed(body.rstrip(b"\0").decode(errors="replace"))
        return kind, body

    def expect(self, kind):
        got, body = self.receive()
        assert got == kind, f"a frame of type {got} came in place of {kind}"
        return body

    def ask(self, kind, body=b""):
        self.send(kind, body)
        return self.expect(kind)

    def await_close(self):
        """Skips frames until the other side closes, and returns its reason."""
        try:
            while True:
                self.receive()
        except Closed as closed:
            return closed.args[0]

    def shake(self, service, secret=None, version=VERSION, newest=None, features=0):
        """`secret` is a secret file's text. The other side's proof is left in `proved`.

        Without `newest`, the hello names one version as release 0.1 does.
        """
        support = b"versions" + struct.pack("<II", newest, features) if newest else os.urandom(16)
        ours = MAGIC + struct.pack("<III", version, service, secret is not None)
        ours += support + os.urandom(16)
        self.send(HELLO, ours)
        theirs = self.expect(HELLO)
        hellos = ours + theirs if self.side == DIALLER else theirs + ours
        if self.side == DIALLER:
            self.send(PROOF, proof(secret, DIALLER, hellos))
        self.proved = self.expect(PROOF) == proof(secret, 1 - self.side, hellos)
        if self.side == LISTENER:
            self.send(PROOF, proof(secret, LISTENER, hellos))
        return self


class RawListener:
    """A free port on loopback."""

    def __init__(self):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.settimeout(TIMEOUT)
        self.address = f"127.0.0.1:{self.socket.getsockname()[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def accept(self):
        return RawWire(self.socket.accept()[0], LISTENER)
