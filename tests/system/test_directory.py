"""One suite for every kind of directory, and then what only Valkey and Redis can suffer."""

import contextlib
import errno
import itertools
import os
import random
import time
from collections import Counter

import pytest

from harness.directory import CAUGHT_UP, GONE, REFILLING, Directory, DirectoryError
from harness.meta import BOTH, RAM, SSD, Meta
from harness.patience import with_a_short_time
from harness.raw_wire import RawListener
from harness.redis_servers import PASSWORD, Redis, RedisCluster
from harness.sidecar import eventually

SERVERS = {
    "kvring-meta": lambda folder: Meta(folder, secret="sixteen bytes or more"),
    "redis": Redis,
    "cluster": RedisCluster,
}
on_redis = pytest.mark.parametrize("server", ["redis", "cluster"], indirect=True)
on_lone_redis = pytest.mark.parametrize("server", ["redis"], indirect=True)
on_cluster = pytest.mark.parametrize("server", ["cluster"], indirect=True)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A cluster takes seconds to form, so tests share servers, each in a namespace of its own."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(kind):
            if kind not in started:
                started[kind] = stack.enter_context(SERVERS[kind](tmp_path_factory.mktemp(kind)))
            return started[kind]

        yield get


@pytest.fixture(params=SERVERS)
def server(request, running):
    return running(request.param)


class World:
    def __init__(self, server, stack):
        self.server, self.stack = server, stack
        self.namespace = os.urandom(32)
        self.keys = [os.urandom(16) for _ in range(4096)]
        self.requester = self.connect()

    def connect(self):
        secret_file = getattr(self.server, "secret_file", None)
        return self.stack.enter_context(Directory(self.server.url, secret_file))

    def host(self, name, places=(), tiers=RAM, lifetime=600):
        host = self.connect().begin(f"{name}:1", lifetime)
        self.put(host, places, tiers)
        return host

    def put(self, host, places, tiers):
        return host.publish([(self.namespace, 0, self.keys[i], tiers) for i in places])

    def plan(self, count, **options):
        return self.requester.plan(self.namespace, self.keys[:count], **options)


@pytest.fixture
def world(server):
    with contextlib.ExitStack() as stack:
        yield World(server, stack)


def test_the_hosts_are_those_whose_epochs_are_alive(world):
    prefix = world.namespace.hex()
    owners = [f"{prefix}-{i:03}:1" for i in range(150)]
    host = world.connect()
    for owner in owners:
        host.begin(owner)
    host.begin(owners[0]).end()
    listed = {name: bits for name, bits in host.hosts().items() if name.startswith(prefix)}
    assert list(listed) == owners[1:]
    assert all(listed.values())


def test_erasures_are_listed_once_and_read_on_in_bounded_steps(world):
    writer, reader = world.connect(), world.connect()
    start, made = reader.end_of_list(), [os.urandom(104) for _ in range(200)]
    for first in (0, 50, 100):
        writer.check_in("writer", erasures=made[first : first + 100])
    first = reader.check_in("reader", start)
    second = reader.check_in("reader", first.place)
    assert (first.listed, second.listed) == (made[:128], made[128:])
    assert (first.has_more, second.has_more) == (True, False)
    assert reader.check_in("reader", second.place).listed == []


def test_each_hosts_latest_report_is_listed_until_it_is_gone(world):
    names = [f"{world.namespace.hex()} {i}" for i in range(300)]
    for confirmed in (1, 2):
        for name in names:
            world.requester.check_in(name, confirmed=confirmed)
    world.requester.check_in(names[0], flags=GONE)
    hosts = world.requester.reports().hosts
    assert [hosts.get(name) for name in names] == [None] + [2] * 299


def test_a_host_stays_caught_up_until_the_list_may_lack_something(world):
    connection, name = world.requester, world.namespace.hex()
    assert not connection.check_in(name).was_caught_up
    beyond = connection.end_of_list()
    beyond.count += 1
    for disturbance in ({"flags": REFILLING}, {"place": beyond}):
        connection.check_in(name, flags=CAUGHT_UP)
        assert connection.check_in(name).was_caught_up
        eventually(lambda: connection.reports().quiet_ms > 20)
        began = time.monotonic()
        connection.check_in("other", **disturbance)
        news = connection.check_in(name)
        assert not news.was_caught_up
        assert news.state.quiet_ms <= (time.monotonic() - began) * 1000 + 2


