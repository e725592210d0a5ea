"""`make soak`: three sidecars, one of release 0.1, a directory and 16 clients, under faults.

Growth can show only in a process that lives on. So the first sidecar and four clients are never
killed, and the directory only during the first half of the kills.
"""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from client import BOARD, COUNTS, HOSTS, OLD_HOST
from faults import HANG_SECONDS, SPARED_CLIENTS, Faults

from harness import release
from harness.cluster import free_port
from harness.process import ServerProcess
from harness.sidecar import BUILD, ROOT

CLIENTS = 16
OLD_LIBRARY_CLIENTS = (9, 15)  # on a new host, and on the old one
WRITE_LIMIT = ("--ssd-daily-writes", "5GiB")  # so that a drain always finds blocks to write
SLACK_KIB, SLACK_FDS = 2048, 4
ESTIMATE_QUEUE_KIB = 32 << 10
# By default glibc keeps up to about 2 MiB in each thread's arena, which would pass for growth.
KEEPS_NO_FREE_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "0", "MALLOC_TOP_PAD_": "0"}
SETTLING_SECONDS = 150  # in which a sidecar touches all of its fixed queues
OUTCOMES = (
    *("overwrites", "pool resizes", "SSD resizes", "blocks upgraded"),
    *("blocks drained to ssd", "blocks drained to peers"),
    *("blocks fetched from 0.1", "blocks fetched by 0.1", "blocks loaded by a 0.1 library"),
)


class Client(ServerProcess):
    def __init__(self, folder, socket, number):
        super().__init__(folder)
        self.arguments = [socket, number, folder / "counts", folder.parent / "board"]
        self.counts = np.memmap(folder / "counts", np.int64, "w+", shape=len(COUNTS))
        self.build = release.built() if number in OLD_LIBRARY_CLIENTS else BUILD
        self.progress = (0, time.monotonic())

    def __getitem__(self, name):
        return int(self.counts[COUNTS.index(name)])

    def start(self):
        self.requests_at_start = self["requests"]
        path = f"{self.build / 'python'}:{ROOT / 'tests'}"
        command = [sys.executable, Path(__file__).with_name("client.py"), *self.arguments]
        self.spawn(command, os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"})
        return self

    def has_worked(self):
        return self["requests"] > self.requests_at_start

    def assert_progress(self):
        if self["requests"] > self.progress[0]:
            self.progress = (self["requests"], time.monotonic())
        assert time.monotonic() - self.progress[1] < HANG_SECONDS, f"{self.folder} hangs"


def footprint(server):
    """Without the live estimate's queue, which fills as far as a busy host starves its reader."""
    proc = Path(f"/proc/{server.process.pid}")
    fields = r"^Size: *(\d+).*?^Anonymous: *(\d+).*?^VmFlags:([^\n]*)"
    private_kib = sum(
        int(private)
        for size, private, flags in re.findall(fields, (proc / "smaps").read_text(), re.M | re.S)
        if not (int(size) == ESTIMATE_QUEUE_KIB and "nh" in flags.split())
    )
    return private_kib, len(os.listdir(proc / "fd"))


@pytest.fixture
def hosts(cluster, sidecars, disk, shm, folder):
    def start(number):
        return sidecars(
            *("--pool-size", "8MiB", "--pool-file", shm / str(number), "--nics", "none"),
            *("--ssd-dir", folder / f"ssd{number}" if number else disk.path),
            *("--ssd-size", "20MiB", "--ssd-timeout", "2s"),
            *("--meta", cluster.directory.url, "--secret-file", cluster.secret_file),
            *("--listen", f"127.0.0.1:{free_port()}"),
            *(WRITE_LIMIT if number == 2 else ()),
            env={"KVRING_ERASURE_WAIT": "10m"}  # after which it would serve erased blocks
            | (KEEPS_NO_FREE_MEMORY if number == 0 else {}),
            build=release.built() if number == OLD_HOST else BUILD,
        )

    return [start(number) for number in range(HOSTS)]


@pytest.fixture
def board(folder):
    return np.memmap(folder / "board", np.int64, "w+", shape=len(BOARD))


@pytest.fixture
def clients(hosts, board, folder):
    with contextlib.ExitStack() as stack:
        made = [Client(folder / f"client{n}", hosts[n % HOSTS].socket, n) for n in range(CLIENTS)]
        for client in made:
            stack.callback(client.start().kill)
        yield made


def tally(faults, hosts, clients):
    counts, logs = faults.counts.copy(), "".join(host.log for host in hosts)
    counts["pool resizes"] = logs.count("was resized from")
    counts["SSD resizes"] = logs.count("the SSD was resized")
    for number, client in enumerate(clients):
        if number % HOSTS == OLD_HOST:
            counts["blocks fetched by 0.1"] += client["peer_ram"] + client["peer_ssd"]
        counts.update({name: client[name] for name in COUNTS})
        if client.build != BUILD:
            counts["blocks loaded by a 0.1 library"] += client["checked_blocks"]
    return counts


def judge_growth(watched):
    if min(map(len, watched.values())) < 100:
        pytest.skip("all else held, but the run was too short to show growth")
    print("median private KiB and descriptors, early and late:")
    growth = []
    for server, samples in watched.items():
        early, _, late = (np.median(third, axis=0) for third in np.array_split(samples, 3))
        print(f"  {server.folder.name}: {early.tolist()} {late.tolist()}")
        growth.append(late - early)
    assert (np.max(growth, axis=0) <= (SLACK_KIB, SLACK_FDS)).all()


@pytest.mark.timeout(0)
def test_no_wrong_byte_no_erased_block_no_hang_and_no_growth(hosts, clients, cluster, disk, board):
    kills, minutes = int(os.environ["KILLS"]), float(os.environ.get("SOAK_MINUTES") or 0)
    faults = Faults(int(os.environ["SEED"]), hosts, cluster.directory, clients, disk, board)
    watched = {server: [] for server in [hosts[0], cluster.directory, *clients[:SPARED_CLIENTS]]}
    began = time.monotonic()

    def progress():
        if minutes:
            return (time.monotonic() - began) / (60 * minutes)
        return faults.counts["kills"] / kills

    faults.erase()  # clients tag their saves only once there is an era to give
    while (part := progress()) < 1:
        faults.spares_directory = part > 1 / 2
        faults.strike()
        faults.linger(0, 0.1, 0.3, 0.8)
        disk.take_requests()
        for server in [*hosts, cluster.directory, *clients]:
            assert server.process.poll() is None, server.log[-3000:]
        for client in clients:
            client.assert_progress()
        for server, samples in watched.items():
            is_settled = part > (2 / 3 if server is cluster.directory else 1 / 3)
            if is_settled and time.monotonic() - began > SETTLING_SECONDS:
                samples.append(footprint(server))

    counts = tally(faults, hosts, clients)
    print(f"\nseconds: {time.monotonic() - began:.0f}")
    print(*(f"{name}: {count:,}" for name, count in sorted(counts.items())), sep="\n")
    expected = {*COUNTS, *OUTCOMES, *(fault.__name__ for fault in faults.weights)}
    assert [name for name in expected - {"failed_loads"} if not counts[name]] == []
    judge_growth(watched)
