from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import kvring
from report.shapes import Shape
from report.store import STORE_BYTES, Store, keys_of


class Kvring(Store):
    def __init__(self, folder: Path, pool_bytes: int = STORE_BYTES) -> None:
        super().__init__(folder)
        self.version, self._socket = kvring.__version__, folder / "socket"
        flags = ["--pool-size", pool_bytes, "--copy-threads", len(os.sched_getaffinity(0))]
        self.start(["kvringd", "--socket", self._socket, *flags], self._socket.exists)

    def connect(self, shape: Shape, blocks: int) -> Client:
        return Client(self._socket, shape, blocks)

    def clear(self) -> None:
        subprocess.run(["ipcctl", "evict", "--socket", self._socket], check=True)


@contextlib.contextmanager
def sidecar(pool_bytes: int) -> Iterator[Path]:
    """Gives its socket."""
    with tempfile.TemporaryDirectory() as folder, Kvring(Path(folder), pool_bytes).servers:
        yield Path(folder, "socket")


class Client:
    def __init__(self, socket: Path, shape: Shape, blocks: int) -> None:
        self.pieces = list(shape.as_pieces(kvring.alloc(blocks * shape.block_bytes), blocks))
        self._cache = kvring.attach(self.pieces, socket=socket)

    def prepare(self, prompt: int, sources: list[int], targets: list[int]) -> None:
        self._keys = [key.encode() for key in keys_of(prompt, len(sources))]
        self._sources, self._targets = sources, targets

    def save(self) -> None:
        self._cache.save(self._keys, self._sources).wait()

    def load(self) -> None:
        with self._cache.lookup(self._keys).wait() as hit:
            self._cache.load(hit, self._targets).wait()

    def close(self) -> None:
        self._cache.close()