@on_lone_redis
def test_a_list_that_lost_its_end_and_grew_again_is_not_taken_for_the_same(world):
    connection, (kept, lost, other, last) = world.requester, [os.urandom(104) for _ in range(4)]
    early = connection.check_in("a", connection.end_of_list(), [kept]).place
    snapshot = {name: world.server("DUMP", name) for name in world.server("KEYS", "*}:[li]*")}
    late = connection.check_in("a", early, [lost, last]).place
    for name, value in snapshot.items():
        world.server("RESTORE", name, 0, value, "REPLACE")
    assert connection.check_in("b", early, [other, last]).place.count == late.count
    assert connection.check_in("a", late).state.is_lost
    assert connection.reports(late).is_lost


@on_lone_redis
@pytest.mark.parametrize("key", ["list", "ids", "state"])
def test_no_report_outlives_the_eviction_of_a_part_of_its_list(world, key):
    connection, erasure = world.requester, os.urandom(104)
    place = connection.check_in("a", connection.end_of_list(), [erasure], confirmed=1).place
    world.server("DEL", "kvring1:{erasures}:" + key)
    assert connection.check_in("b", erasures=[erasure]).listed == [erasure]
    assert list(connection.reports().hosts) == ["b"]
    assert connection.reports(place).is_lost


def test_a_server_that_restarts_from_a_snapshot_vouches_for_nobody(folder):
    with Redis(folder) as server:
        with Directory(server.url) as connection:
            assert connection.check_in("a", flags=CAUGHT_UP).was_caught_up
        server("SAVE")
        with Directory(server.restart().url) as connection:
            assert "a" in connection.reports().hosts
            assert not connection.check_in("a").was_caught_up


def test_the_two_tiers_of_an_entry_are_independent(world):
    host = world.host("a")
    for tiers in (RAM, BOTH, SSD, BOTH, RAM, 0, SSD, 0):
        world.put(host, [0], tiers)
        for tier in (RAM, SSD):
            expected = (1, [(0, 1, "a:1", tier)]) if tiers & tier else (0, [])
            assert world.plan(1, tiers=tier) == expected


def test_updates_in_one_call_take_effect_in_order(world):
    steps = [(0, RAM), (1, SSD), (2, RAM), (0, 0), (1, RAM), (2, 0), (0, SSD)]
    world.host("a").publish([(world.namespace, 0, world.keys[i], tiers) for i, tiers in steps])
    assert world.plan(3) == (2, [(0, 1, "a:1", SSD), (1, 1, "a:1", RAM)])


def test_namespaces_and_groups_never_mix(world):
    twin, key = world.namespace[:-1] + bytes([world.namespace[-1] ^ 1]), world.keys[:1]
    world.host("a").publish([(world.namespace, 0, *key, RAM), (twin, 1, *key, RAM)])
    kinds = itertools.product([world.namespace, twin], [0, 1])
    assert [world.requester.plan(id_, key, group=g).key_count for id_, g in kinds] == [1, 0, 0, 1]


def test_sources_go_by_own_ram_then_peer_ram_then_own_ssd_then_peer_ssd(world):
    world.host("ram", [0, 1])
    world.host("ssd", range(4), SSD)
    held = [RAM, SSD, SSD, 0, 0, RAM]
    assert world.plan(6, held=held) == (4, [(1, 1, "ram:1", RAM), (3, 1, "ssd:1", SSD)])
    assert world.plan(6, held=held, tiers=RAM) == (3, [(1, 1, "ram:1", RAM)])
    assert world.plan(6, held=held, tiers=0) == (3, [])


def test_a_missing_key_ends_a_plan_unless_gaps_are_allowed(world):
    world.host("a", [*range(300), *range(301, 4096)])
    assert world.plan(4096) == (300, [(0, 300, "a:1", RAM)])
    assert world.plan(4096, gaps=True) == (4096, [(0, 300, "a:1", RAM), (301, 3795, "a:1", RAM)])
    assert world.plan(0) == (0, [])


def test_a_plan_may_have_a_leg_for_each_key(world):
    host = world.host("a", range(0, 4096, 2), RAM)
    world.put(host, range(1, 4096, 2), SSD)
    assert world.plan(4096) == (4096, [(i, 1, "a:1", (RAM, SSD)[i % 2]) for i in range(4096)])


def test_excluded_owners_are_never_used(world):
    world.host("a", range(4))
    world.host("b", range(2), SSD)
    assert world.plan(4, excluded=["x:1", "a:1"]) == (2, [(0, 2, "b:1", SSD)])
    assert world.plan(4, excluded=["b:1", "a:1"]) == (0, [])


