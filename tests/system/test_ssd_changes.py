"""The SSD through an operator's changes: upgrades, sizes, disks, shares, erasures, and kills."""

import random
import shutil
import subprocess
import time

import pytest

from harness import release
from harness.engine import Engine, chain
from harness.patience import times_to_live
from harness.ring_file import PAGE, SUMMARIES, RingFile
from harness.sidecar import BUILD, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

MIB = 1 << 20
CHAIN = 20  # blocks; with pieces of a page their records take 400 KiB


class Host:
    """A sidecar with two tenants, whose SSD can be changed at each start."""

    def __init__(self, sidecars, folder):
        self.sidecars, self.folder, self.sidecar = sidecars, folder, None

    def flags(self, size, disks="a", more=()):
        flags = ["--tenant", f"lab={self.folder / 'lab'}", "--ssd-size", f"{size}MiB", *more]
        return flags + [part for disk in disks for part in ("--ssd-dir", str(self.folder / disk))]

    def start(self, *arguments, **options):
        """The socket has a new folder each time, so only the rings remember an erasure."""
        if self.sidecar:
            self.sidecar.kill()
        self.sidecar = self.sidecars(*self.flags(*arguments), **options)
        return self

    def restart(self, *arguments, **options):
        self.start(*arguments, **options)
        eventually(lambda: {ring["state"] for ring in self.rings()} == {"up"}, timeout=60)
        return self

    def rings(self):
        return self.sidecar.ask("ssd")

    def engine(self, tenant="default", model="test", piece=PAGE):
        socket = self.folder / "lab" if tenant == "lab" else self.sidecar.socket
        return Engine(socket, blocks=CHAIN, piece=piece, factors={"model": model})

    def save(self, names, count=CHAIN, tag=None, ttl=None, **who):
        engine = self.engine(**who)
        with engine.cache:
            for name in names:
                assert engine.save(chain(name, count), erase_tag=tag, ttl=ttl) == count
                self.sidecar.ask("flush")

    def hits(self, names, count=CHAIN, **who):
        engine = self.engine(**who)
        with engine.cache:
            return [engine.fetch(chain(name, count), timeout=60) for name in names]

    def finds(self, names):
        """Without a read, after which old blocks of a full ring are written again over others."""
        engine = self.engine()
        with engine.cache:
            return all(engine.cache.probe(chain(n, CHAIN)).wait().count == CHAIN for n in names)

    def erase_tag(self, tag, *flags):
        return self.sidecar.ctl("erase", "tag", tag, "default", *flags)

    def holds(self, names, count=CHAIN, **who):
        return self.hits(names, count, **who) == [count] * len(names)

    def lacks(self, names, count=CHAIN, **who):
        engine = self.engine(**who)
        with engine.cache:
            return not any(engine.fetch([key]) for name in names for key in chain(name, count))

    def blocks(self):
        return sum(ring["generations"] for ring in self.rings())

    def files(self, disks="a"):
        return [file for disk in disks for file in sorted((self.folder / disk).iterdir())]

    def is_within(self, size, disks="a"):
        found = [file.stat() for file in self.files(disks)]
        return sum(max(file.st_size, file.st_blocks * 512) for file in found) <= size * MIB


@pytest.fixture
def host(sidecars, folder):
    return Host(sidecars, folder)


@pytest.fixture(scope="module")
def old():
    return release.built()


def namespaces(host):
    listed = host.sidecar.ask("namespaces")
    return {(row["tenant"], row["model"]): row["ssd_blocks"] for row in listed}


# ---- From release 0.1 ----


def test_a_full_ring_of_release_0_1_opens_whole_by_a_change_of_its_head_alone(host, old):
    host.restart(4, build=old).save(range(12))
    before = host.restart(4, build=old).blocks()
    host.sidecar.kill()
    image = host.files()[0].read_bytes()
    assert host.restart(4).blocks() == before >= 8 * CHAIN
    assert host.finds(range(4, 12))
    assert host.holds(range(8, 12))
    assert host.files()[0].read_bytes()[PAGE:] == image[PAGE:]
    host.restart(16).save(range(12, 24))
    assert host.restart(16).holds(range(4, 24))


