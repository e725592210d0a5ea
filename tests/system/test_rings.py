"""A client that breaks the protocol loses its own connection, and nobody else anything."""

import errno
import fcntl
import os
import socket
import struct
import threading

import pytest

from harness import raw_client as raw
from harness.engine import chain
from harness.raw_client import RawClient
from harness.sidecar import eventually

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("bystander", 8)
SAVE_BLOCK_0 = struct.pack("I", 0) + b"12345678"


@pytest.fixture
def bystander(sidecar, engines):
    engine = engines(sidecar)
    engine.save(KEYS)
    yield engine
    assert engine.fetch(KEYS) == 8
    assert engine.cache.status().attaches == 1


BAD_ENTRIES = {
    "impossible index": lambda c: c.publish(index=77),
    "opcode 99": lambda c: c.submit(99),
    "beyond the limit": lambda c: c.submit(raw.LOOKUP, 2**31, size=0),
    "impossible for 3 keys": lambda c: c.submit(raw.LOOKUP, 3, b"12345678"),
    "at offset 4294967292": lambda c: c.submit(raw.LOOKUP, 1, b"12345678", offset=2**32 - 4),
    "keys of 3 bytes": lambda c: c.submit(raw.LOOKUP, 1, b"123", key=3),
    "impossible length 64": lambda c: c.submit(raw.LOOKUP, 1, b"\x40" + b"12345678", key=0),
    "block 4 is impossible": lambda c: c.submit(raw.SAVE, 1, struct.pack("I", 4) + b"12345678"),
    "block 9 is impossible": lambda c: c.submit(raw.LOAD, 1, struct.pack("I", 9)),
}


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("reason", BAD_ENTRIES)
def test_an_impossible_entry_closes_its_connection_with_the_reason(sidecar, reason):
    with RawClient(sidecar.socket).attach() as client:
        client.submit(raw.SAVE, 1, SAVE_BLOCK_0)
        eventually(lambda: client.completed() == 1 and sidecar["blocks"] == 9)
        BAD_ENTRIES[reason](client)
        assert reason in client.goodbye()
    assert sidecar["protocol_violations"] == 1
    eventually(lambda: reason in sidecar.log)


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("fault", ["slot that is in use", "more than the arena"])
def test_a_client_cannot_have_more_in_flight_than_its_channel_holds(sidecar, fault):
    big = 131072
    with RawClient(sidecar.socket).attach() as client:
        with sidecar.stuck("copy"):
            client.submit(raw.SAVE, big, size=68 * big, key=64, id=5)
            other_id = 6 if "arena" in fault else 5 + raw.SLOTS
            client.submit(raw.SAVE, big, size=68 * big, key=64, id=other_id)
            eventually(lambda: sidecar["protocol_violations"] == 1)
        assert fault in client.goodbye()


BAD_ATTACHES = {
    "version 2 of the client protocol met version 1": lambda c: c.send_attach(version=2),
    "not speak the kvring protocol": lambda c: c.socket.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n"),
    "too large": lambda c: c.socket.sendall(raw.HEADER.pack(raw.MAGIC, 1, raw.ATTACH, 2**31, 0)),
    "its own counts": lambda c: c.send_attach(raw.description()[:-1]),
    "leaves its memory": lambda c: c.send_attach(raw.description(stride=4097)),
    "limit of 64": lambda c: c.send_attach(raw.description(shards=1000)),
    "sealed against shrinking": lambda c: c.send_attach(memory=raw.memory_fd(sealed=False)),
    "shorter than": lambda c: c.send_attach(memory=raw.memory_fd(size=4096)),
}


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("reason", BAD_ATTACHES)
def test_a_bad_handshake_is_refused_with_the_reason(sidecar, reason):
    with RawClient(sidecar.socket) as client:
        BAD_ATTACHES[reason](client)
        assert reason in client.goodbye()


@pytest.mark.usefixtures("bystander")
def test_half_an_entry_or_half_a_handshake_is_never_acted_on(sidecar):
    with RawClient(sidecar.socket).attach() as client, RawClient(sidecar.socket) as silent:
        silent.socket.sendall(b"kr")
        client.write_entry(raw.SAVE, 1, SAVE_BLOCK_0)
        os.eventfd_write(client.doorbell, 1)
        with pytest.raises(PermissionError):
            os.ftruncate(client.channel_fd, 0)
    eventually(lambda: sidecar["clients"] == 1)
    assert sidecar["blocks"] == 8


def test_a_client_that_floods_and_never_drains_does_not_starve_another(sidecar, bystander):
    with RawClient(sidecar.socket).attach() as client:
        fcntl.fcntl(client.doorbell, fcntl.F_SETFL, 0)
        client.write_entry(raw.SAVE, 1, struct.pack("I", 0) + bytes(8))
        client.publish()
        eventually(client.completed)
        with sidecar.stuck("control"):
            for _ in range(1000):
                client.submit(raw.LOOKUP, 131072, size=8 * 131072)
            lookup = bystander.cache.lookup(KEYS, timeout=60)
        with lookup.wait() as hit:
            assert hit.count == 8
            # Leases are numbered in order, and the flood gets 128 before it reaches its limit.
            assert hit.token.number < 64, "it was served behind the flood"

        for _ in range(3 * raw.SLOTS):
            eventually(lambda: client.position - client.completed() < raw.SLOTS)
            client.submit(raw.PING)
        eventually(lambda: client.completed() == client.position)


def test_a_sidecar_of_another_version_costs_only_hits(folder, engines):
    with socket.socket(socket.AF_UNIX) as newer:
        newer.bind(str(folder / "socket"))
        newer.listen()

        def refuse():
            with newer.accept()[0] as connection:
                reason = struct.pack("i", errno.EPROTONOSUPPORT) + b"version 1 met version 9"
                connection.sendall(
                    raw.HEADER.pack(raw.MAGIC, 9, raw.GOODBYE, len(reason), 0) + reason
                )

        thread = threading.Thread(target=refuse)
        thread.start()
        engine = engines(folder / "socket")
        thread.join()
        assert engine.cache.status().problem == "version 1 met version 9"
        assert (engine.save(KEYS), engine.fetch(KEYS)) == (0, 0)


def test_the_rings_cannot_be_opened_anew_for_writing(sidecar, engines):
    engines(sidecar)
    rings = [path for path, name in sidecar.descriptors().items() if "channel" in name]
    assert [path.stat().st_mode & 0o777 for path in rings] == [0o400]