def test_equal_owners_share_the_load_and_a_longer_one_wins(world):
    hosts = [world.host(name, range(8)) for name in "abcd"]
    chosen = Counter(world.plan(8).legs[0] for _ in range(200))
    assert sorted(chosen) == [(0, 8, f"{name}:1", RAM) for name in "abcd"]
    assert min(chosen.values()) >= 15
    world.put(hosts[2], [8], RAM)
    assert all(world.plan(9).legs == [(0, 9, "c:1", RAM)] for _ in range(20))


def test_a_plan_with_eight_owners_makes_do_with_those(world):
    hosts = [world.host(f"h{i}", [i]) for i in range(10)]
    assert world.plan(10) == (8, [(i, 1, f"h{i}:1", RAM) for i in range(8)])
    world.put(hosts[3], [8], SSD)
    plan = world.plan(10, held=[0] * 9 + [SSD])
    assert (plan.key_count, plan.legs[8:]) == (10, [(8, 1, "h3:1", SSD)])


def test_the_third_live_ram_owner_is_given_the_hint(world):
    a, b, c, d, e, on_ssd = (world.host(name) for name in "abcdef")
    assert world.put(on_ssd, [0], SSD) + world.put(a, [0], BOTH) == [False, False]
    assert world.put(b, [0], RAM) + world.put(c, [0], SSD) == [False, False]
    assert world.put(c, [0, 0, 1], BOTH) == [True, False, False]
    assert world.put(d, [0], RAM) + world.put(a, [0], RAM) == [True, False]
    a.end()
    world.host("b")
    world.put(c, [0], SSD)
    assert world.put(e, [0], RAM) == [False]
    assert world.put(on_ssd, [0], BOTH) == [True]


def test_a_new_epoch_starts_empty_and_the_old_one_cannot_undo_it(world):
    late = [world.host("a", range(3)) for _ in range(4)]
    new = world.host("a")
    assert world.plan(3) == (0, [])
    world.put(new, [0], SSD)
    for attempt in (
        lambda: world.put(late[0], [0], 0),
        lambda: world.put(late[1], [0, 1], RAM),
        late[2].heartbeat,
    ):
        with pytest.raises(DirectoryError, match="epoch has died"):
            attempt()
    late[3].end()
    new.heartbeat()
    assert world.plan(3) == (1, [(0, 1, "a:1", SSD)])
    new.end()
    assert world.plan(3) == (0, [])


def test_an_epoch_outlives_its_connection(world):
    world.host("a", [0]).close()
    assert world.plan(1).key_count == 1


def test_an_epoch_lives_only_as_long_as_its_heartbeats(world):
    def keep_alive(lifetime):
        host = world.host("a", [0], lifetime=lifetime)
        for _ in range(8):
            time.sleep(lifetime / 6)
            host.heartbeat()
        assert world.plan(1).key_count == 1
        return host

    host = with_a_short_time(keep_alive, 0.3)
    eventually(lambda: world.plan(1).key_count == 0)
    with pytest.raises(DirectoryError, match="epoch has died"):
        host.heartbeat()


def test_what_cannot_be_sent_is_refused_by_the_client(world):
    for attempt, complaint in [
        (lambda: world.connect().heartbeat(), "no epoch"),
        (lambda: world.connect().begin(":7200"), "HOST:PORT"),
        (lambda: world.connect().begin("a:1", 0), "lifetime"),
        (lambda: world.host("a", [0], tiers=4), "unknown tiers"),
        (lambda: world.host("a", [0] * 4097), "4096"),
        (lambda: world.requester.plan(world.namespace, world.keys * 2), "4096"),
    ]:
        with pytest.raises(DirectoryError, match=complaint):
            attempt()


def best_sources(model, held, tiers, gaps, excluded):
    """For each key that a plan must cover: None if no peer gives it, or a tier and its owners."""
    for place, own in enumerate(held):
        ram, ssd = (
            {name for name, has in model.items() if has[place] & tiers & tier} - set(excluded)
            for tier in (RAM, SSD)
        )
        if ram and not own & RAM:
            yield RAM, ram
        elif ssd and not own:
            yield SSD, ssd
        elif own or gaps:
            yield None
        else:
            return


