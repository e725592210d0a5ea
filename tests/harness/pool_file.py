"""A pool file, read and damaged as docs/format-pool.md describes it."""

import ctypes
import os
import struct

PAGE, HEADERS, PAGES_OFFSET = 4096, (4096, 8192), 2 << 20
SLOT_BYTES, EXTRA_BYTES, NAMESPACES = 64, 64, 1024
PUBLISHED = 2
OPTIONAL = 1


def _xxh3(data):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    function.restype, function.argtypes = ctypes.c_uint64, (ctypes.c_char_p, ctypes.c_size_t)
    return function(bytes(data), len(data))


class PoolFile:
    def __init__(self, path):
        self.path = path

    def read(self, offset, count):
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), count, offset)

    def write(self, offset, data):
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)

    def number(self, offset, kind="I"):
        return struct.unpack(kind, self.read(offset, struct.calcsize(kind)))[0]

    def flip(self, offset, bit=0):
        self.write(offset, bytes([self.read(offset, 1)[0] ^ 1 << bit]))

    def section(self, kind):
        return self.number(HEADERS[0] + 40 + 24 * (kind - 1) + 8, "Q")

    @property
    def table(self):
        return self.section(2)

    def namespace(self, position):
        return self.table + PAGE + 1024 * position

    def slot(self, number):
        return self.namespace(NAMESPACES) + SLOT_BYTES * number

    def extra(self, number):
        return self.section(3) + EXTRA_BYTES * number

    def page_of(self, slot):
        return PAGES_OFFSET + PAGE * self.number(self.slot(slot) + 24)

    def rewrite_headers(self, version=2, section=None):
        """As a later release would. `section` is the kind and the flags of one to add."""
        header = bytearray(self.read(HEADERS[0], PAGE))
        struct.pack_into("I", header, 16, version)
        if section:
            end = self.path.stat().st_size
            struct.pack_into("Q", header, 32, 5)
            struct.pack_into("IIQQ", header, 40 + 4 * 24, *section, end, PAGE)
            self.write(end, b"x" * PAGE)
        struct.pack_into("Q", header, 0, _xxh3(header[8:]))
        for offset in HEADERS:
            self.write(offset, header)
        self.write(8, struct.pack("I", version))
