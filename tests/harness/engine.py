"""A made-up engine whose blocks are a function of their keys, so that every byte can be checked."""

import hashlib
import zlib

import numpy as np

import kvring
from harness.memory import SharedMemory
from harness.sidecar import eventually


def chain(name, count):
    return [hashlib.sha256(f"{name} {i}".encode()).digest() for i in range(count)]


class Engine:
    def __init__(self, socket, blocks=64, layers=4, piece=1024, memory=SharedMemory, **options):
        self.shape = (layers, blocks, piece)
        self.memory = memory(layers * blocks * piece)
        self.salt = options.get("shard", 0)
        options.setdefault("factors", {"model": "test"})
        tensors = self.memory.view(lambda flat: list(flat.reshape(self.shape)))
        self.cache = kvring.attach(tensors, socket=socket, **options)

    def content(self, key):
        layers, _, piece = self.shape
        words = np.random.SFC64([zlib.crc32(key), self.salt]).random_raw(layers * piece // 8 + 1)
        return words.view(np.uint8)[: layers * piece].reshape(layers, piece)

    def compute(self, keys, blocks):
        data = self.memory.read().reshape(self.shape)
        for key, block in zip(keys, blocks, strict=True):
            data[:, block] = self.content(key)
        self.memory.write(data.reshape(-1))

    def clear(self):
        self.memory.write(np.zeros(np.prod(self.shape), np.uint8))

    def holds(self, keys, blocks):
        data = self.memory.read().reshape(self.shape)
        pairs = zip(keys, blocks, strict=True)
        return all(np.array_equal(data[:, block], self.content(key)) for key, block in pairs)

    def save(self, keys, parent=None, **options):
        self.compute(keys, range(len(keys)))
        return self.cache.save(keys, range(len(keys)), parent, **options).wait()

    def fetch(self, keys, **options):
        """Loads the hit into the last blocks, backwards, checks it, and returns its length."""
        self.clear()
        with self.cache.lookup(keys, **options).wait() as hit:
            blocks = [self.shape[1] - 1 - i for i in range(hit.count)]
            self.cache.load(hit, blocks).wait()
        self.sources = hit.sources
        assert self.holds(keys[: hit.count], blocks)
        return hit.count

    def look_up_within(self, keys, timeout):
        """The sidecar's `count` and `found`. It asks again if the client gave up before them."""

        def answer():
            lookup = self.cache.lookup(keys, timeout=timeout)
            with lookup.wait() as hit:
                return not lookup.error and (hit.count, hit.found)

        return eventually(answer, "the sidecar answers in time")

    def await_attach(self, number):
        eventually(lambda: self.cache.status().attaches >= number, "the client attaches")

    def await_answer(self):
        """After several kills, where a count of attaches may be that of a sidecar that is gone."""
        eventually(lambda: self.cache.probe(chain("any", 1)).wait().known, "the sidecar answers")