def fewest_legs(sources):
    count, tier, able = 0, None, set()
    for source in sources:
        able = able & source[1] if source and source[0] == tier else set()
        if source and not able:
            count, (tier, able) = count + 1, source
    return count


def check_plan(world, model, rng, size):
    options = {
        "held": [rng.choice([0] * 12 + [RAM, SSD, BOTH]) for _ in range(size)],
        "tiers": rng.choice([RAM, SSD, BOTH, BOTH]),
        "gaps": rng.random() < 0.3,
        "excluded": rng.sample(sorted(model), rng.randrange(3)),
    }
    plan, sources = world.plan(size, **options), list(best_sources(model, **options))
    assert plan.key_count == len(sources)
    given = {i: leg for leg in plan.legs for i in range(leg[0], leg[0] + leg[1])}
    assert list(given) == [i for i, source in enumerate(sources) if source]
    for i, (_, _, owner, tier) in given.items():
        assert tier == sources[i][0]
        assert owner in sources[i][1]
    assert len(plan.legs) == fewest_legs(sources)


@pytest.mark.parametrize("seed", range(2))
def test_plans_and_hints_agree_with_a_model(world, seed):
    rng, size = random.Random(seed), 40
    hosts = {f"h{i}:1": world.host(f"h{i}") for i in range(7)}
    model = {name: [0] * size for name in hosts}
    for _ in range(200):
        name = rng.choice(sorted(hosts))
        if rng.random() < 0.05:
            if rng.random() < 0.5:
                hosts[name].end()
            hosts[name].close()
            hosts[name], model[name] = world.connect().begin(name), [0] * size
        updates, hints = [], []
        for _ in range(rng.randint(1, 3)):
            first, tiers = max(0, rng.randrange(-10, size)), rng.randrange(4)
            for place in range(first, rng.randint(first, size)):
                gains_ram = tiers & ~model[name][place] & RAM
                model[name][place] = tiers
                in_ram = sum(has[place] & RAM for has in model.values())
                hints.append(bool(gains_ram) and in_ram >= 3)
                updates.append((world.namespace, 0, world.keys[place], tiers))
        assert hosts[name].publish(updates) == hints
        hosts[name].heartbeat()
        check_plan(world, model, rng, size)


def test_a_frozen_server_costs_a_caller_only_its_deadline(world):
    hosts = [world.host(name, range(200)) for name in "ab"]
    for connection in (*hosts, world.requester):
        connection.timeout = 0.1
    secret_file = getattr(world.server, "secret_file", None)
    with world.server.frozen():
        for attempt in (
            lambda: world.plan(200),
            lambda: world.put(hosts[0], range(4096), SSD),
            hosts[1].heartbeat,
            lambda: Directory(world.server.url, secret_file, timeout=0.1).begin("c:1"),
        ):
            start = time.monotonic()
            with pytest.raises(DirectoryError) as caught:
                attempt()
            assert caught.value.errno == errno.ETIMEDOUT
            assert time.monotonic() - start < 10


def assert_refill_is_forced_and_works(world, host):
    with pytest.raises(DirectoryError):
        host.heartbeat()
    world.requester = world.connect()
    world.host("a", range(200), SSD)
    assert world.plan(200) == (200, [(0, 200, "a:1", SSD)])


def test_a_restart_fails_the_next_heartbeat(world):
    host = world.host("a", range(200))
    world.server.restart()
    assert_refill_is_forced_and_works(world, host)


def masters(server):
    return getattr(server, "masters", [server])


def parts(world, node):
    return node("KEYS", f"kvring1:blocks:{world.namespace.hex()}:*")


