"""meta/directory.h through ctypes: the very client that a sidecar uses."""

import ctypes
import functools
import os
import time
import weakref
from ctypes import byref, c_bool, c_char, c_int64, c_uint8, c_uint16, c_uint32, c_void_p
from typing import NamedTuple

from harness.meta import BOTH
from harness.sidecar import BUILD

Address = c_char * 272
OPAQUE_BYTES = 32768  # more than a location, a secret or an error takes


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Update = structure(
    id=c_uint8 * 32, key=ctypes.c_uint64 * 2, group=c_uint32, tiers=c_uint8, reclaimable=c_bool
)
Question = structure(
    id=ctypes.c_char_p,
    group=c_uint32,
    keys=ctypes.c_char_p,
    held=ctypes.c_char_p,
    key_count=c_uint32,
    tiers=c_uint8,
    with_gaps=c_bool,
    excluded=ctypes.c_char_p,
    excluded_count=c_uint32,
)
RawPlan = structure(
    key_count=c_uint32,
    owner_count=c_uint32,
    leg_count=c_uint32,
    owners=Address * 8,
    legs=structure(first=c_uint16, count=c_uint16, owner=c_uint8, tier=c_uint8) * 4096,
    spare_count=c_uint32,
    choice_count=c_uint32,
    choices=structure(first=c_uint16, count=c_uint16, in_ram=c_uint8, on_ssd=c_uint8) * 4096,
)
Host = structure(address=Address, features=c_uint32)
Place = structure(count=ctypes.c_uint64, mark=ctypes.c_uint64)
Report = structure(
    name=Address,
    address=Address,
    flags=c_uint32,
    lifetime_ms=c_uint32,
    confirmed=c_uint32,
    failed=c_uint32,
    problem=c_char * 240,
    silent_ms=ctypes.c_uint64,
)
Erasures = c_uint8 * 104 * 128
CheckIn = structure(place=Place, report=Report, count=c_uint32, erasures=Erasures)
ListState = structure(is_lost=c_bool, quiet_ms=ctypes.c_uint64)
News = structure(
    state=ListState,
    was_caught_up=c_bool,
    has_more=c_bool,
    place=Place,
    count=c_uint32,
    erasures=Erasures,
)
CAUGHT_UP, REFILLING, STOPPED, GONE = 1, 2, 4, 8


class Roll(NamedTuple):
    is_lost: bool
    quiet_ms: int
    hosts: dict  # how many erasures each has confirmed


class Plan(NamedTuple):
    key_count: int
    legs: list  # of (first, count, owner, tier)


class DirectoryError(OSError):
    pass


@functools.cache
def library():
    loaded = ctypes.CDLL(str(BUILD / "tests/libdirectory.so"))
    assert loaded.sodium_init() >= 0
    return loaded


def call(name, *arguments):
    error = ctypes.create_string_buffer(OPAQUE_BYTES)
    if (code := getattr(library(), name)(*arguments, error)) < 0:
        raise DirectoryError(-code, error.value.decode())


def address(text):
    return text.encode().ljust(ctypes.sizeof(Address), b"\0")


def path_or_null(path):
    return os.fsencode(path) if path else None


class Location:
    """`tls` is a certificate, its key and an authority, of which any may be None."""

    def __init__(self, url, secret_file=None, password_file=None, tls=()):
        self.bytes, secret = (ctypes.create_string_buffer(OPAQUE_BYTES) for _ in range(2))
        self.files = (ctypes.c_char_p * 3)(*map(path_or_null, tls or ()))
        weakref.finalize(self, library().directory_location_close, self.bytes)
        call("secret_read", secret, path_or_null(secret_file))
        call("directory_locate", self.bytes, url.encode(), path_or_null(password_file), secret)
        call("directory_location_open", self.bytes, self.files)


class Directory:
    def __init__(self, url, secret_file=None, password_file=None, timeout=30, tls=()):
        """In place of a URL, a location makes it another connection of the same host."""
        self.timeout, self.handle = timeout, c_void_p()
        is_url = isinstance(url, str)
        self.location = Location(url, secret_file, password_file, tls) if is_url else url
        call("directory_connect", byref(self.handle), self.location.bytes, self.deadline())

    def deadline(self):
        return c_int64(time.monotonic_ns() + int(self.timeout * 1e9))

    def ask(self, name, *arguments):
        call(f"directory_{name}", self.handle, *arguments, self.deadline())

    def close(self):
        library().directory_close(self.handle)
        self.handle = c_void_p()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def begin(self, owner, lifetime=600):
        self.owner = owner
        self.ask("begin_epoch", address(owner), c_int64(int(lifetime * 1e9)))
        return self

    def heartbeat(self):
        self.ask("heartbeat")

    def end(self):
        self.ask("end_epoch")

    def publish(self, updates):
        """Each is (namespace, group, key, tiers). Returns the hints."""
        packed = b"".join(
            namespace + key + group.to_bytes(4, "little") + bytes([tiers, 0, 0, 0])
            for namespace, group, key, tiers in updates
        )
        array = (Update * len(updates)).from_buffer_copy(packed)
        self.ask("publish", array, len(updates))
        return [update.reclaimable for update in array]

    def hosts(self):
        """The features of each live owner."""
        rows, count = ctypes.POINTER(Host)(), c_uint32()
        self.ask("list_hosts", byref(rows), byref(count))
        found = {row.address.decode(): row.features for row in rows[: count.value]}
        ctypes.CDLL(None).free(rows)
        return found

    def check_in(self, name, place=None, erasures=(), **report):
        """Returns the news, whose `listed` has its erasures."""
        said = CheckIn(place or Place(), Report(name.encode(), **report), len(erasures))
        ctypes.memmove(said.erasures, b"".join(erasures), 104 * len(erasures))
        news = News()
        self.ask("check_in", byref(said), byref(news))
        news.listed = [bytes(erasure) for erasure in news.erasures[: news.count]]
        return news

    def end_of_list(self):
        news = self.check_in("reader", flags=GONE)
        while news.has_more:
            news = self.check_in("reader", news.place, flags=GONE)
        return news.place

    def reports(self, place=None):
        state, rows, count = ListState(), ctypes.POINTER(Report)(), c_uint32()
        self.ask("list_reports", place or Place(), byref(state), byref(rows), byref(count))
        found = {row.name.decode(): row.confirmed for row in rows[: count.value]}
        ctypes.CDLL(None).free(rows)
        return Roll(state.is_lost, state.quiet_ms, found)

    def plan(self, namespace, keys, *, group=0, held=None, tiers=BOTH, gaps=False, excluded=()):
        held = bytes(held or len(keys))
        names = b"".join(map(address, excluded))
        question = Question(
            namespace, group, b"".join(keys), held, len(keys), tiers, gaps, names, len(excluded)
        )
        plan = RawPlan()
        self.ask("plan", byref(question), byref(plan))
        owners = [owner.value.decode() for owner in plan.owners[: plan.owner_count]]
        legs = plan.legs[: plan.leg_count]
        assert sorted({leg.owner for leg in legs}) == list(range(len(set(owners))))
        return Plan(plan.key_count, [(x.first, x.count, owners[x.owner], x.tier) for x in legs])
