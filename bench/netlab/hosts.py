"""Real sidecars and kvring-meta on the machines of a lab, encrypting as they do by default."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

import kvring
from netlab.lab import Lab, Machine

_START_SECONDS = 60


class Site(contextlib.ExitStack):
    """A directory, and the hosts that are added. All of it ends when the site is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.lab = self.enter_context(Lab())
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="kvring-")))
        self._secret = self.folder / "secret"
        self._secret.write_text(secrets.token_hex(32))
        machine = self.lab.machine()
        self.url = f"kvring://{machine.ipv4}:7100"
        self.start(machine, "kvring-meta", "--listen", f"{machine.ipv4}:7100")

    def start(self, machine: Machine, *command: object) -> None:
        # The user's KVRING_ variables could point a sidecar at files in real use.
        env = {name: text for name, text in os.environ.items() if not name.startswith("KVRING_")}
        command += ("--secret-file", self._secret, "--log-level", "error")
        dies_with_us = ["setpriv", "--pdeathsig", "KILL"]
        process = subprocess.Popen([*machine.launcher, *dies_with_us, *map(str, command)], env=env)
        self.enter_context(process)
        self.callback(process.terminate)


class Host:
    """A sidecar, and an engine whose prompts are `blocks` long."""

    def __init__(self, site: Site, block_bytes: int, blocks: int, *flags: object) -> None:
        self.machine = site.lab.machine()
        self._socket = site.folder / f"socket{self.machine.number}"
        flags += ("--socket", self._socket, "--meta", site.url, "--nics", "none")
        site.start(self.machine, "kvringd", *flags)
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if time.monotonic() > deadline:
                raise RuntimeError(f"kvringd has not joined the directory in {_START_SECONDS} s")
            time.sleep(0.05)
        self._words = np.frombuffer(kvring.alloc(blocks * block_bytes), "i8").reshape(blocks, -1)
        self._cache = site.enter_context(kvring.attach(self._words, socket=self._socket))

    def _command(self, name: str, check: bool = True) -> bytes:
        command = ["ipcctl", name, "--json", "--socket", str(self._socket)]
        return subprocess.run(command, capture_output=True, check=check).stdout

    def _is_ready(self) -> bool:
        status = json.loads(self._command("status", check=False) or "{}")
        return (
            "cluster" in status
            and status["cluster"]["asks_directory"]
            and status["pool"]["ready_bytes"] == status["pool_bytes"]
        )

    def _keys(self, prompt: str) -> list[bytes]:
        return [f"{prompt} {block}".encode().ljust(32) for block in range(len(self._words))]

    def save(self, prompt: str) -> None:
        keys = self._keys(prompt)
        self._words[:] = [[zlib.crc32(key)] for key in keys]
        if self._cache.save(keys, range(len(keys))).wait() != len(keys):
            raise RuntimeError("an owner's pool is too small")
        self._command("flush")

    def fetch_seconds(self, prompt: str) -> float:
        """The time of a lookup from an empty pool. Its hit must be whole, and is checked."""
        keys = self._keys(prompt)
        self._command("evict")
        self._words[:] = -1
        start = time.perf_counter()
        with self._cache.lookup(keys, timeout=60).wait() as hit:
            seconds = time.perf_counter() - start
            if hit.sources.peer_ram != len(keys):
                raise RuntimeError(f"{len(keys)} blocks were wanted from peers: {hit.sources}")
            self._cache.load(hit, range(len(keys))).wait()
        if (self._words != [[zlib.crc32(key)] for key in keys]).any():
            raise RuntimeError("wrong bytes were loaded")
        return seconds
