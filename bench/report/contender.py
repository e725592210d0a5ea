"""One store's engine, in a process of its own, so that one that crashes or hangs harms no other."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from report.shapes import Shape
from report.store import Client, Store

_PATIENCE_SECONDS = 240
# Without the first two, LMCache reports its use to its makers.
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_STORE_MEMCPY": "1",
    # Freed memory is kept, so that no client or server pays for page faults in each round.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_CONF": "dirty_decay_ms:-1",
    # Idle torch threads would spin on the processors that the other side needs.
    "OMP_WAIT_POLICY": "passive",
}


@dataclass(frozen=True)
class Case:
    shape: Shape
    blocks: int  # of each client's prompt
    clients: int = 1


class ContenderError(Exception):
    pass


def _places(blocks: list[int], piece: Any) -> Any:
    """For each word of a piece whose prompt lies in `blocks`, its place in the prompt."""
    places = np.empty_like(piece)
    places[blocks] = np.arange(piece.size, dtype=np.uint64).reshape(piece.shape)
    return places


def _mark(prompt: int, piece: int) -> np.uint64:
    """Added to the places, so that no two words are the same."""
    return np.uint64(prompt << 44 | piece << 36)


class _Engine:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._clients: list[Client] = []

    def version(self) -> str:
        return self._store.version

    def begin(self, case: Case) -> None:
        self._case, self._threads = case, ThreadPoolExecutor(case.clients)
        self._clients = [self._store.connect(case.shape, case.blocks) for _ in range(case.clients)]

    def end(self) -> None:
        self._threads.shutdown()
        while self._clients:
            self._clients.pop().close()

    def _rate(self, action: str) -> float:
        start = time.perf_counter()
        if len(self._clients) == 1:
            getattr(self._clients[0], action)()
        else:
            list(self._threads.map(lambda client: getattr(client, action)(), self._clients))
        moved = self._case.clients * self._case.blocks * self._case.shape.block_bytes
        return moved / (time.perf_counter() - start) / 1e9

    def play(self, number: int) -> tuple[float, float]:
        """Saves a new prompt from scattered blocks, and loads it into others. Both in GB/s."""
        count, order = self._case.blocks, random.Random(number)
        sources, targets = order.sample(range(count), count), order.sample(range(count), count)
        prompts = dict(enumerate(self._clients, number * len(self._clients)))
        places = _places(sources, self._clients[0].pieces[0])
        for prompt, client in prompts.items():
            client.prepare(prompt, sources, targets)
            for piece, array in enumerate(client.pieces):
                np.add(places, _mark(prompt, piece), out=array)
        save = self._rate("save")
        self._store.settle()
        for client in self._clients:
            for array in client.pieces:
                array.fill(0)
        load = self._rate("load")
        places = _places(targets, self._clients[0].pieces[0])
        for prompt, client in prompts.items():
            for piece, array in enumerate(client.pieces):
                np.subtract(array, _mark(prompt, piece), out=array)
                if not np.array_equal(array, places):
                    raise ContenderError(f"piece {piece} came back with wrong bytes")
        self._store.clear()
        return save, load


def _serve(path: str, folder: Path, pipe: Connection) -> None:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    with contextlib.ExitStack() as servers:
        try:
            module, name = path.split(":")
            store = getattr(importlib.import_module(module), name)(folder)
            servers.push(store.servers)
            engine = _Engine(store)
            for method, arguments in iter(pipe.recv, None):
                pipe.send(getattr(engine, method)(*arguments))
        except Exception as error:
            pipe.send(ContenderError(f"{type(error).__name__}: {error}"))
    os._exit(0)  # some clients leave threads that never end


class Contender:
    """`path` is "module:class" of a Store. After an error, the next call starts it afresh."""

    def __init__(self, name: str, path: str, folder: Path) -> None:
        self.name, self._path, self._folder = name, path, folder
        self._process: multiprocessing.process.BaseProcess | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._path, self._folder, theirs))
            with mock.patch.dict(os.environ, _ENVIRONMENT):  # malloc reads it at the start
                self._process.start()
            theirs.close()
        try:
            self._pipe.send((method, arguments))
            late = ContenderError(f"no answer within {_PATIENCE_SECONDS} s")
            answer = self._pipe.recv() if self._pipe.poll(_PATIENCE_SECONDS) else late
        except (EOFError, OSError):
            answer = ContenderError("its process died")
        if isinstance(answer, ContenderError):
            self.stop()
            raise answer
        return answer

    def stop(self) -> None:
        if self._process:
            with contextlib.suppress(OSError):
                self._pipe.send(None)
            self._process.join(30)
            self._process.kill()
            self._process = None
