"""A second reader of the ring file, written from docs/format-ring.md. It can forge records."""

import struct
from typing import NamedTuple

import xxhash

PAGE = 4096
EXTENT = 126 * PAGE
SUMMARIES = 20 * PAGE  # of a ring that was never resized
SEGMENTS = 80  # within a record's header


class Record(NamedTuple):
    begin: int
    offset: int
    size: int


class RingFile:
    def __init__(self, folder, name="kvring.ring"):
        self.path = folder / name
        self.seed, self.extents, self.data_offset, self.summaries, self.erasures = struct.unpack(
            "<5Q", self.read(32, 40)
        )

    def read(self, offset, size):
        with self.path.open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)

    def write(self, offset, data):
        with self.path.open("r+b", buffering=0) as file:
            file.seek(offset)
            file.write(data)

    def sealed(self, structure, seed=None):
        checksum = xxhash.xxh3_64_intdigest(
            bytes(structure[8:]), self.seed if seed is None else seed
        )
        return struct.pack("<Q", checksum) + structure[8:]

    def records(self):
        found = []
        for place in range(self.extents):
            summary = self.read(self.summaries + place * PAGE, PAGE)
            extent, count = struct.unpack_from("<QI", summary, 8)
            for entry in range(count if summary == self.sealed(summary) else 0):
                pages, page = struct.unpack_from("<IB", summary, 32 + 56 * entry + 48)
                offset = self.data_offset + place * EXTENT + page * PAGE
                found.append(Record(extent * EXTENT + page * PAGE, offset, (pages + 1) * PAGE))
        return sorted(found)

    def flip_bit(self, offset):
        self.write(offset, bytes([self.read(offset, 1)[0] ^ 4]))

    def forge_segments(self, record, runs):
        """Gives a record other segments, as (bytes, count), under a valid checksum."""
        header = bytearray(self.read(record.offset, PAGE))
        struct.pack_into("<II", header, SEGMENTS + 8, sum(count for _, count in runs), len(runs))
        for number, run in enumerate(runs):
            struct.pack_into("<QQ", header, SEGMENTS + 16 + 16 * number, *run)
        self.write(record.offset, self.sealed(header))
