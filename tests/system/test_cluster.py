"""Blocks that one host holds are hits on the others."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvring
from harness.cluster import Host
from harness.engine import chain
from harness.memory import SharedMemory
from harness.ports import free_port
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
BOTH_DIRECTORIES = pytest.mark.parametrize("cluster", ["kvring", "redis"], indirect=True)


@BOTH_DIRECTORIES
def test_a_block_is_found_in_a_peers_ram_then_on_its_ssd_and_after_the_ring_wraps_nowhere(cluster):
    a, b = cluster.host(ssd="3MiB"), cluster.host()
    a.save(KEYS)
    assert b.fetch(KEYS + chain("b", 3)) == Sources(peer_ram=12)
    assert b.fetch(KEYS) == Sources(ram=12)
    a.evict(), b.evict()
    assert b.fetch(KEYS) == Sources(peer_ssd=12)
    b.evict()
    for number in range(3):
        a.save(chain(number, 60))
    assert b.fetch(KEYS) == Sources()
    assert b.owner()["missing_blocks"] == 0, "the directory no longer named the owner"

    names = ("ram", "ssd", "peer_ram", "peer_ssd")
    assert [b[f"{name}_hit_blocks"] for name in names] == [12, 0, 12, 12]
    assert (a["lent_ram_blocks"], a["lent_ssd_blocks"], a["loans"]) == (12, 12, 0)


def test_ipcctl_shows_both_ends_of_a_connection(cluster):
    a, b = cluster.host(), cluster.host()
    a.save(KEYS)
    b.fetch(KEYS)
    eventually(lambda: a["loans"] == 0, "the owner has counted what it sent")
    (owner,), (borrower,) = b.sidecar.ctl("peers"), a.sidecar.ctl("peers")
    assert (owner["address"], owner["state"]) == (a["cluster"]["address"], "up")
    assert (owner["role"], borrower["role"]) == ("owner", "borrower")
    for end in (owner, borrower):
        assert (end["transport"], end["ram_blocks"], end["moved_bytes"]) == ("tcp", 12, 12 << 14)
    assert owner["address"] in run("ipcctl", "peers", "--socket", b.sidecar.socket).stdout


@BOTH_DIRECTORIES
def test_a_prefix_is_put_together_from_the_best_source_of_each_block(cluster):
    keys = chain("a", 20)
    in_ram, on_ssd, requester = cluster.host(), cluster.host(ssd="3MiB"), cluster.host(ssd="3MiB")
    on_ssd.save(keys[10:14] + keys[15:16] + keys[17:])
    on_ssd.evict()
    requester.save(keys[6:10])
    requester.evict()
    requester.save(keys[:1] + keys[14:15])
    in_ram.save(keys[:6])
    assert requester.fetch(keys) == Sources(ram=2, peer_ram=5, ssd=4, peer_ssd=5)
    assert sorted((o["ram_blocks"], o["ssd_blocks"]) for o in requester.owners()) == [
        (0, 5),
        (5, 0),
    ]


@pytest.mark.parametrize(("tiers", "found"), [("ram", {"peer_ram": 4}), ("ssd", {"peer_ssd": 12})])
def test_a_host_can_keep_to_one_of_its_peers_tiers(cluster, tiers, found):
    in_ram, on_ssd = cluster.host(), cluster.host(ssd="3MiB")
    in_ram.save(KEYS[:4])
    on_ssd.save(KEYS)
    on_ssd.evict()
    assert cluster.host("--peer-tiers", tiers).fetch(KEYS) == Sources(**found)


def test_a_block_that_is_still_being_written_has_no_ssd_owner(cluster, disk):
    a = cluster.host("--ssd-dir", disk.path, "--ssd-size", "3MiB")
    b = cluster.host("--peer-tiers", "ssd")
    disk.hold("write", count=100)
    a.engine.save(KEYS)
    eventually(lambda: disk.holding() and a["cluster"]["published_updates"] >= 12)
    assert (b.fetch(KEYS), b.owners()) == (Sources(), [])
    disk.release()
    a.sidecar.ask("flush")
    assert sum(b.fetch(KEYS)) == 12


def test_another_namespace_misses(cluster):
    cluster.host().save(KEYS)
    assert cluster.host(factors={"model": "other"}).fetch(KEYS) == Sources()


def test_a_host_without_a_port_fetches_and_shares_nothing(cluster):
    a, quiet = cluster.host(), cluster.host(port=None)
    a.save(KEYS[:4])
    quiet.save(KEYS[4:])
    assert (quiet.fetch(KEYS), a.fetch(KEYS)) == (Sources(ram=8, peer_ram=4), Sources(ram=4))


def test_shards_windows_and_spans_cross_hosts(cluster):
    def attach(sidecar, shard):
        kv = SharedMemory(3 * 32 * 256)
        full, window, span = kv.view(lambda flat: list(flat.reshape(3, 32, 256)))
        groups = [kvring.Group(full), kvring.Group(window, window=3), kvring.Group(span, span=4)]
        options = {"socket": sidecar.socket, "instance": "one", "shard": shard, "shards": 2}
        return kv, kvring.attach(groups, **options)

    a, b, keys = cluster.host(ssd="3MiB"), cluster.host(), chain("a", 18)
    savers, loaders = ([attach(host.sidecar, shard) for shard in (0, 1)] for host in (a, b))
    windows = [None if i in (0, 13) else i for i in range(18)]
    for shard, (kv, cache) in enumerate(savers):
        kv.write(np.random.default_rng(shard).integers(1, 256, 3 * 32 * 256, np.uint8))
        assert cache.save(keys, [range(18), windows, range(4)]).wait() == 16
    a.evict()
    with loaders[0][1].lookup(keys, timeout=60).wait() as hit:
        assert (hit.count, hit.sources) == (12, Sources(peer_ssd=12 + 3 + 3))
        for _, cache in loaders:
            cache.load(hit, [range(12), range(12), range(3)]).wait()
    for (saved, saver), (loaded, loader) in zip(savers, loaders, strict=True):
        expected = saved.read().reshape(3, 32, 256).copy()
        expected[0, 12:] = expected[1, :9] = expected[1, 12:] = expected[2, 3:] = 0
        assert np.array_equal(loaded.read(), expected.reshape(-1))
        saver.close(), loader.close()


def test_a_prefix_longer_than_one_plan_is_fetched_whole(cluster):
    a, b = (cluster.host(blocks=9000, layers=1, piece=64) for _ in range(2))
    keys = chain("a", 9000)
    a.save(keys)
    assert b.fetch(keys) == Sources(peer_ram=9000)


def test_a_fetch_larger_than_the_pool_keeps_a_leading_part(cluster):
    a, b = cluster.host(), cluster.host("--pool-size", 8 << 14)
    a.save(KEYS)
    assert b.fetch(KEYS) == Sources(peer_ram=5)


def test_fetched_blocks_leave_first_and_are_never_written_to_the_ssd(cluster):
    a, b = cluster.host(), cluster.host("--pool-size", 24 << 14, ssd="3MiB")
    from_disk, local, tail = chain("disk", 4), chain("local", 4), chain("tail", 4)
    b.save(from_disk)
    b.evict()
    assert b.fetch(from_disk) == Sources(ssd=4)
    b.save(local)
    a.save(KEYS)
    b.fetch(KEYS)
    b.save(tail, parent=KEYS[-1])
    b.save(chain("newer", 5))
    assert [b.fetch(keys) for keys in (from_disk, local, tail)] == [Sources(ram=4)] * 3
    assert b.fetch(KEYS[:7]) == Sources(ram=7), "of the fetched ones, the tail went"
    assert b.sidecar.ring()["commits"] == 4 + 4 + 4 + 5


@BOTH_DIRECTORIES
def test_only_the_third_ram_owner_is_told_that_its_copy_may_go_first(cluster):
    on_ssd = cluster.host(ssd="3MiB")
    on_ssd.save(KEYS)
    on_ssd.evict()
    hosts = [cluster.host("--pool-size", 16 << 14, "--peer-tiers", "ram") for _ in range(3)]
    for number, host in enumerate(hosts):
        host.save(chain(("old", number), 4))
        host.save(KEYS)
    assert [host["reclaim_hints"] for host in hosts] == [0, 0, 12]
    for number, host in enumerate(hosts):
        host.save(chain(("new", number), 4))
    assert [sum(host.fetch(chain(("old", n), 4))) for n, host in enumerate(hosts)] == [0, 0, 4]


def test_serving_from_the_ssd_displaces_only_a_bounded_cold_part_of_the_owners_ram(cluster):
    shape = {"blocks": 256, "piece": 65536}  # the pool holds 256 of these
    a, b = cluster.host(ssd="200MiB", **shape), cluster.host("--pool-size", "96MiB", **shape)
    wanted, cold, hot = chain("wanted", 256), chain("cold", 32), chain("hot", 224)
    for keys in (wanted, cold, hot):
        a.save(keys)
    assert b.fetch(wanted) == Sources(peer_ssd=256)
    assert a.fetch(hot) == Sources(ram=224)
    eventually(lambda: a["staged_bytes"] == 0)


def test_two_lookups_share_one_fetch(cluster):
    a, b = cluster.host(), cluster.host()
    a.save(KEYS)
    with a.sidecar.frozen():
        lookups = [b.engine.cache.lookup(KEYS, timeout=60) for _ in range(2)]
        eventually(lambda: b["pins"] == 3 * 12)
    assert [lookup.wait().count for lookup in lookups] == [12, 12]
    assert a["lent_ram_blocks"] == 12


def test_hosts_that_dial_each_other_at_once_both_get_their_blocks(cluster):
    hosts = [cluster.host(), cluster.host()]
    for number, host in enumerate(hosts):
        host.save(chain(number, 40))
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda n: hosts[n].fetch(chain(1 - n, 40)), (0, 1)))
    assert found == [Sources(peer_ram=40)] * 2


@BOTH_DIRECTORIES
def test_a_restarted_owner_offers_its_pool_and_ssd_again_without_any_engine(cluster, shm):
    a = cluster.host("--pool-file", shm / "pool", ssd="3MiB", port=free_port())
    b = cluster.host()
    a.save(KEYS)
    a.evict()
    assert (a.fetch(KEYS[:5]), b.fetch(KEYS[:1])) == (Sources(ssd=5), Sources(peer_ram=1))
    a.engine.cache.close()
    Host(a.sidecar.restart().await_recovery(), None).await_directory().sidecar.ask("flush")
    assert b.fetch(KEYS) == Sources(ram=1, peer_ram=4, peer_ssd=7)


@BOTH_DIRECTORIES
def test_a_host_that_stops_or_drops_a_namespace_leaves_the_answers_at_once(cluster):
    stops, drops, b = cluster.host(), cluster.host(ssd="3MiB"), cluster.host()
    stops.save(KEYS), drops.save(KEYS)
    stops.engine.cache.close()
    stops.sidecar.stop()
    drops.sidecar.ctl("drop", drops.sidecar.ask("namespaces")[0]["namespace"])
    assert (b.fetch(KEYS), b.owners()) == (Sources(), [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "127.0.0.1:0"], "--listen needs --meta"),
        (["--meta", "URL", "--advertise", "node1"], "--advertise needs --listen"),
        (["--meta", "URL", "--listen", "7101"], "--listen: '7101' is not HOST:PORT"),
        (["--meta", "URL", "--listen", "127.0.0.1:71010"], "a port above 65535"),
        (["--meta", "URL", "--listen", "0.0.0.0:0"], "give --secret-file, or --allow-no-secret"),
        (["--meta", "URL", "--listen", "127.0.0.1:0", "--advertise", "0.0.0.0"], "can dial"),
        (["--meta", "URL", "--listen", "127.0.0.1:0", "--advertise", "a b"], "--advertise 'a b'"),
        (["--meta", "URL", "--listen", "127.0.0.1:0", "--advertise", "a:x"], "--advertise 'a:x'"),
        (["--meta", "URL", "--secret-file", "/dev/null"], "/dev/null is empty"),
        (["--meta", "URL", "--nics", "mlx9_9"], "mlx9_9"),
        (["--meta", "URL", "--peer-tiers", "sdd"], "did you mean ssd?"),
        (["--meta", "http://127.0.0.1:1"], "--meta"),
    ],
)
def test_a_mistake_in_the_flags_is_refused_before_the_pool_is_made(cluster, folder, flags, message):
    flags = [cluster.directory.url if flag == "URL" else flag for flag in flags]
    result = run("kvringd", "--socket", folder / "socket", *flags, timeout=20)
    assert result.returncode != 0
    assert message in result.stderr
    assert "pool size" not in result.stderr


def test_an_advertised_host_takes_the_port_that_is_listened_on(cluster):
    port = free_port()
    a = cluster.host("--advertise", "localhost", port=port)
    a.save(KEYS)
    assert a["cluster"]["address"] == f"localhost:{port}"
    assert cluster.host().fetch(KEYS) == Sources(peer_ram=12)
