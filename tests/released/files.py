"""Has a real kvringd write a small pool file, SSD ring and erasure log, and says what they hold.

Stored files depend on the engines, keys and contents here. Add to those, but change none.
"""

import contextlib
import hashlib
import lzma
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kvring
from harness.sidecar import Sidecar

POOL, RING, ERASURES = "pool", "kvring.ring", "erasures"
STAMP_EVERY_BYTES = 1024


class Shape(NamedTuple):
    model: str
    layer_bytes: int
    groups: tuple = ((1, 0),)  # span and window
    shards: int = 1
    tenant: bool = False
    key_bytes: int = 32


SHAPES = {
    "plain": Shape("a", 4096),
    "short keys": Shape("b", 3001, key_bytes=8),
    "tenant": Shape("a", 4096, tenant=True),  # only its socket tells it from the plain one
    "shards": Shape("a", 2500, shards=2),
    "window": Shape("a", 2048, groups=((2, 0), (1, 3))),
    "large": Shape("a", 72 * 4096),
    "dropped": Shape("c", 8 * 4096),
}
SMALL = ("plain", "short keys", "tenant", "shards", "window")
LAYERS, CHAIN_KEYS = 2, 6

# Engine, chain and length.
IN_BOTH = [
    *((name, "new", CHAIN_KEYS) for name in SMALL),
    ("large", "new", 1),
    ("dropped", "after the drop", 1),
]
ON_THE_RING = [(name, "evicted", CHAIN_KEYS) for name in SMALL]
FILLER = [("dropped", f"filler {number}", 4) for number in range(19)]
GONE = [
    ("plain", "overwritten", CHAIN_KEYS),
    ("shards", "half saved", 1),
    *FILLER,
    *(("dropped", f"after {name}", 1) for name in SMALL),
]
# Since 0.2. Each is saved with its chain's name as its erase tag and its annex. The second is
# erased while the pool file and the ring are away, so only the erasure log knows of that.
TAGGED, ERASED = ("plain", "tagged", 2), ("plain", "erased", 2)


def flags(tenant_socket, pool_folder=None, ring_folder=None):
    chosen = ["--pool-size", "1MiB", "--tenant", f"guest={tenant_socket}"]
    chosen += ["--pool-file", pool_folder / POOL] if pool_folder else []
    return chosen + (["--ssd-dir", ring_folder, "--ssd-size", "6MiB"] if ring_folder else [])


class Engine:
    """All the shards of one of SHAPES."""

    def __init__(self, name, socket, tenant_socket):
        self.name, self.shape = name, SHAPES[name]
        sizes = (self.shape.shards, len(self.shape.groups), LAYERS, CHAIN_KEYS)
        self.kv = np.zeros((*sizes, self.shape.layer_bytes), np.uint8)
        self.caches = [
            kvring.attach(
                [
                    kvring.Group(list(layers), span, window)
                    for layers, (span, window) in zip(groups, self.shape.groups, strict=True)
                ],
                {"model": self.shape.model},
                socket=tenant_socket if self.shape.tenant else socket,
                instance=name,
                shard=shard,
                shards=self.shape.shards,
            )
            for shard, groups in enumerate(self.kv)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for cache in self.caches:
            cache.close()

    def keys(self, chain, count):
        digests = (hashlib.sha256(f"{chain} {i}".encode()).digest() for i in range(count))
        return [digest[: self.shape.key_bytes] for digest in digests]

    def blocks(self, count):
        return [range(count // span) for span, _ in self.shape.groups]

    def contents(self, chain):
        """A count that all layers share, so that it compresses, under a stamp of each one's own."""
        count = np.arange(self.shape.layer_bytes)
        kv = np.empty_like(self.kv)
        kv[...] = (count % 251).astype(np.uint8)
        for place in np.ndindex(kv.shape[:-1]):
            stamp = hashlib.sha256(f"{self.name} {chain} {place}".encode()).digest()
            for at in range(4):
                kv[place][at::STAMP_EVERY_BYTES] = stamp[at]
        return kv

    def save(self, chain, count, shards=None, **options):
        self.kv[:] = self.contents(chain)
        for cache in self.caches[:shards]:
            save = cache.save(self.keys(chain, count), self.blocks(count), **options)
            assert save.wait() == count

    def look_up(self, chain, count):
        return self.caches[0].lookup(self.keys(chain, count), timeout=60).wait()

    def assert_holds(self, chain, count):
        """Each prefix is loaded, since a window shows only its last blocks. Returns the sources."""
        contents, sources = self.contents(chain), []
        step = max(span for span, _ in self.shape.groups)
        for length in range(step, count + 1, step):
            self.kv[:] = 0
            with self.look_up(chain, length) as hit:
                assert hit.count == length, f"'{self.name}' hits {hit.count} keys of '{chain}'"
                for cache in self.caches:
                    cache.load(hit, self.blocks(length)).wait()
            sources.append(hit.sources)
            expected = np.zeros_like(contents)
            for group, (span, window) in enumerate(self.shape.groups):
                end = length // span
                part = np.s_[:, group, :, max(end - window, 0) if window else 0 : end]
                expected[part] = contents[part]
            assert np.array_equal(self.kv, expected), f"'{self.name}' loads wrong '{chain}'"
        return sources


def _fill(sidecar, tenant_socket):
    def save(name, chain, count, shards=None, **options):
        with Engine(name, sidecar.socket, tenant_socket) as engine:
            engine.save(chain, count, shards, **options)
            (namespace,) = {row["namespace"] for row in sidecar.ask("clients")}
        sidecar.ask("flush")
        sidecar.assert_clean()
        return namespace

    # The older half of the ring is dead, so that rewrites while it is read back cost no hit.
    for saved in [("plain", "overwritten", CHAIN_KEYS), *FILLER, *ON_THE_RING]:
        save(*saved)
    sidecar.ctl("evict")
    for name in SMALL:
        save(name, "new", CHAIN_KEYS)
        dropped = save("dropped", f"after {name}", 1)
    sidecar.ctl("drop", dropped)
    save("large", "new", 1)  # into the holes that the drop left, so it has several extents
    save("dropped", "after the drop", 1)
    for name, chain, count in (TAGGED, ERASED):
        save(name, chain, count, erase_tag=chain, annexes=[chain.encode()] * count)
    save("shards", "half saved", 1, shards=1)
    assert sidecar.ring()["head"] > sidecar.ring()["size_bytes"]


@contextlib.contextmanager
def _running(folder, *options):
    sidecar = Sidecar(folder, *options)
    try:
        yield sidecar.start()
        sidecar.stop()
    finally:
        sidecar.kill()


def write(release):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as on_disk,
        tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory,
    ):
        folder, shm = Path(on_disk), Path(in_memory)
        guest, log = folder / "guest", ("--erasure-log", folder / ERASURES)
        with _running(folder, *flags(guest, shm, folder), *log) as sidecar:
            _fill(sidecar.await_recovery(), guest)
        with _running(folder, *flags(guest), *log) as sidecar:
            sidecar.ctl("erase", "tag", ERASED[1], "default")
        for path in (shm / POOL, folder / RING, folder / ERASURES):
            (release / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))


def unpack(release, name, folder):
    (folder / name).touch(0o600)
    (folder / name).write_bytes(lzma.decompress((release / f"{name}.xz").read_bytes()))
    return folder
