"""A server and its children: started with a log, paused, timed and stopped as one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from report.store import die_with_parent

_MAX_START_SECONDS = 900  # several engines start at once, perhaps with no bytecode yet
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "LMCACHE_TRACK_USAGE": "false"}


def isolate() -> None:
    # The user's own settings must not aim the benchmark at a sidecar or a file in real use.
    for name in [name for name in os.environ if name.startswith("KVRING_")]:
        del os.environ[name]
    os.environ.update(_NO_TELEMETRY)


def cancel_on_signals() -> None:
    """The calling task then unwinds, and stops its servers."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


def _lead_a_group() -> None:
    """Not setsid, since Linux would then share the processors out by server and ignore `nice`."""
    os.setpgid(0, 0)
    die_with_parent()


class Server:
    def __init__(
        self, command: Sequence[object], log: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                preexec_fn=_lead_a_group,  # noqa: PLW1509
            )
        self.pid = self._process.pid
        self._family = [psutil.Process(self.pid)]

    async def wait_until(self, is_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _MAX_START_SECONDS
        while not is_up():
            self.check()
            if time.monotonic() > deadline:
                raise RuntimeError(f"{self._log.stem} did not start in {_MAX_START_SECONDS} s")
            await asyncio.sleep(0.2)
        self._family += self._family[0].children(recursive=True)

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            log = re.sub(r".*WARNING.*", "", self._log.read_text(errors="replace"))
            errors = re.findall(r"\w*(?:Error|error): .*", log)
            raise RuntimeError(": ".join([f"{self._log.stem} ended with {status}", *errors[:1]]))

    def cpu_seconds(self) -> float:
        seconds = 0.0
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self) -> None:
        """At once, since all that it holds is scratch."""
        self.send(signal.SIGKILL)
        self._process.wait()
