"""What servers have in common in a test."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path


def has_work(task):
    """It runs, waits for a processor or a disk, or is stalled by `make jitter`."""

    def runs():
        return (task / "stat").read_text().rpartition(") ")[2][0] in "RD"

    def is_stalled():
        return "sigtimedwait" in (task / "wchan").read_text()

    return runs() or is_stalled() or runs()


class ServerProcess:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.log_path = folder / "log"
        self.process = None

    def spawn(self, command, env):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=self.folder, env=env
            )

    @property
    def log(self):
        """With all that was logged so far, though our programs write it on a thread of its own."""
        for thread in self.threads("log"):
            self.await_sleep(thread)
        return self.log_path.read_text()

    def threads(self, name):
        found = []
        if self.process and self.process.returncode is None:
            tasks = []
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                tasks = list(Path(f"/proc/{self.process.pid}/task").iterdir())
            for task in tasks:
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    if (task / "comm").read_text().strip() == name:
                        found.append(int(task.name))
        return found

    def await_sleep(self, thread):
        """Until the thread has run out of work. One that never does is given up on."""
        task, deadline = Path(f"/proc/{self.process.pid}/task/{thread}"), time.monotonic() + 5
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            while has_work(task) and time.monotonic() < deadline:
                time.sleep(0.001)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log

    def restart(self):
        """After a kill, at the same address."""
        self.kill()
        return self.start()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
