"""What the comparison asks of each store, and what their adapters share."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from report.shapes import Shape

STORE_BYTES = 1280 << 20  # twice the largest prompt, so that no store has to evict
_START_SECONDS = 120
_SET_PARENT_DEATH_SIGNAL = 1
_LIBC = ctypes.CDLL(None)


class Client(Protocol):
    pieces: list[Any]  # its KV memory: for each piece, an array of block and word

    def prepare(self, prompt: int, sources: list[int], targets: list[int]) -> None:
        """Whatever an engine has at hand before it asks: keys, tokens, addresses. Not timed."""

    def save(self) -> None: ...

    def load(self) -> None: ...

    def close(self) -> None: ...


class Store:
    """Starts its servers as processes of their own, which end with this one."""

    version = ""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.servers = contextlib.ExitStack()

    def connect(self, shape: Shape, blocks: int) -> Client:
        raise NotImplementedError

    def settle(self) -> None:
        """Returns once what has been saved can hit. Not timed."""

    def clear(self) -> None:
        raise NotImplementedError

    def start(self, command: Sequence[object], is_up: Callable[[], bool]) -> None:
        process = subprocess.Popen(
            list(map(str, command)),
            preexec_fn=die_with_parent,  # noqa: PLW1509
        )
        self.servers.callback(_stop, process)
        deadline = time.monotonic() + _START_SECONDS
        while not is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{Path(str(command[0])).name} did not start")
            time.sleep(0.05)


def die_with_parent() -> None:
    _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def listens(port: int) -> Callable[[], bool]:
    def is_up() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    return is_up


def keys_of(prompt: int, count: int) -> list[str]:
    return [f"{prompt:016x}{block:016x}" for block in range(count)]