def test_blocks_of_release_0_1_follow_their_tenant_once_it_is_known(host, old):
    host.restart(8, build=old).save(["ours"])
    host.save(["theirs"], tenant="lab")
    host.restart(8)
    listed = host.sidecar.ask("namespaces")
    assert [(row["tenant"], row["ssd_blocks"]) for row in listed] == [(None, CHAIN)] * 2
    host.sidecar.ctl("erase", "tenant", "lab")
    host.restart(4, "ab")
    assert host.lacks(["theirs"], tenant="lab")
    assert host.holds(["ours"])
    eventually(lambda: host.blocks() == CHAIN)


# ---- Names, stamps and erasures ----


def test_a_model_that_is_only_on_the_ssd_is_listed_with_its_tenant(host):
    host.restart(8).save(["a"], model="llama")
    host.save(["b"], 5, tenant="lab", model="qwen")
    host.restart(8)
    assert namespaces(host) == {("default", "llama"): CHAIN, ("lab", "qwen"): 5}
    own = run("ipcctl", "namespaces", "--socket", host.folder / "lab").stdout
    assert ("qwen" in own, "llama" in own) == (True, False)


def test_more_namespaces_than_a_summary_lists_cost_no_block(host):
    host.restart(8)
    for model in range(50):
        host.save(["a"], 1, model=f"m{model}", piece=64)
    host.restart(4)
    assert namespaces(host) == {("default", f"m{model}"): 1 for model in range(50)}


def test_a_tag_and_a_time_to_live_hold_on_the_ssd_across_restarts(host):
    host.restart(8).save(["alice"], tag="alice")
    host.save(["bob"], tag="bob")
    host.save(["old"], tenant="lab")
    for ttl in times_to_live():
        host.save(["brief"], ttl=ttl)
        was_written = host.blocks() == 4 * CHAIN
        eventually(lambda: host.blocks() == 3 * CHAIN)
        if was_written:
            break
    assert host.restart(8).holds(["alice"])
    erased = host.erase_tag("alice")
    assert (erased["ram_blocks"], erased["ssd_blocks"]) == (CHAIN, CHAIN)
    host.restart(8, "a", ["--tenant-ttl", "lab=100ms"])
    assert host.blocks() == CHAIN
    assert host.lacks(["alice", "brief"])
    assert host.lacks(["old"], tenant="lab")
    assert host.holds(["bob"])


def test_an_erasure_holds_at_once_while_the_ring_is_stuck(host):
    host.restart(8).save(["alice"], tag="alice")
    host.save(["bob"], tag="bob")
    host.sidecar.ctl("evict")
    engine = host.engine()
    command = ("erase", "tag", "alice", "default", "--socket", host.sidecar.socket)
    with engine.cache, host.sidecar.stuck("ssd"):
        erasing = subprocess.Popen([BUILD / "bin/ipcctl", *command], stdout=subprocess.DEVNULL)
        assert not eventually(lambda: host.sidecar.ask("erasures"))[0]["confirmed"]
        found = [engine.cache.probe(chain(name, CHAIN)).wait().count for name in ("alice", "bob")]
    assert erasing.wait(60) == 0
    assert found == [0, CHAIN]


def test_a_disk_that_was_away_brings_nothing_back_and_is_overwritten(host):
    host.restart(16, "ab").save(range(6), tag="secret")
    host.save(["kept"])
    assert all(ring["generations"] for ring in host.rings())
    host.restart(16, "a").erase_tag("secret", "--overwrite")
    host.restart(16, "ba")
    assert host.lacks(range(6))
    assert host.holds(["kept"])
    eventually(lambda: "is now overwritten" in host.sidecar.log)
    engine = host.engine()
    engine.cache.close()
    image = b"".join(file.read_bytes() for file in host.files("ab"))
    assert not any(engine.content(chain(n, 1)[0])[0].tobytes() in image for n in range(6))


