"""An engine with its cache, which may use the processors only during its own turns."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

from serving import caches
from serving.engine import Engine
from serving.models import VOCABULARY, Model
from serving.processes import Server
from serving.results import Request

# vLLM's worker spins for a second after its last step. It is paused for that long and no longer,
# so that no heartbeat is missed.
_SPIN_SECONDS = 1.05
_WAKE_UP = Request([VOCABULARY.start], 1)


class Contender:
    engine: Engine

    def __init__(self, name: str, model: Model, scratch: Path, logs: Path) -> None:
        kind, settings = caches.parse(name)
        self.name, self.failure = name, ""
        self.cache = kind(settings, model.cache_bytes, scratch, logs)
        self._model, self._logs = model, logs
        self._has_engine = False
        self._resume: asyncio.TimerHandle | None = None
        self._idle_since: tuple[float, float] | None = None
        self._idle_seconds = self._idle_cpu_seconds = 0.0

    @property
    def idle_cpu(self) -> float:
        """The cores that it used between its turns."""
        return self._idle_cpu_seconds / (self._idle_seconds or 1)

    async def start(self, location: str) -> None:
        async with self.failing_alone():
            await self.cache.start()
            connector, environment = self.cache.connector, self.cache.environment
            log = self._logs / "vllm.log"
            self.engine = Engine(self._model, location, connector, environment, log)
            self._has_engine = True
            await self.engine.wait_until_up()

    async def stop(self) -> None:
        if self._resume:
            self._resume.cancel()
        self.cache.stop()
        if self._has_engine:
            self._has_engine = False
            await self.engine.stop()

    @contextlib.asynccontextmanager
    async def failing_alone(self) -> AsyncIterator[None]:
        """An error ends this contender, and the others go on."""
        try:
            yield
            for server in self._servers():
                server.check()
        except Exception as error:
            self.failure = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"{self.name} failed: {self.failure}; see {self._logs}", file=sys.stderr)
            await self.stop()

    async def resume(self) -> None:
        """Every turn starts alike, with an engine that has just taken a step."""
        if self._idle_since:
            self._idle_seconds += time.monotonic() - self._idle_since[0]
            self._idle_cpu_seconds += self._cpu_seconds() - self._idle_since[1]
        if self._resume:
            self._resume.cancel()
        self.engine.server.send(signal.SIGCONT)
        await self.engine.complete(_WAKE_UP)

    def pause(self) -> None:
        send = self.engine.server.send
        send(signal.SIGSTOP)
        self._resume = asyncio.get_running_loop().call_later(_SPIN_SECONDS, send, signal.SIGCONT)
        self._idle_since = time.monotonic(), self._cpu_seconds()

    def forget_idle_start(self) -> None:
        """For a spell in which the benchmark itself uses this contender's servers."""
        self._idle_since = None

    def _servers(self) -> list[Server]:
        return [self.engine.server, *self.cache.servers]

    def _cpu_seconds(self) -> float:
        return sum(server.cpu_seconds() for server in self._servers())
