"""What the soak test does to its cluster. One fault ends before the next begins."""

import contextlib
import errno
import json
import os
import random
import shutil
import subprocess
import time
from collections import Counter
from itertools import pairwise

import pytest
from client import ERASED_USERS, HOSTS, OLD_HOST, USER

from harness.sidecar import BUILD, eventually

HANG_SECONDS = 60
SPARED_CLIENTS = HOSTS
POOL_MIB, SSD_MIB = (4, 6, 8, 12), (8, 12, 20, 32)


def flag(host, name):
    return dict(pairwise(host.flags))[name]


def erasure_ids(host):
    return {erasure["erasure"] for erasure in host.ask("erasures")}


class Faults:
    """The first host, which has the failing disk, and the first clients are never killed."""

    def __init__(self, seed, hosts, directory, clients, disk, board):
        self.hosts, self.directory, self.clients = hosts, directory, clients
        self.disk, self.board = disk, board
        self.new_hosts, self.old_host = hosts[:OLD_HOST], hosts[OLD_HOST]
        self.random = random.Random(seed)
        self.counts = Counter()
        self.spares_directory = False
        self.weights = {
            self.kill_sidecar: 10,
            self.kill_old_sidecar: 3,
            self.kill_directory: 3,
            self.kill_client: 5,
            self.resize: 5,
            self.upgrade: 1,
            self.erase: 2,
            self.erase_while_a_host_is_down: 2,
            self.drain_to_ssd: 1,
            self.drain_to_peers: 1,
            self.freeze: 2,
            self.fail_disk: 1,
        }
        self.deck = []

    def strike(self):
        """Dealt like cards, so that even a short run has every kind."""
        if not self.deck:
            self.deck = list(Counter(self.weights).elements())
            self.random.shuffle(self.deck)
        fault = self.deck.pop()
        fault()
        self.counts[fault.__name__] += 1

    def linger(self, *seconds):
        time.sleep(self.random.choice(seconds))

    def victim(self):
        return self.random.choice(self.new_hosts[1:])

    def kill(self, server):
        assert server.process.poll() is None, server.log[-3000:]
        server.kill()
        self.counts["kills"] += 1

    def bounce(self, server):
        self.kill(server)
        self.linger(0, 0, 0, 0.1, 0.5)
        server.start()

    # ---- Kills ----

    def kill_sidecar(self):
        self.bounce(self.victim())

    def kill_old_sidecar(self):
        self.note_lending()
        self.bounce(self.old_host)

    def note_lending(self):
        lent = self.old_host["lent_ram_blocks"] + self.old_host["lent_ssd_blocks"]
        self.counts["blocks fetched from 0.1"] += lent

    def kill_directory(self):
        if not self.spares_directory:
            self.bounce(self.directory)

    def kill_client(self):
        """One that is still starting has nothing under way, and would never get to show a hang."""
        for client in self.random.sample(self.clients[SPARED_CLIENTS:], 3):
            if client.has_worked():
                self.bounce(client)
                return

    # ---- The second day ----

    def start_with_kills(self, host):
        while self.random.random() < 0.4:
            host.launch()
            time.sleep(self.random.uniform(0, 0.1))
            self.kill(host)
        host.start()

    def resize(self):
        host = self.victim()
        self.kill(host)
        for name, sizes in (("--pool-size", POOL_MIB), ("--ssd-size", SSD_MIB)):
            host.flags[host.flags.index(name) + 1] = f"{self.random.choice(sizes)}MiB"
        self.start_with_kills(host)

    def upgrade(self):
        """Release 0.1 cannot read the files afterwards, so it begins again without them."""
        host, old_build = self.old_host, self.old_host.build
        self.note_lending()
        self.kill(host)
        host.build = BUILD
        self.start_with_kills(host)
        self.counts["blocks upgraded"] += host["restored_blocks"]
        time.sleep(0.5)
        self.kill(host)
        shutil.rmtree(flag(host, "--ssd-dir"))
        os.unlink(flag(host, "--pool-file"))
        host.build = old_build
        host.start()

    @contextlib.contextmanager
    def command(self, host, *arguments):
        with subprocess.Popen(
            [BUILD / "bin/ipcctl", *arguments, "--json", "--socket", host.socket],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def erase(self, down=None):
        """Its blocks must be misses everywhere once every new host that runs has heard."""
        live = [host for host in self.new_hosts if host is not down]
        user = int(self.board[USER])
        self.board[USER] = user + 1
        earlier = erasure_ids(self.hosts[0])
        overwrite = ["--overwrite"] * (self.random.random() < 0.3)
        with self.command(self.random.choice(live), "erase", "tag", f"user {user}", *overwrite):
            eventually(
                lambda: all(erasure_ids(host) - earlier for host in live),
                "every host hears of an erasure",
                HANG_SECONDS,
            )
        self.board[ERASED_USERS] = user + 1
        self.counts["overwrites"] += len(overwrite)

    def erase_while_a_host_is_down(self):
        host = self.victim()
        self.kill(host)
        self.erase(down=host)
        self.start_with_kills(host)

    def drain(self, to):
        """It may fail to move some blocks. It may not hang."""
        host = self.victim()
        with self.command(host, "drain", "--to", to, "--limit", "8MiB") as drain:
            if self.random.random() < 0.25:
                time.sleep(self.random.uniform(0, 0.05))
                self.bounce(self.victim())
            try:
                said, _ = drain.communicate(timeout=HANG_SECONDS)
            except subprocess.TimeoutExpired as late:
                reports = (late.output or b"").decode().splitlines()
                rings = [each.ask("ssd") for each in self.new_hosts]
                pytest.fail(f"a drain hangs: {reports[::50]}\n{rings}\n{host.log[-3000:]}")
        for last_report in said.splitlines()[-1:]:
            self.counts[f"blocks drained to {to}"] += json.loads(last_report)["moved_blocks"]

    def drain_to_ssd(self):
        self.drain("ssd")

    def drain_to_peers(self):
        self.drain("peers")

    # ---- Stalls ----

    def freeze(self):
        server = self.random.choice([*self.hosts, self.directory, self.random.choice(self.clients)])
        with server.frozen():
            self.linger(0.1, 0.1, 0.5, 0.5, 1, 6)

    def fail_disk(self):
        kind = self.random.choice(["read", "write"])
        if self.random.random() < 0.3:
            self.disk.hold(kind, count=4)
        else:
            error = self.random.choice([errno.EIO, errno.ENOSPC, 0])
            self.disk.fail(kind, self.random.choice([1, 7]), error)
        self.linger(0.1, 0.5, 1, 3)
        self.disk.fail(kind, 0)
        self.disk.release(self.random.choice([0, errno.EIO]))