def test_a_ring_that_is_copied_alone_knows_every_erasure_and_none_harms_the_rest(host):
    host.restart(4).save(["kept"])
    host.save(["gone"], tag="first")
    host.erase_tag("first")
    for number in range(40):
        host.erase_tag(number)
    host.save(["again"], tag="first")
    shutil.copytree(host.folder / "a", host.folder / "b")
    host.restart(6, "b")
    assert host.lacks(["gone"])
    assert host.holds(["kept", "again"])


@pytest.mark.long
@pytest.mark.timeout(600)
def test_more_drops_than_there_can_be_namespaces_spare_the_rest_after_a_restart(host, shm):
    more = ("--pool-file", shm / "pool", "--ssd-write", "at-once")
    host.restart(32, "a", more).save(["kept"])
    for number in range(1100):
        engine = host.engine(model=number)
        with engine.cache:
            assert engine.save(chain("gone", 1)) == 1
            (client,) = eventually(lambda: len(rows := host.sidecar.ask("clients")) == 1 and rows)
            host.sidecar.ctl("drop", client["namespace"])
    host.restart(32, "a", more)
    assert (host.sidecar["restored_blocks"], host.blocks()) == (CHAIN, CHAIN)
    assert host.holds(["kept"])
    host.sidecar.ctl("evict")
    assert host.holds(["kept"])
    assert all(host.lacks(["gone"], 1, model=number) for number in (0, 1023, 1024, 1099))


def test_a_damaged_erasure_brings_nothing_back(host):
    host.restart(4).save(["gone"], tag="first")
    host.erase_tag("first")
    host.save(["later"])
    ring = RingFile(host.folder / "a")
    ring.flip_bit(ring.erasures + 60)
    assert host.restart(4).lacks(["gone"])
    assert host.holds(["later"])
    assert "has a damaged erasure" in host.sidecar.log


def test_overwriting_leaves_no_byte_key_or_label_of_what_was_erased(host):
    host.restart(8).save(["first"])
    host.save(["private"], tenant="lab", model="secret-model")
    host.save(["second"], 3)
    ring = RingFile(host.folder / "a")
    keys = [ring.read(record.offset + 56, 16) for record in ring.records()[CHAIN : 2 * CHAIN]]
    payloads = [ring.read(record.offset + PAGE, 64) for record in ring.records()[CHAIN : 2 * CHAIN]]
    traces = [*keys, *payloads, b"secret-model"]
    assert all(trace in ring.path.read_bytes() for trace in traces)
    host.sidecar.ctl("erase", "tenant", "lab", "--overwrite")
    host.save(["third"], 3)  # its summary is the one that was open
    image = ring.path.read_bytes()
    assert not any(trace in image for trace in traces)
    assert host.restart(8).holds(["first"])
    assert host.holds(["second", "third"], 3)


# ---- Sizes and disks ----


def test_growing_keeps_every_block_and_fills_the_new_space_first(host):
    host.restart(4).save(range(13))
    kept = host.restart(4).blocks()
    for size, names in ((5, []), (70, range(13, 40)), (72, [40]), (150, [41])):
        host.restart(size).save(names)
        kept += len(names) * CHAIN
        assert (host.blocks(), host.is_within(size)) == (kept, True)
    assert host.restart(150).blocks() == kept
    assert host.holds(range(6, 42))


@pytest.mark.parametrize(("size", "saved"), [(8, 15), (8, 24), (8, 33), (200, 15)])
def test_shrinking_keeps_the_newest_and_says_how_many_went(host, size, saved):
    host.restart(size).save(range(saved))
    before = host.restart(size).blocks()
    host.restart(4)
    room = host.rings()[0]["size_bytes"] // (5 * PAGE)
    assert room - 2 <= host.blocks() <= room
    assert f"the oldest {before - host.blocks()} did not fit" in host.sidecar.log
    assert host.is_within(4)
    assert host.finds(range(saved - 8, saved))
    host.restart(4).save(["next"])
    assert host.restart(4).finds([*range(saved - 6, saved), "next"])
    assert host.holds(["next", saved - 1, saved - 2])
    assert host.rings()[0]["checksum_failures"] == 0


