"""Kills a sidecar at random points of migrating, resizing and erasing, and checks what it kept."""

import contextlib
import json
import random
import shutil
import struct
import threading
import time
from collections import Counter

from harness.engine import Engine, chain
from harness.raw_client import RawClient
from harness.sidecar import BUILD, Sidecar, eventually

PIECE, CHAIN_KEYS, CHAINS = 4096, 32, 16  # 8 MiB are followed, which fit every size below
POOL_MIB, SSD_MIB = (16, 24, 40, 64), (40, 56, 80, 120)
MODELS = 4
SETTLED = ("up", "down", "unusable")


class Campaign:
    """`counts` has the kills that came before a start had settled or an erasure was confirmed."""

    def __init__(self, folder, shm, seed, old_build):
        self.folder, self.shm, self.old_build = folder, shm, old_build
        self.random = random.Random(seed)
        self.counts = Counter()
        self.seconds = {}  # that each kind of work has lately taken

    def kills(self):
        return sum(self.counts[kind] for kind in ("migrating", "resizing", "erasing"))

    def run(self, kills):
        while self.kills() < kills:
            self.episode(self.random.choice(["pool", "ssd"]), self.random.random() < 0.6)
        return self.counts

    def episode(self, tier, from_old):
        """One tier at a time, so that neither makes up for what the other lost."""
        home = self.folder / "episode"
        home.mkdir()
        self.tier, self.disks = tier, [home / name for name in "abc"]
        for disk in self.disks:
            disk.mkdir()
        self.used_disks = self.disks[:1]
        self.sidecar = Sidecar(home, build=self.old_build if from_old else BUILD)
        try:
            self.choose_sizes()
            self.fill(tagged=not from_old)
            self.sidecar.build = BUILD
            if from_old:
                self.kill_while_starting("migrating")
            for _ in range(2):
                self.choose_sizes()
                self.kill_while_starting("resizing")
            self.kill_while_erasing(tagged=not from_old)
            self.choose_sizes()
            self.kill_while_starting("resizing")
        finally:
            self.sidecar.kill()
            shutil.rmtree(home)
            (self.shm / "pool").unlink(missing_ok=True)

    def choose_sizes(self):
        before = self.sidecar.flags
        while self.sidecar.flags == before:
            if self.tier == "pool":
                size = f"{self.random.choice(POOL_MIB)}MiB"
                self.sidecar.flags = ["--pool-file", str(self.shm / "pool"), "--pool-size", size]
                continue
            if before:  # a disk may be added, and their order may change
                count = min(len(self.used_disks) + (self.random.random() < 0.3), len(self.disks))
                self.used_disks = self.random.sample(self.disks[:count], count)
            self.sidecar.flags = [
                *("--pool-size", "16MiB", "--ssd-size", f"{self.random.choice(SSD_MIB)}MiB"),
                *("--ssd-dir", ",".join(map(str, self.used_disks))),
            ]

    @contextlib.contextmanager
    def engine(self, model):
        engine = Engine(self.sidecar.socket, CHAIN_KEYS, piece=PIECE, factors={"model": str(model)})
        with engine.cache:
            yield engine

    def start(self):
        self.sidecar.kill()
        self.sidecar.start()
        eventually(self.is_settled, "the rings are up", timeout=60)

    def is_settled(self):
        return all(ring["state"] in SETTLED for ring in self.sidecar.ask("ssd"))

    def fill(self, tagged):
        """Filler comes first, so that the blocks that are followed lie anywhere."""
        self.start()
        self.kept, self.erased = set(range(CHAINS)), set()
        with self.engine("filler") as filler:
            filler.compute(chain("filler", CHAIN_KEYS), range(CHAIN_KEYS))
            for number in range(self.random.randrange(160)):
                filler.cache.save(chain(number, CHAIN_KEYS), range(CHAIN_KEYS)).wait()
                self.sidecar.ask("flush")
            self.sidecar.ctl("drop", self.sidecar.ask("clients")[0]["namespace"])
        for model in range(MODELS):
            with self.engine(model) as engine:
                for number in range(model, CHAINS, MODELS):
                    terms = {"erase_tag": f"user {number % 5}"} if tagged else {}
                    assert engine.save(chain(number, CHAIN_KEYS), **terms) == CHAIN_KEYS
                    self.sidecar.ask("flush")

    def check(self):
        for model in range(MODELS):
            with self.engine(model) as engine:
                for number in range(model, CHAINS, MODELS):
                    hit = engine.fetch(chain(number, CHAIN_KEYS), timeout=60)
                    assert hit == CHAIN_KEYS * (number in self.kept), (number, self.sidecar.log)
                    self.counts["blocks checked"] += hit
                    self.counts["erased blocks checked"] += CHAIN_KEYS * (number in self.erased)

    def pause_within(self, kind):
        time.sleep(self.random.uniform(0, self.seconds.get((kind, self.tier), 0.02)))

    def learn(self, kind, seconds):
        known = self.seconds.get((kind, self.tier), seconds)
        self.seconds[kind, self.tier] = (3 * known + seconds) / 4

    def launch(self):
        """Returns once the program runs, which it shows by making its lock again."""
        self.sidecar.kill()
        lock = self.sidecar.log_path.with_name("socket.lock")
        lock.unlink()
        self.sidecar.launch()
        while not lock.exists():
            assert self.sidecar.process.poll() is None, self.sidecar.log
            time.sleep(0.0001)
        return time.monotonic()

    def kill_while_starting(self, kind):
        """A kill counts only if the work had not ended."""
        for _ in range(self.random.choice([0, 1, 1, 2, 3, 4])):
            self.launch()
            self.pause_within(kind)
            assert self.sidecar.process.poll() is None, self.sidecar.log
            if self.sidecar.answers() and self.is_settled():
                break
            self.sidecar.kill()
            self.counts[kind] += 1
        else:
            began = self.launch()
            self.sidecar.await_start()
            eventually(self.is_settled, "the rings are up", timeout=60)
            self.learn(kind, time.monotonic() - began)
        self.check()

    def kill_while_erasing(self, tagged):
        for _ in range(3):
            if tagged and self.random.random() < 0.7:
                user = self.random.randrange(5)
                order, chains = {"tag": f"user {user}"}, set(range(user, CHAINS, 5))
            else:
                model = self.random.randrange(MODELS)
                with self.engine(model):
                    order = {"namespace": self.sidecar.ask("clients")[-1]["namespace"]}
                chains = set(range(model, CHAINS, MODELS))
            kind = self.random.choice(["erasing", "overwriting"])
            order = json.dumps(order | {"overwrite": kind == "overwriting"})
            answers, before = [], len(self.sidecar.ask("erasures"))
            command = threading.Thread(target=self.erase, args=(order, answers))
            command.start()
            self.pause_within(kind)
            self.sidecar.kill()
            command.join()
            self.counts["erasing"] += not answers
            self.start()
            if len(self.sidecar.ask("erasures")) == before:  # it was lost, and so is repeated
                assert not answers
                self.erase(order, answers)
                assert answers, self.sidecar.log
            if answers:
                self.learn(kind, answers[0])
            self.kept -= chains
            self.erased |= chains
            self.check()

    def erase(self, order, answers):
        began, path = time.monotonic(), self.sidecar.admin_socket
        with contextlib.suppress(OSError, struct.error), RawClient(path) as client:
            if b'"ram_blocks"' in client.command("erase", order):
                answers.append(time.monotonic() - began)
