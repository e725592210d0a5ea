"""A client that speaks the protocol by hand, so that it can also speak it wrongly."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct

MAGIC, VERSION = 0x676E726B, 1
GOODBYE, ATTACH, WELCOME, COMMAND = range(1, 5)
PING, LOOKUP, SAVE, LOAD, RELEASE = range(1, 6)
HINT = 10
SLOTS, ARENA_BYTES, BLOCKS, BLOCK_BYTES = 1024, 16 << 20, 4, 4096
HEADER = struct.Struct("5I")
SUPPORTS, CLIENT_SLEEPS, SUBMISSIONS = 272, 384, 448
COMPLETIONS = SUBMISSIONS + 128 + 64 * SLOTS
CLAIMS = COMPLETIONS + 128 + 64 * SLOTS


def memory_fd(size=BLOCKS * BLOCK_BYTES, sealed=True):
    fd = os.memfd_create("raw-client", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    if sealed:
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return fd


def description(stride=BLOCK_BYTES, shards=1, size=BLOCKS * BLOCK_BYTES, gpu=b"", handle=b""):
    counts = struct.pack("10I16s", 0, shards, 0, 0xFFFFFFFF, 0, 1, 1, 1, 0, 0, gpu)
    group = struct.pack("4I", 1, 0, BLOCKS, 1) + b"\0"
    region = struct.pack("2IQ8x64s16x", 2 if handle else 1, 1, size, handle)
    run = struct.pack("QqqQ4I", 0, stride, 0, BLOCK_BYTES, 1, 0, 0, 0)
    return counts + b"raw\0\0" + group + region + run


class RawClient:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(path)
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(20)
        self.position = 0
        self.fds = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for fd in self.fds:
            os.close(fd)

    def receive(self):
        _, _, kind, size, _ = HEADER.unpack(self.socket.recv(HEADER.size, socket.MSG_WAITALL))
        payload, fds, _, _ = socket.recv_fds(self.socket, size, 3)
        self.fds += fds
        return kind, payload, fds

    def command(self, name, argument=""):
        payload = f"{name}\0{argument}\0".encode()
        self.socket.sendall(HEADER.pack(MAGIC, VERSION, COMMAND, len(payload), 0) + payload)
        return self.receive()[1]

    def goodbye(self):
        kind, payload, _ = self.receive()
        assert kind == GOODBYE
        return payload[4:].decode()

    def send_attach(self, payload=None, memory=None, version=VERSION):
        payload = payload or description()
        bell = [end.detach() for end in socket.socketpair()]
        fds = [bell[1], memory_fd() if memory is None else memory]
        self.fds += [bell[0], *fds]
        header = HEADER.pack(MAGIC, version, ATTACH, len(payload), len(fds))
        self.socket.sendall(header)
        if version == VERSION:
            socket.send_fds(self.socket, [payload], fds)

    def attach(self):
        self.send_attach()
        kind, _, (channel, self.doorbell, *_) = self.receive()
        assert kind == WELCOME
        self.channel_fd = channel
        self.channel = mmap.mmap(channel, 0)
        return self

    def write_entry(self, opcode, count=0, arguments=b"", **fields):
        """Everything but the index, which is what publishes the entry."""
        entry = {
            "id": SLOTS + self.position,
            "key": 8,
            "offset": 0,
            "first": 0,
            "size": len(arguments),
        } | fields
        arena = len(self.channel) - ARENA_BYTES
        self.channel[arena : arena + len(arguments)] = arguments
        struct.pack_into(
            "Q", self.channel, CLAIMS + 16 * (entry["id"] % SLOTS), entry["id"] << 2 | 1
        )
        values = (
            entry["id"],
            opcode,
            0,
            entry["key"],
            0,
            count,
            entry["first"],
            entry["offset"],
            entry["size"],
        )
        struct.pack_into("Q4B4I", self.channel, self._cell(SUBMISSIONS, self.position) + 8, *values)

    def publish(self, index=None):
        # In one store: struct would first clear the field, which is itself an impossible index.
        cell = ctypes.c_uint64.from_buffer(self.channel, self._cell(SUBMISSIONS, self.position))
        self.position += 1
        cell.value = self.position if index is None else index
        os.eventfd_write(self.doorbell, 1)

    def submit(self, *arguments, **fields):
        self.write_entry(*arguments, **fields)
        self.publish()

    def completed(self):
        return struct.unpack_from("Q", self.channel, COMPLETIONS)[0]

    @staticmethod
    def _cell(ring, position):
        return ring + 128 + 64 * (position % SLOTS)