def test_disks_are_added_reordered_removed_and_put_back(host):
    host.restart(16).save(range(28))
    for disks in ("ab", "ba", "cab"):
        assert host.restart(16, disks).holds(range(28))
        assert host.is_within(16, disks)
    on_c = host.rings()[0]["generations"]
    assert host.restart(16, "ab").blocks() == 28 * CHAIN - on_c
    assert host.restart(16, "abc").holds(range(28))


def test_an_added_disk_that_cannot_be_used_costs_the_other_no_block(host, mount):
    host.restart(16).save(range(28))
    read_only = mount("tmpfs", "ro")
    host.start(16, ["a", read_only])
    eventually(lambda: "resize stopped" in host.sidecar.log)
    host.save([28])
    assert host.restart(16).finds(range(29))


def test_writes_wait_for_an_added_disk_and_spare_the_full_one(host):
    host.restart(8).save(range(12))
    host.restart(8, "ab", ["--pool-size", "2MiB"])
    engine, added_ring = host.engine(), slice(1, None)
    with engine.cache, host.sidecar.stuck("ssd", which=added_ring):
        engine.save(chain("new", CHAIN))
        eventually(lambda: host.sidecar["pins"])
        time.sleep(0.05)
    host.sidecar.ask("flush")
    assert host.finds([*range(12), "new"])


def test_the_sidecar_serves_while_it_resizes(host, disk):
    host.restart(8, [disk.path]).save(range(14))
    host.sidecar.kill()
    disk.hold("write", SUMMARIES)
    host.start(5, [disk.path])
    eventually(disk.holding)
    assert host.rings()[0]["state"] == "resizing"
    assert host.holds(range(10, 14))
    engine = host.engine()
    with engine.cache:
        assert engine.save(chain("new", CHAIN)) == engine.fetch(chain("new", CHAIN)) == CHAIN
    disk.release()
    host.sidecar.ask("flush")
    assert host.restart(5, [disk.path]).finds([*range(10, 14), "new"])


@pytest.mark.parametrize("seed", range(2))
def test_a_power_cut_in_a_resize_gives_no_wrong_byte_and_keeps_what_was_moving(host, disk, seed):
    host.restart(8, [disk.path]).save(range(14))
    host.sidecar.stop()
    disk.hold("write", (SUMMARIES, 2 * MIB)[seed])
    host.start(5, [disk.path])
    eventually(disk.holding)
    host.sidecar.process.kill()
    disk.release()
    host.sidecar.kill()
    disk.cut_power(seed, keep=(0, 1))
    assert host.restart(5, [disk.path]).finds(range(4, 14))
    assert host.holds(range(13, 7, -1))


def test_a_size_that_the_disk_cannot_hold_is_refused_and_nothing_changes(host, mount):
    small = mount("tmpfs", "size=12m")
    host.restart(10, [small / "a"]).save(range(20))
    host.sidecar.kill()
    image = (small / "a/kvring.ring").read_bytes()
    flags = host.flags(14, [small / "a", small / "b"])
    flags += ["--socket", host.folder / "socket", "--pool-size", "1M"]
    refused = run("kvringd", *flags)
    assert (refused.returncode, "lower --ssd-size" in refused.stderr) == (1, True)
    doctor = run("kvringd", "--doctor", *flags)
    assert (doctor.returncode, "lower --ssd-size" in doctor.stdout) == (1, True)
    assert [file.name for file in small.iterdir()] == ["a"]
    assert (small / "a/kvring.ring").read_bytes() == image
    # Both layouts would not fit this disk side by side.
    assert host.restart(11, [small / "a", small / "b"]).holds(range(20))
    assert "did not exist, and was made" in host.sidecar.log


# ---- Shares ----