def stored_records(world):
    values = (node("HVALS", part) for node in masters(world.server) for part in parts(world, node))
    return sum(len(value) // 12 for some in values for value in some)


@on_redis
def test_a_flush_of_any_shard_fails_the_next_heartbeat(world):
    for node in masters(world.server):
        host = world.host("a", range(200))
        assert parts(world, node)
        node("FLUSHALL")
        assert_refill_is_forced_and_works(world, host)


@on_lone_redis
def test_a_server_that_goes_back_in_time_fails_the_next_heartbeat(world):
    host = world.host("a", range(100))
    snapshot = {name: world.server("DUMP", name) for name in world.server("KEYS", "*:mark:*")}
    world.put(host, range(100, 200), RAM)
    for name, value in snapshot.items():
        world.server("RESTORE", name, 60000, value, "REPLACE")
    with pytest.raises(DirectoryError, match="has lost entries"):
        host.heartbeat()


@on_redis
def test_dead_records_go_with_a_refill_or_with_the_heartbeats_of_others(world):
    for node in masters(world.server):
        node("FLUSHALL")
    survivor = world.host("b", range(10))
    world.host("a", range(100))
    refilled = world.host("a", range(100))
    assert stored_records(world) == 110
    refilled.end()
    eventually(lambda: survivor.heartbeat() or stored_records(world) == 10, "the sweep ends")
    assert world.plan(100) == (10, [(0, 10, "b:1", RAM)])


@on_lone_redis
def test_a_server_that_is_full_of_dead_records_is_swept_by_those_it_turns_away(world):
    world.server("FLUSHALL")
    world.host("a", range(50)).end()
    world.server("CONFIG", "SET", "maxmemory", 1)

    def turned_away():
        with pytest.raises(DirectoryError, match="raise its maxmemory"):
            world.host("b")
        return stored_records(world) == 0

    try:
        eventually(turned_away)
    finally:
        world.server("CONFIG", "SET", "maxmemory", 0)


@on_lone_redis
def test_a_long_question_that_misses_at_once_reads_few_keys(world):
    world.host("a", range(1, 4096))
    world.server("CONFIG", "RESETSTAT")
    assert world.plan(4096) == (0, [])
    calls = world.server("INFO", "commandstats").split(b"cmdstat_hmget:calls=")[1].split(b",")[0]
    assert int(calls) <= 16


@on_lone_redis
def test_passwords_users_and_databases(world, folder):
    address, file = world.server.address, folder / "password"
    rules = "+@read +@write +eval +select +cluster|slots +asking ~kvring1:*"
    world.server("ACL", "SETUSER", "kv", "on", f">{PASSWORD}", *rules.split())
    file.write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    with Directory(f"valkey://kv@{address}/3", password_file=file) as elsewhere:
        world.put(elsewhere.begin("a:1"), [0], RAM)
        elsewhere.heartbeat()
        assert elsewhere.check_in("a", erasures=[bytes(104)]).listed == [bytes(104)]
        assert (list(elsewhere.hosts()), list(elsewhere.reports().hosts)) == (["a:1"], ["a"])
        assert elsewhere.plan(world.namespace, world.keys[:1]).key_count == 1
    assert world.plan(1).key_count == 0
    for url, complaint in [
        (f"redis://{address}", "wants a password; give --meta-password-file"),
        (f"redis://:hunter2@{address}", "refused the user or the password"),
        (f"{world.server.url}/99", "cannot use database 99"),
    ]:
        with pytest.raises(DirectoryError, match=complaint) as caught:
            Directory(url)
        assert "hunter2" not in str(caught.value)


@on_lone_redis
def test_a_silent_seed_leaves_time_for_the_next(world):
    world.host("a", [0])
    with RawListener() as silent:
        url = world.server.url.replace("@", f"@{silent.address},")
        with with_a_short_time(lambda time: Directory(url, timeout=time), 0.3) as directory:
            directory.timeout = 30
            assert directory.plan(world.namespace, world.keys[:1]).key_count == 1


@on_cluster
def test_readers_and_writers_follow_a_slot_while_it_moves_and_after(world):
    host = world.host("a", range(200))
    source, target = world.server.masters[1:]
    slot = source("CLUSTER", "KEYSLOT", parts(world, source)[0])
    source_id, target_id = source("CLUSTER", "MYID"), target("CLUSTER", "MYID")
    target("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    names = source("CLUSTER", "GETKEYSINSLOT", slot, 1000)
    source("MIGRATE", "127.0.0.1", target.port, "", 0, 30000, "AUTH", PASSWORD, "KEYS", *names)
    world.put(host, range(200), SSD)
    assert world.plan(200) == (200, [(0, 200, "a:1", SSD)])
    for node in (target, source, world.server.masters[0]):
        node("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    world.put(host, range(200), RAM)
    for _ in range(2):
        assert world.plan(200) == (200, [(0, 200, "a:1", RAM)])
    host.heartbeat()
    assert all(f"errorstat_{e}".encode() in source("INFO", "errorstats") for e in ("ASK", "MOVED"))


@on_cluster
def test_a_fail_over_fails_the_next_heartbeat_and_the_replica_serves(world):
    host = world.host("a", range(200))
    world.server.await_replica()
    world.server.fail_over()
    assert_refill_is_forced_and_works(world, host)
    assert parts(world, world.server.masters[0])
