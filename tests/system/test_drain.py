"""`ipcctl drain`: after it, a host can lose its RAM or go away, and its prompts still hit."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import kvring
from harness import relay as frames
from harness import release
from harness.cluster import PIECE, Host, free_port
from harness.engine import chain
from harness.memory import SharedMemory
from harness.sidecar import BUILD, eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

BLOCK = 4 * PIECE
LENGTH = 32
PATIENT = ("--peer-timeout", "1m")  # so that what a relay holds does not end by itself
SMALL_POOL = ("--pool-size", "4MiB")  # eight prompts


def prompts(name, count):
    return [chain((name, number), LENGTH) for number in range(count)]


def save_all(engine, many, **options):
    for keys in many:
        assert engine.save(keys, **options) == len(keys)


def save_apart(engine, many):
    """On the SSD, only the millisecond of its save tells one prompt from the next."""
    for keys in many:
        assert engine.save(keys) == len(keys)
        time.sleep(0.002)


def hits(engine, many):
    return [engine.fetch(keys, timeout=60) for keys in many]


def address(host):
    return host["cluster"]["address"]


class Drain:
    def __init__(self, sidecar, *flags):
        command = [BUILD / "bin/ipcctl", "drain", "--json", "--socket", sidecar.socket, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def await_progress(self):
        return json.loads(self.process.stdout.readline())

    def result(self):
        """The last report, with what was said on standard error."""
        with self.process:
            report = json.loads(self.process.stdout.readlines()[-1])
            report["said"] = self.process.stderr.read()
        assert (self.process.returncode == 0) == (report["state"] == "done"), report
        parts = ("moved", "present", "gone", "failed", "pending")
        assert sum(report[f"{part}_blocks"] for part in parts) == report["blocks"]
        return report


def drain(sidecar, *flags):
    return Drain(sidecar, *flags).result()


def outcome(report):
    return report["state"], *(report[f"{n}_blocks"] for n in ("moved", "present", "failed"))


@contextlib.contextmanager
def saves_going_on(engine):
    saved, stop = [], threading.Event()

    def save():
        while not stop.wait(0.002) and len(saved) < 500:
            saved.append(engine.save(chain(("meanwhile", len(saved)), 2)))

    thread = threading.Thread(target=save)
    thread.start()
    try:
        eventually(lambda: saved)
        yield
    finally:
        stop.set()
        thread.join()
    assert set(saved) == {2}


# ---- To the SSD ----


def test_blocks_whose_writes_were_dropped_outlast_a_power_cut(sidecars, engines, disk):
    sidecar = sidecars("--ssd-dir", disk.path, "--ssd-size", "8MiB").await_recovery()
    engine = engines(sidecar)
    written, dropped = chain("written", 8), chain("dropped", 8)
    engine.save(written)
    sidecar.ask("flush")
    disk.fail("write")
    engine.save(dropped)
    sidecar.ask("flush")
    report = drain(sidecar)
    assert outcome(report) == ("failed", 0, 8, 8)
    assert "8 of 16 blocks were not moved: 8 writes to the SSD failed" in report["said"]
    sidecar.await_recovery()
    disk.fail("write", every=0)
    assert outcome(drain(sidecar)) == ("done", 8, 8, 0)
    sidecar.kill()
    disk.cut_power(seed=1, keep=(0,))
    assert hits(engines(sidecar.start().await_recovery()), [written, dropped]) == [8, 8]


def test_restored_blocks_are_written_with_no_engine_attached(sidecars, engines, folder, shm):
    many = prompts("a", 4)
    sidecar = sidecars("--pool-file", shm / "pool")
    engine = engines(sidecar, piece=PIECE)
    save_all(engine, many)
    engine.cache.close()
    sidecar.flags += ["--ssd-dir", str(folder / "ssd"), "--ssd-size", "8MiB"]
    state, moved, present, _ = outcome(drain(sidecar.restart()))
    assert (state, moved + present) == ("done", 4 * LENGTH)
    sidecar.kill()
    (shm / "pool").unlink()
    assert hits(engines(sidecar.start().await_recovery(), piece=PIECE), many) == [LENGTH] * 4


def test_fetched_blocks_are_written_while_saves_go_on(cluster):
    owner, host, many = cluster.host(), cluster.host(ssd="32MiB"), prompts("a", 4)
    for keys in many:
        owner.save(keys)
    hits(host.engine, many)
    with saves_going_on(host.engine):
        report = drain(host.sidecar)
    assert (report["state"], report["to"]) == ("done", "ssd")
    assert report["moved_blocks"] >= 4 * LENGTH
    owner.sidecar.kill(), host.sidecar.restart().await_recovery()
    host.engine.await_attach(2)
    assert [host.fetch(keys) for keys in many] == [Sources(ssd=LENGTH)] * 4


def test_an_ssd_that_is_too_small_keeps_the_best_blocks_and_says_so(sidecars, engines, folder):
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "3MiB", "--eviction", "lru")
    engine, many = engines(sidecar.await_recovery(), piece=PIECE), prompts("a", 10)
    save_all(engine, many)
    sidecar.ask("flush")
    report = drain(sidecar)
    assert report["state"] == "failed"
    assert "do not fit the SSD" in report["said"]
    sidecar.restart().await_recovery()
    engine.await_attach(2)
    assert hits(engine, many[-2:] + many[:1]) == [LENGTH, LENGTH, 0]


# ---- To peers ----


def test_a_retired_hosts_prompts_hit_from_peers_that_had_no_engine(cluster):
    leaving = cluster.host(ssd="8MiB")
    heirs = [Host(cluster.sidecar(), None).await_directory() for _ in range(2)]
    on_ssd, in_ram = prompts("ssd", 2), prompts("ram", 4)
    save_apart(leaving.engine, on_ssd)
    leaving.evict()
    save_all(leaving.engine, in_ram)
    label = leaving.sidecar.ask("namespaces")[0]["label"]
    report = drain(leaving.sidecar, "--to", "peers")
    assert outcome(report) == ("done", 6 * LENGTH, 0, 0)
    leaving.sidecar.kill()
    for heir in heirs:
        (listed,) = heir.sidecar.ask("namespaces")
        assert (listed["tenant"], listed["label"], listed["instances"]) == ("default", label, 0)
        assert heir["taken_over_blocks"] == heir["blocks"] == 3 * LENGTH
    other = cluster.host()
    assert [other.fetch(keys) for keys in in_ram + on_ssd] == [Sources(peer_ram=LENGTH)] * 6
    local = hits_in_ram(cluster.engines(heirs[0].sidecar, piece=PIECE), in_ram + on_ssd)
    assert sorted(local) == [0] * 3 + [LENGTH] * 3, "each prompt went whole to one peer"


def test_prompts_that_reached_the_ssd_in_two_seconds_go_whole_to_one_peer_each(cluster, folder):
    leaving = cluster.host("--ssd-dir", f"{folder}/a,{folder}/b", "--ssd-size", "8MiB")
    heirs = [cluster.host() for _ in range(2)]
    both = [chain(name, 64) for name in "ab"]  # each is more than a stripe
    with leaving.sidecar.stuck("ssd", which=slice(1)):
        save_apart(leaving.engine, both)
        eventually(lambda: any(ring["generations"] for ring in leaving.sidecar.ask("ssd")))
        time.sleep(1 - time.time() % 1)
    leaving.evict()
    assert outcome(drain(leaving.sidecar, "--to", "peers")) == ("done", 128, 0, 0)
    assert sorted(hits_in_ram(heir.engine, both) for heir in heirs) == [[0, 64], [64, 0]]


def hits_in_ram(engine, many):
    return [engine.fetch(keys, ram_only=True) for keys in many]


def test_blocks_of_a_model_that_no_host_runs_go_from_ssd_to_ssd_with_their_tags(cluster):
    leaving, heir = cluster.host(ssd="8MiB"), Host(cluster.sidecar(ssd="8MiB"), None)
    alice, bob = prompts("a", 2)
    leaving.engine.save(alice, erase_tag="alice"), leaving.save(bob)
    leaving.engine.cache.close()
    leaving.sidecar.restart(), leaving.await_directory(), heir.await_directory()
    assert outcome(drain(leaving.sidecar, "--to", address(heir))) == ("done", 2 * LENGTH, 0, 0)
    leaving.sidecar.kill(), heir.sidecar.ask("flush")
    heir.sidecar.restart().await_recovery().ctl("erase", "tag", "alice", "--local")
    assert hits(cluster.engines(heir.sidecar, piece=PIECE), [alice, bob]) == [0, LENGTH]


def test_a_model_with_windows_and_spans_is_handed_over(cluster):
    def attach(host):
        kv = SharedMemory(3 * 32 * 8192)
        full, window, span = kv.view(lambda flat: list(flat.reshape(3, 32, 8192)))
        groups = [kvring.Group(full), kvring.Group(window, window=3), kvring.Group(span, span=4)]
        return kv, kvring.attach(groups, socket=host.sidecar.socket)

    leaving, heir, keys = cluster.host(), cluster.host(), chain("a", 16)
    blocks = [range(16), range(16), range(4)]
    kv, cache = attach(leaving)
    saved = np.random.default_rng(1).integers(0, 256, (3, 32, 8192), np.uint8)
    kv.write(saved.reshape(-1))
    with cache:
        assert cache.save(keys, blocks).wait() == 16
    assert outcome(drain(leaving.sidecar)) == ("done", 36, 0, 0)
    leaving.sidecar.kill()
    kv, cache = attach(heir)
    with cache, cache.lookup(keys, ram_only=True).wait() as hit:
        cache.load(hit, blocks).wait()
    loaded = kv.read().reshape(saved.shape)
    for group, needed in enumerate([slice(16), slice(13, 16), slice(4)]):
        assert np.array_equal(loaded[group, needed], saved[group, needed])


def test_what_a_peer_holds_is_not_sent_and_is_no_longer_evicted_first(cluster):
    leaving, heir = cluster.host(), cluster.host(*SMALL_POOL, "--eviction", "lru")
    empty, (keys,) = cluster.host(), prompts("a", 1)
    save_all(heir.engine, prompts("old", 7))
    leaving.save(keys)
    assert heir.fetch(keys) == Sources(peer_ram=LENGTH)
    assert outcome(drain(leaving.sidecar)) == ("done", 0, LENGTH, 0)
    assert (leaving["lent_ram_blocks"], empty["blocks"]) == (LENGTH, 0)
    leaving.sidecar.kill()
    save_all(heir.engine, prompts("new", 4))
    assert heir.fetch(keys) == Sources(ram=LENGTH)


def test_a_limit_keeps_to_the_most_valuable_blocks_and_heads_go_before_tails(cluster):
    leaving, heir = (
        cluster.host("--eviction", "lru"),
        cluster.host(*SMALL_POOL, "--eviction", "lru"),
    )
    many = prompts("a", 4)
    save_all(leaving.engine, many)
    leaving.fetch(many[0])
    report = drain(leaving.sidecar, "--limit", str((LENGTH + 10) * BLOCK))
    assert outcome(report) == ("done", LENGTH + 10, 0, 0)
    leaving.sidecar.kill()
    save_all(heir.engine, [*prompts("own", 6), chain("more", LENGTH + 5)])
    assert hits_in_ram(heir.engine, many) == [LENGTH - 5, 0, 0, 0]


def test_a_full_receiver_keeps_its_hot_blocks_and_the_first_of_the_drain(cluster):
    leaving, heir = cluster.host("--eviction", "lru"), cluster.host(*SMALL_POOL)
    own, many = prompts("own", 8), prompts("a", 12)
    save_all(heir.engine, own), save_all(leaving.engine, many)
    hits(heir.engine, own[:2])
    report = drain(leaving.sidecar)
    assert outcome(report) == ("failed", 4 * LENGTH, 0, 8 * LENGTH)
    assert f"{address(heir)}: it has no more room for tenant 'default'" in report["said"]
    leaving.sidecar.kill()
    assert hits_in_ram(heir.engine, own[:2] + many[-4:]) == [LENGTH] * 6


def test_more_than_the_receivers_ram_passes_through_to_its_ssd(cluster):
    leaving, heir = cluster.host("--eviction", "lru"), cluster.host(*SMALL_POOL, ssd="16MiB")
    many = prompts("a", 14)
    save_all(leaving.engine, many)
    assert outcome(drain(leaving.sidecar)) == ("done", 14 * LENGTH, 0, 0)
    assert hits_in_ram(heir.engine, many[-4:]) == [LENGTH] * 4
    heir.sidecar.ask("flush")
    later = prompts("later", 2)
    save_all(leaving.engine, later)
    assert outcome(drain(leaving.sidecar)) == ("done", 2 * LENGTH, 14 * LENGTH, 0)
    leaving.sidecar.kill(), heir.sidecar.ask("flush")
    assert hits(heir.engine, many + later) == [LENGTH] * 16


def test_a_tenants_blocks_go_only_to_a_host_that_has_it_and_within_its_quota(cluster, folder):
    def with_lab(name, quota=""):
        host = cluster.host("--tenant", f"lab={folder / name}{quota}", "--eviction", "lru")
        return host, cluster.engines(folder / name, piece=PIECE)

    (leaving, lab), without = with_lab("one"), cluster.host()
    heir, heirs_lab = with_lab("two", ":2MiB")
    many, common = prompts("lab", 6), prompts("common", 2)
    save_all(lab, many), save_all(leaving.engine, common)
    report = drain(leaving.sidecar)
    assert outcome(report) == ("failed", 6 * LENGTH, 0, 2 * LENGTH)
    assert f"{address(without)}: it has no tenant 'lab'" in report["said"]
    assert f"{address(heir)}: it has no more room for tenant 'lab'" in report["said"]
    leaving.sidecar.kill()
    assert hits_in_ram(heirs_lab, many) == [0] * 2 + [LENGTH] * 4
    assert hits(without.engine, common) == [LENGTH] * 2


def test_a_receiver_refuses_what_it_has_erased(cluster):
    leaving, heir = cluster.host(), cluster.host()
    alice, bob = prompts("a", 2)
    leaving.engine.save(alice, erase_tag="alice"), leaving.save(bob)
    heir.sidecar.ctl("erase", "tag", "alice", "--local")
    report = drain(leaving.sidecar)
    assert outcome(report) == ("failed", LENGTH, 0, LENGTH)
    assert "it has erased some of the blocks" in report["said"]
    assert hits_in_ram(heir.engine, [alice, bob]) == [0, LENGTH]


def test_a_receiver_that_is_killed_midway_is_gone_round_while_saves_go_on(cluster, relay):
    leaving, doomed, heir = cluster.host(*PATIENT), cluster.host_behind(relay), cluster.host()
    many = prompts("a", 16)
    save_all(leaving.engine, many)
    relay.hold(frames.FINISH)
    with saves_going_on(leaving.engine):
        draining = Drain(leaving.sidecar)
        eventually(lambda: relay.held)
        assert doomed["taken_over_blocks"] > 0
        doomed.sidecar.kill(), relay.release()
        report = draining.result()
    assert (report["state"], report["moved_blocks"]) == ("done", report["blocks"])
    assert [p["address"] for p in report["peers"] if p["problem"]] == [relay.address]
    leaving.sidecar.kill()
    assert hits_in_ram(heir.engine, many) == [LENGTH] * 16


def test_a_receiver_that_hangs_is_given_up(cluster, relay):
    leaving = cluster.host("--peer-timeout", "100ms")
    hung, (keys,) = cluster.host_behind(relay), prompts("a", 1)
    leaving.save(keys)
    relay.hold(frames.LIST)
    report = drain(leaving.sidecar)
    assert (*outcome(report), hung["blocks"]) == ("failed", 0, 0, LENGTH, 0)
    assert f"{relay.address}: it has been silent" in report["said"]


def test_a_host_of_the_first_release_and_a_wrong_address_are_gone_round(cluster):
    leaving, old, heir = cluster.host(), cluster.host(build=release.built()), cluster.host()
    save_all(leaving.engine, prompts("a", 2))
    wrong = [address(old), f"127.0.0.1:{free_port()}", address(leaving)]
    report = drain(leaving.sidecar, "--to", ",".join(wrong))
    assert outcome(report) == ("failed", 0, 0, 2 * LENGTH)
    for reason in ("upgrade it", "refused", "cannot be drained to itself"):
        assert reason in report["said"]
    report = drain(leaving.sidecar, "--to", ",".join([*wrong, address(heir)]))
    assert outcome(report) == ("done", 2 * LENGTH, 0, 0)


def test_it_returns_only_when_the_directory_names_the_new_owner(cluster):
    leaving, heir, other = cluster.host(), cluster.host(), cluster.host()
    (keys,) = prompts("a", 1)
    leaving.save(keys)
    with heir.sidecar.stuck("publisher"):
        draining = Drain(leaving.sidecar, "--to", address(heir), "--interval", "10ms")
        eventually(lambda: draining.await_progress()["moved_blocks"] == LENGTH)
        assert draining.await_progress()["state"] == "moving"
    assert draining.result()["state"] == "done"
    leaving.sidecar.kill()
    assert other.fetch(keys) == Sources(peer_ram=LENGTH)


# ---- The command ----


def test_ctrl_c_stops_it_and_a_second_drain_moves_the_rest(cluster, relay):
    leaving, heir = cluster.host_behind(relay, *PATIENT), cluster.host(*PATIENT)
    save_all(leaving.engine, many := prompts("a", 4))
    relay.hold(frames.BYTES)
    draining = Drain(leaving.sidecar)
    draining.await_progress(), eventually(lambda: relay.held)
    assert (
        "another drain is running"
        in run("ipcctl", "drain", "--socket", leaving.sidecar.socket).stderr
    )
    other = cluster.host()  # a drain of the heir would make it give up what it is taking
    other.save(chain("own", 1))
    assert "is being drained itself" in drain(other.sidecar, "--to", relay.address)["said"]
    draining.process.send_signal(signal.SIGINT)
    report = draining.result()
    assert (report["state"], report["pending_blocks"]) == ("stopped", 4 * LENGTH)
    relay.release()
    assert drain(leaving.sidecar, "--to", address(heir))["state"] == "done"
    assert hits_in_ram(heir.engine, many) == [LENGTH] * 4


def test_a_terminal_gets_one_line_that_is_renewed_and_a_pipe_gets_lines(cluster):
    host = cluster.host(ssd="3MiB")
    host.save(chain("a", 4))
    piped = run("ipcctl", "drain", "--socket", host.sidecar.socket)
    assert piped.stderr.startswith("listing")
    assert "\033" not in piped.stderr
    assert ["present", "blocks", "4"] in [line.split() for line in piped.stdout.splitlines()]
    ours, theirs = pty.openpty()
    command = [BUILD / "bin/ipcctl", "drain", "--socket", host.sidecar.socket]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert shown.startswith(b"\r\033[Klisting")
    assert b"\n" not in shown


def test_a_drain_that_has_nowhere_to_go_says_why(cluster, sidecar):
    quiet, alone = cluster.sidecar(port=None), cluster.host().sidecar
    for target, flags, reason in [
        (sidecar, (), "neither --ssd-dir nor --meta"),
        (sidecar, ("--to", "ssd"), "no --ssd-dir"),
        (sidecar, ("--to", "peers"), "no --meta"),
        (quiet, (), "no --listen"),
        (alone, (), "lists no other host"),
        (alone, ("--to", "peer"), "--to is ssd, peers or HOST:PORT"),
    ]:
        answer = run("ipcctl", "drain", *flags, "--socket", target.socket)
        assert answer.returncode == 1
        assert reason in answer.stderr
