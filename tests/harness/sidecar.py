"""A real kvringd, and the checks that end every test."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest

from harness.process import ServerProcess
from harness.raw_client import RawClient

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TEST_BUILD", ROOT / "build"))
LISTENING = "00010000"
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_ALL = 17, 0x4206, 0x4207, 0x40000000


def run(program, *arguments, env=None, timeout=100):
    return subprocess.run(
        [BUILD / "bin" / program, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        check=False,
    )


def eventually(condition, what="", timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never came true: {what or condition}"
        time.sleep(0.005)
    return value


WITHOUT_IO_URING = [sys.executable, str(Path(__file__).with_name("no_io_uring.py"))]
WITHOUT_MEMLOCK = ["prlimit", "--memlock=65536"]
if os.geteuid() == 0:
    WITHOUT_MEMLOCK += ["setpriv", "--bounding-set=-ipc_lock"]


class Sidecar(ServerProcess):
    def __init__(self, folder, *flags, env=None, launcher=(), build=BUILD):
        super().__init__(folder)
        self.build = build
        self.socket = str(folder / "socket")
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.admin_socket = dict(pairwise(self.flags)).get("--admin-socket", self.socket + ".admin")
        self.launcher = list(launcher)

    def start(self):
        return self.launch().await_start()

    def launch(self):
        env = {**os.environ, "KVRING_POOL_SIZE": "64MiB", "ASAN_OPTIONS": "", **self.env}
        if self.build != BUILD:  # another release is not built with a sanitizer
            env.pop("LD_PRELOAD", None)
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [*self.launcher, self.build / "bin/kvringd", "--socket", self.socket, *self.flags],
                stderr=log,
                env=env,
            )
        return self

    def await_start(self):
        eventually(lambda: self.process.poll() is not None or self.answers(), "kvringd starts")
        assert self.process.poll() is None, self.log
        return self

    def answers(self):
        try:
            with RawClient(self.socket):
                return bool(self.ask("status"))
        except OSError:
            return False

    def ask(self, command):
        """As ipcctl does, without the cost of a process for each of the many polls."""
        with RawClient(self.admin_socket) as client:
            return json.loads(client.command(command))

    def ctl(self, *arguments):
        answer = run("ipcctl", *arguments, "--json", "--socket", self.socket)
        assert answer.returncode == 0, answer.stderr
        return json.loads(answer.stdout)

    def __getitem__(self, name):
        status = self.ask("status")
        return {**status, **status["counters"]}[name]

    def ring(self, number=0):
        return self.ask("ssd")[number]

    def await_recovery(self):
        eventually(lambda: all(ring["state"] != "recovering" for ring in self.ask("ssd")))
        return self

    def descriptors(self):
        """Each one's path in /proc, with what it names. One may close while they are listed."""
        found = {}
        for fd in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found[fd] = os.readlink(fd)
        return found

    def client_resources(self):
        """The mappings and descriptors that the process holds for clients."""
        proc = Path(f"/proc/{self.process.pid}")
        held = [*(proc / "maps").read_text().splitlines(), *self.descriptors().values()]
        found = [item for item in held if "/memfd:" in item and "kvring-pool" not in item]
        sockets = [item for item in held if item.startswith("socket:")]
        pidfds = [item for item in held if "pidfd" in item]
        if os.environ.get("TEST_GPU") == "real":
            return pidfds[1:]  # a real driver keeps sockets and memfds of its own
        rows = [row.split() for row in (proc / "net/unix").read_text().splitlines()]
        connected = {f"socket:[{row[6]}]" for row in rows if row[3] != LISTENING}
        return found + [item for item in sockets if item in connected] + pidfds[1:]  # its own

    def assert_clean(self):
        """With every client closed: no pin, lease, mapping or descriptor is left."""
        held = ("clients", "pins", "leases", "loans", "staged_bytes")
        eventually(lambda: not any(map(self.ask("status").get, held)), "no pins")
        eventually(lambda: not self.client_resources(), "no mappings or descriptors")

    @contextlib.contextmanager
    def stuck(self, *names, which=slice(None)):
        """Stops only the threads of these names, as a debugger would."""
        ptrace = ctypes.CDLL(None, use_errno=True).ptrace
        threads = [thread for name in names for thread in self.threads(name)][which]
        assert threads
        for thread in threads:
            self.await_sleep(thread)  # in the middle of its work it may hold what others need
            if ptrace(PTRACE_SEIZE, thread, None, None) != 0:
                pytest.skip(f"cannot trace a child here: {os.strerror(ctypes.get_errno())}")
            ptrace(PTRACE_INTERRUPT, thread, None, None)
            os.waitpid(thread, WAIT_ALL)
        try:
            yield
        finally:
            for thread in threads:
                if ptrace(PTRACE_DETACH, thread, None, None) != 0:
                    os.waitpid(thread, WAIT_ALL)  # it was killed meanwhile
