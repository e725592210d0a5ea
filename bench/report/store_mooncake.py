"""Mooncake Store: a master, and a process that owns the memory; through its zero-copy calls."""

from __future__ import annotations

import ctypes
import os
import threading
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mooncake.store
import numpy as np

from report.shapes import Shape
from report.store import STORE_BYTES, Store, free_port, keys_of, listens

_HOST = "127.0.0.1"
_NO_METADATA_SERVER = "P2PHANDSHAKE"
_PACKED_BATCH_BYTES = 16 << 20
# A caller spins until its transfer ends. Many of them starve the threads that move the bytes, and
# the transport gives up after 30 s.
_TCP_CALLERS = threading.Semaphore(max(len(os.sched_getaffinity(0)) // 2, 1))


def _check(what: str, codes: Any) -> None:
    if np.min(codes) < 0:
        raise RuntimeError(f"{what} gave {np.min(codes)}")


class OverSharedMemory(Store):
    """The engine's "dummy client" shares its memory with the process that owns the store."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.version = version("mooncake-transfer-engine-non-cuda")
        programs = Path(mooncake.store.__file__).parent
        master, self._port = free_port(), free_port()
        self._master = f"{_HOST}:{master}"
        flags = [f"--rpc_address={_HOST}", f"--rpc_port={master}", f"--metrics_host={_HOST}"]
        flags += [f"--metrics_port={free_port()}", "--enable_metric_reporting=false"]
        self.start([programs / "mooncake_master", *flags], listens(master))
        flags = [f"--host={_HOST}", f"--port={self._port}", f"--global_segment_size={STORE_BYTES}"]
        flags += [f"--master_server_address={self._master}", "--threads=2"]
        flags += [f"--metadata_server={_NO_METADATA_SERVER}"]
        self.start([programs / "mooncake_client", *flags], listens(self._port))
        self._keeper = self._open()

    def _open(self) -> Any:
        store = mooncake.store.MooncakeDistributedStore()
        _check("setup_dummy", store.setup_dummy(0, 16 << 20, f"{_HOST}:{self._port}"))
        return store

    def connect(self, shape: Shape, blocks: int) -> Client:
        return Client(self._open(), shape, blocks)

    def clear(self) -> None:
        _check("remove_all", self._keeper.remove_all(force=True))


class OverTcp(OverSharedMemory):
    """The engine is a client of its own, with no memory in the store."""

    def connect(self, shape: Shape, blocks: int) -> Client:
        return PackingClient(self._open(), shape, blocks)

    def _open(self) -> Any:
        store = mooncake.store.MooncakeDistributedStore()
        _check(
            "setup", store.setup(_HOST, _NO_METADATA_SERVER, 0, 16 << 20, "tcp", "", self._master)
        )
        return store


class Client:
    def __init__(self, store: Any, shape: Shape, blocks: int) -> None:
        size = blocks * shape.block_bytes
        self._store, self._allocator = store, mooncake.store.MooncakeHostMemAllocator()
        self._address = self._allocator.alloc(size)
        _check("register_buffer", store.register_buffer(self._address, size))
        self._buffer = (ctypes.c_char * size).from_address(self._address)
        self.pieces = list(shape.as_pieces(self._buffer, blocks))

    def _addresses(self, blocks: list[int]) -> Any:
        starts = np.array([piece.ctypes.data for piece in self.pieces])
        return np.add.outer(np.array(blocks) * self.pieces[0].strides[0], starts).tolist()

    def prepare(self, prompt: int, sources: list[int], targets: list[int]) -> None:
        self._keys = keys_of(prompt, len(sources))
        self._sources, self._targets = self._addresses(sources), self._addresses(targets)
        self._sizes = [[self.pieces[0].strides[0]] * len(self.pieces)] * len(sources)

    def save(self) -> None:
        put = self._store.batch_put_from_multi_buffers
        _check("batch_put", put(self._keys, self._sources, self._sizes))

    def load(self) -> None:
        get = self._store.batch_get_into_multi_buffers
        _check("batch_get", get(self._keys, self._targets, self._sizes))

    def close(self) -> None:
        self._store.unregister_buffer(self._address)
        self._store.close()
        self._allocator.free(self._address)


class PackingClient(Client):
    """Sends each block as one buffer, which it gathers first.

    Over TCP each buffer is a round trip of its own. The transport also queues only 2,048 of them
    for a peer, and fails a call that has more with -800.
    """

    def __init__(self, store: Any, shape: Shape, blocks: int) -> None:
        step = min(max(_PACKED_BATCH_BYTES // shape.block_bytes, 1), blocks)
        self._batches = [slice(at, at + step) for at in range(0, blocks, step)]
        super().__init__(store, shape, blocks)
        self._memory = shape.as_pieces(self._buffer, blocks)
        self._packed = np.zeros((step, *self._memory[:, 0].shape), np.uint64)
        _check(
            "register_buffer", store.register_buffer(self._packed.ctypes.data, self._packed.nbytes)
        )
        self._starts = [block.ctypes.data for block in self._packed]

    def prepare(self, prompt: int, sources: list[int], targets: list[int]) -> None:
        self._keys, self._sources, self._targets = keys_of(prompt, len(sources)), sources, targets

    def _arguments(self, batch: slice) -> tuple[list[str], list[int], list[int]]:
        keys = self._keys[batch]
        return keys, self._starts[: len(keys)], [self._packed[0].nbytes] * len(keys)

    def save(self) -> None:
        for batch in self._batches:
            for place, block in enumerate(self._sources[batch]):
                self._packed[place] = self._memory[:, block]
            with _TCP_CALLERS:
                _check("batch_put", self._store.batch_put_from(*self._arguments(batch)))

    def load(self) -> None:
        for batch in self._batches:
            with _TCP_CALLERS:
                _check("batch_get", self._store.batch_get_into(*self._arguments(batch)))
            for place, block in enumerate(self._targets[batch]):
                self._memory[:, block] = self._packed[place]

    def close(self) -> None:
        self._store.unregister_buffer(self._packed.ctypes.data)
        super().close()