def test_a_share_is_its_tenants_alone_and_changing_it_keeps_what_fits(host):
    host.restart(12)
    for name in range(7):
        host.save([name])
        host.save([name], tenant="lab")
    for share in ("lab=6MiB", "lab=5MiB", None, "lab=6MiB"):
        host.restart(12, "a", ["--tenant-ssd", share] if share else [])
        assert host.holds(range(7))
        assert host.holds(range(7), tenant="lab")
        host.sidecar.ask("flush")  # the hits have old blocks written again, over their old copies
        assert (len(host.files()), host.is_within(12)) == (2 if share else 1, True)
    shown = {ring["share"]: ring["generations"] for ring in host.rings()}
    assert shown == {None: 7 * CHAIN, "lab": 7 * CHAIN}
    host.save(range(7, 30))
    assert host.restart(12, "a", ["--tenant-ssd", "lab=6MiB"]).holds(range(7), tenant="lab")
    host.save(range(7, 30), tenant="lab")
    assert host.restart(12, "a", ["--tenant-ssd", "lab=6MiB"]).holds(range(24, 30))


def test_a_tenant_whose_writes_wait_holds_up_no_other(host):
    host.restart(12, "a", ["--tenant-ssd", "lab=6MiB", "--pool-size", "4MiB"])
    busy, lab = host.engine(), host.engine("lab")
    common_ring = slice(1)
    with busy.cache, lab.cache, host.sidecar.stuck("ssd", which=common_ring):
        for name in range(4):
            busy.save(chain(name, CHAIN))
        lab.save(chain("a", CHAIN))
        eventually(lambda: host.rings()[1]["generations"] == CHAIN)
        eventually(lambda: host.sidecar["ssd_pending_writes"] == 80)
        assert host.rings()[0]["generations"] == 0


def test_holes_too_small_for_a_record_are_joined(host):
    host.restart(8)
    large, small = host.engine(piece=3 * PAGE), host.engine("lab", piece=2 * PAGE)
    with large.cache, small.cache:
        for name in range(70):
            large.save(chain(name, 1))
            small.save(chain(name, 1))
            host.sidecar.ask("flush")
    host.restart(8, "a", ["--tenant-ssd", "lab=3400KiB"])
    host.restart(8, "a", ["--tenant-ssd", "lab=3400KiB"])
    assert host.holds(range(70), 1, piece=3 * PAGE)
    assert host.holds(range(70), 1, tenant="lab", piece=2 * PAGE)


# ---- Kills ----


@pytest.mark.parametrize("seed", range(2))
def test_kills_in_the_middle_of_changes_lose_nothing_and_bring_nothing_back(host, old, seed):
    generator = random.Random(seed)
    host.restart(24, build=old).save(range(8))
    host.save(range(4), tenant="lab", piece=2 * PAGE)
    erased = []
    for step in range(3):
        size, disks = generator.choice([16, 17, 24, 80]), "ab" if step > 0 else "a"
        more = generator.choice([[], ["--tenant-ssd", "lab=6MiB"]])
        host.sidecar.kill()
        host.sidecar.flags, host.sidecar.build = host.flags(size, disks, more), BUILD
        for _ in range(3):
            said = len(host.sidecar.log)
            host.sidecar.launch()
            eventually(lambda said=said: "SSD size" in host.sidecar.log[said:])
            time.sleep(generator.random() ** 2 * 0.1)
            host.sidecar.kill()
        host.restart(size, disks, more)
        assert host.holds(range(8))
        assert host.holds(range(4), tenant="lab", piece=2 * PAGE)
        assert host.lacks(erased, 2)
        assert (host.is_within(size, disks), host.blocks()) == (True, 12 * CHAIN)
        erased.append(f"tag {step}")
        host.save(erased[-1:], tag=erased[-1])
        command = (
            "erase",
            "tag",
            erased[-1],
            "default",
            "--overwrite",
            "--socket",
            host.sidecar.socket,
        )
        with subprocess.Popen([BUILD / "bin/ipcctl", *command], stderr=subprocess.DEVNULL):
            eventually(lambda: host.sidecar.ask("erasures")[len(erased) - 1 :])
            time.sleep(generator.random() * 0.02)
            host.sidecar.kill()
        host.sidecar.start()
        eventually(lambda: all(row["confirmed"] for row in host.sidecar.ask("erasures")))
        if len(host.sidecar.ask("erasures")) < len(erased):  # it had reached no disk yet
            host.erase_tag(erased[-1])
