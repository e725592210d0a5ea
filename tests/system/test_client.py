"""The client's surface, for every kind of memory."""

import ctypes
import errno
import pickle
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.raw_client import CLIENT_SLEEPS
from harness.sidecar import eventually

pytestmark = pytest.mark.usefixtures("patient")


def test_blocks_outlive_the_engine_that_saved_them(sidecar, engines, memory):
    keys = chain("a", 20)
    first = engines(sidecar, memory=memory)
    status = first.cache.status()
    assert (status.connected, status.route) == (True, memory.route)
    assert bool(status.staged_because) == (memory.route == "staged")
    assert first.fetch(keys) == 0
    assert first.save(keys[:12]) == 12
    first.cache.close()

    assert engines(sidecar, memory=memory).fetch(keys) == 12
    assert engines(sidecar).fetch(keys) == 12
    assert engines(sidecar, factors={"model": "other"}).fetch(keys) == 0


def test_a_duplicate_save_counts_but_copies_nothing(sidecar, engines, memory):
    engine, keys = engines(sidecar, memory=memory), chain("a", 8)
    engine.save(keys[:5])
    assert engine.save(keys) == 8
    engine.clear()
    assert engine.cache.save(keys, range(8)).wait() == 8
    assert engine.cache.save([*keys, b"left out"], [None] * 9).wait() == 8
    assert sidecar["saved_bytes"] == 8 * 4096
    assert engine.fetch(keys) == 8


def test_keys_of_mixed_lengths_and_an_empty_list_work(sidecar, engines, memory):
    engine, keys = engines(sidecar, memory=memory), [b"k" * size for size in (8, 64, 9, 33)]
    assert engine.save(keys[:2]) + engine.save(keys[2:], parent=keys[1]) == 4
    assert engine.fetch(keys) == 4
    assert engine.fetch(keys[1:2]) == 1
    assert (engine.save([]), engine.fetch([])) == (0, 0)


def test_keys_may_be_the_rows_of_one_table(sidecar, engines):
    engine = engines(sidecar)
    table = np.arange(4 * 16, dtype=np.uint8).reshape(4, 16)
    engine.save([row.tobytes() for row in table[:3]])
    assert engine.cache.lookup(table.data).wait().count == 3
    assert engine.cache.lookup(table[::2].data).wait().count == 2
    with pytest.raises(kvring.UsageError, match="each key has 4 bytes"):
        engine.cache.lookup(table[:, :4].data)
    with pytest.raises(kvring.UsageError, match="two axes"):
        engine.cache.lookup(table[0].data)


def test_a_request_larger_than_the_staging_buffer_stays_one_prefix(sidecars, engines, memory):
    sidecar = sidecars("--pool-size", "48MiB")
    engine = engines(sidecar, blocks=48, piece=256 << 10, memory=memory)
    keys = [key[: 8 + i % 20] for i, key in enumerate(chain("a", 48))]
    assert engine.save(keys) == 48
    assert engine.save(chain("b", 4)) == 4
    assert engine.fetch(keys) == 44


def test_a_load_may_take_any_part_of_its_hit(sidecar, engines, memory):
    engine, keys = engines(sidecar, memory=memory), chain("a", 8)
    engine.save(keys)
    engine.clear()
    with engine.cache.lookup(keys).wait() as hit:
        assert engine.cache.load(hit, np.array([9, 3]), first=5).wait() == 2
        assert engine.cache.load(hit, [None, 20]).wait() == 2
        assert engine.cache.load(hit, [30, 31], first=7).wait() == 1
    missed = engine.cache.load(engine.cache.lookup(chain("b", 2)).wait(), [40, 41])
    assert (engine.cache.poll(), missed.wait()) == ([missed], 0)
    assert engine.holds([keys[5], keys[6], keys[1], keys[7]], [9, 3, 20, 30])
    assert np.count_nonzero(engine.memory.read().reshape(engine.shape).any(axis=(0, 2))) == 4


def test_a_released_lease_is_a_load_error_that_names_the_blocks(sidecar, engines, memory):
    engine, keys = engines(sidecar, memory=memory), chain("a", 3)
    engine.save(keys)
    hit = engine.cache.lookup(keys).wait()
    hit.release()
    with pytest.raises(kvring.Error, match=r"3 blocks were not loaded \(7, 8, 9\)") as raised:
        engine.cache.load(hit, [7, 8, 9]).wait()
    assert (raised.value.errno, raised.value.blocks) == (errno.ESTALE, [7, 8, 9])


def test_a_fence_holds_its_operation_and_no_other(sidecar, engines, memory):
    engine, keys = engines(sidecar, memory=memory), chain("a", 4)
    save = engine.cache.save(keys, range(4), fenced=True, timeout=60)
    assert engine.save(chain("b", 2)) == 2
    assert not save.done()
    engine.compute(keys, range(4))
    save.signal()
    assert save.wait() == 4

    with engine.cache.lookup(keys).wait() as hit:
        load = engine.cache.load(hit, range(10, 14), fenced=True, timeout=60)
    assert engine.fetch(chain("b", 2)) == 2
    load.signal()
    load.wait()
    assert engine.holds(keys, range(10, 14))
    eventually(lambda: sidecar["pins"] == 0)


def test_a_fence_that_is_never_reached_ends_by_its_deadline(sidecar, engines, memory):
    save = engines(sidecar, memory=memory).cache.save(chain("a", 1), [0], fenced=True, timeout=0.05)
    assert (save.wait(), save.error.errno) == (0, errno.ETIMEDOUT)


def test_a_scheduler_looks_up_for_its_shards_in_any_order(sidecar, engines, memory):
    keys = chain("a", 6)
    with kvring.attach(socket=sidecar.socket, instance="e") as scheduler:
        second = engines(sidecar, instance="e", shard=1, shards=2, memory=memory, piece=520)
        assert second.save(keys) == 0
        assert sidecar.ctl("clients")[0]["missing_shards"] == [0]
        first = engines(sidecar, instance="e", shard=0, shards=2, memory=memory)
        replica = engines(sidecar, instance="e", shard=0, shards=2, memory=memory)
        assert (first.save(keys), replica.save(keys)) == (6, 6)
        assert scheduler.lookup(keys).wait().count == 0
        assert second.save(keys) == 6
        assert sidecar["saved_blocks"] == 12

        with scheduler.lookup(keys).wait() as hit:
            for worker in (first, second, replica):
                worker.cache.load(pickle.loads(pickle.dumps(hit.token)), range(20, 26)).wait()
                assert worker.holds(keys, range(20, 26))
        with pytest.raises(kvring.UsageError, match="can only look up"):
            scheduler.save(keys, range(6))


def test_full_window_and_span_groups_hit_together(sidecar, memory):
    kv, keys = memory(3 * 32 * 256), chain("a", 18)
    saved = np.random.default_rng(1).integers(1, 256, 3 * 32 * 256, np.uint8)
    kv.write(saved)
    full, window, span = kv.view(lambda flat: list(flat.reshape(3, 32, 256)))
    groups = [kvring.Group(full), kvring.Group(window, window=3), kvring.Group(span, span=4)]
    with kvring.attach(groups, socket=sidecar.socket) as cache:
        windows = [None if i in (0, 13) else i for i in range(18)]
        assert cache.save(keys, [range(18), windows, range(4)]).wait() == 16
        hits = [cache.lookup(keys[:asked]).wait().count for asked in (18, 11, 4, 3)]
        assert hits == [12, 8, 4, 0]

        kv.write(np.zeros_like(saved))
        with cache.lookup(keys).wait() as hit:
            eventually(lambda: sidecar["pins"] == 12 + 3 + 3)
            cache.load(hit, [range(12), range(12), range(3)]).wait()
            with pytest.raises(kvring.Error, match="does not cover") as raised:
                cache.load(hit, [range(20, 24), range(20, 24), [20]]).wait()
        assert raised.value.blocks == [[20, 21, 22, 23], [20, 21, 22, 23], [20]]
    expected = saved.reshape(3, 32, 256)
    expected[0, 12:] = expected[1, :9] = expected[1, 12:] = expected[2, 3:] = 0
    assert np.array_equal(kv.read(), expected.reshape(-1))


def test_each_layer_is_whole_when_the_load_says_so(sidecar, engines, memory):
    engine, keys = engines(sidecar, blocks=16, layers=8, piece=65536, memory=memory), chain("a", 16)
    engine.save(keys)
    expected = engine.memory.read().reshape(8, -1)
    engine.clear()
    with engine.cache.lookup(keys).wait() as hit:
        load = engine.cache.load(hit, range(16), by_layer=True)
        for layer in range(8):
            load.wait_layers(layer + 1)
            assert np.array_equal(engine.memory.read().reshape(8, -1)[layer], expected[layer])
        assert (load.wait(), load.layers_done) == (16, 8)


def test_an_event_loop_can_sleep_on_the_descriptor(sidecar, engines, memory):
    cache = engines(sidecar, memory=memory).cache
    cache.fileno()
    waiting = {cache.save(chain(i, 2), [0, 1]) for i in range(200)}
    while True:
        for operation in cache.poll():
            waiting.remove(operation)
            assert operation.wait() == 2
        if not waiting:
            break
        assert select.select([cache], [], [], 20)[0]
    assert cache.poll() == []
    # The sidecar may still be about to ring for the last result.
    eventually(lambda: cache.poll() == select.select([cache], [], [], 0.05)[0] == [])


def asleep(cache):
    """Leaves the cache as an event loop does before it sleeps."""
    cache.fileno()
    cache.poll()
    return cache


def assert_wakes_for(descriptor, cache, operation):
    assert select.select([descriptor], [], [], 20)[0]
    assert operation in cache.poll()


def test_a_load_from_an_empty_hit_wakes_the_event_loop(sidecar, engines):
    cache = engines(sidecar).cache
    miss = cache.lookup(chain("a", 2)).wait()
    before_the_loop = cache.load(miss, [0, 1])
    assert_wakes_for(cache.fileno(), cache, before_the_loop)
    descriptor = asleep(cache).fileno()
    assert_wakes_for(descriptor, cache, cache.load(miss, [0, 1]))


def test_an_operation_that_finds_no_room_wakes_the_event_loop(sidecar, engines):
    cache = engines(sidecar).cache
    held = [cache.save(chain("a", 1), [0], fenced=True, timeout=600) for _ in range(1000)]
    descriptor = asleep(cache).fileno()
    refused = cache.lookup(chain("a", 1))
    assert refused.error.errno == errno.EAGAIN
    assert_wakes_for(descriptor, cache, refused)

    # A submit makes room by collecting this one, which the loop must still hear of.
    asleep(cache)
    assert held[0].cancel()
    held.append(cache.save(chain("a", 1), [0], fenced=True, timeout=600))
    assert_wakes_for(descriptor, cache, held[0])


def test_the_event_loop_wakes_though_the_sidecar_froze_in_the_midst_of_waking_it(sidecar, engines):
    def channels():
        with open("/proc/self/maps") as maps:
            return {line for line in maps if "kvring-channel" in line}

    others = channels()
    cache = engines(sidecar).cache
    descriptor = asleep(cache).fileno()
    (start,) = [int(line.split("-")[0], 16) for line in channels() - others]
    with sidecar.frozen():
        # The first of its two steps: it has cleared the flag, and has not sent.
        ctypes.c_uint32.from_address(start + CLIENT_SLEEPS).value = 0
        assert_wakes_for(descriptor, cache, cache.lookup(chain("a", 1), timeout=0))


def test_a_poll_after_a_close_reports_what_the_close_ended(sidecar, engines):
    cache = engines(sidecar).cache
    save = cache.save(chain("a", 1), [0], fenced=True, timeout=600)
    cache.close()
    assert (cache.poll(), save.wait()) == ([save], 0)


def test_threads_share_one_client(sidecar, engines, memory):
    engine = engines(sidecar, memory=memory)
    chains = [chain(i, 8) for i in range(4)]
    engine.compute([key for keys in chains for key in keys], range(32))

    def converse(number):
        for _ in range(100):
            assert engine.cache.save(chains[number], range(8 * number, 8 * number + 8)).wait() == 8
            with engine.cache.lookup(chains[number]).wait() as hit:
                engine.cache.load(hit, range(32 + 8 * number, 40 + 8 * number)).wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))
    assert engine.holds([key for keys in chains for key in keys], range(32, 64))


def test_lookups_repeated_abandoned_or_released_twice_leave_no_pin(sidecars, engines):
    sidecar = sidecars("--lease-timeout", "600s")
    engine, keys = engines(sidecar), chain("a", 4)
    engine.save(keys)
    held = [engine.cache.lookup(keys, timeout=60) for _ in range(3000)]  # more than the rings hold
    for number in range(10_000):
        lookup = engine.cache.lookup(keys, timeout=60)
        if number % 3 == 0:
            hit = lookup.wait()
            hit.release()
            hit.release()
        elif number % 3 == 1:
            lookup.cancel()
    assert all(lookup.wait().count == 4 for lookup in held)
    del held, lookup
    eventually(lambda: sidecar["pins"] == 0)
    assert sidecar["expired_leases"] == 0


def test_a_lease_that_was_lent_and_forgotten_expires(sidecars, engines):
    sidecar = sidecars("--lease-timeout", "100ms")
    engine, keys = engines(sidecar), chain("a", 4)
    engine.save(keys)
    token = engine.cache.lookup(keys).wait().token
    eventually(lambda: (sidecar["expired_leases"], sidecar["pins"]) == (1, 0))
    with pytest.raises(kvring.Error, match="expired"):
        engine.cache.load(token, range(4)).wait()


def test_waiting_lets_other_threads_run(sidecar, engines):
    save = engines(sidecar).cache.save(chain("a", 1), [0], fenced=True, timeout=60)
    with pytest.raises(TimeoutError):
        save.wait(0.01)
    waiter = threading.Thread(target=save.wait)
    waiter.start()
    # Holding the GIL, the waiter would let this thread run only once a slice of 0.1 s.
    for _ in range(3000):
        threading.Event().wait(1e-5)
    save.signal()
    waiter.join()
    assert save.wait() == 1


def test_a_million_token_prompt_with_128_layers_fits_one_request(sidecars):
    sidecar, count = sidecars("--pool-size", "250MiB"), 62_500
    kv = np.frombuffer(kvring.alloc(128 * count * 4), np.uint32).reshape(128, count, 1)
    kv[:] = saved = np.arange(kv.size, dtype=np.uint32).reshape(kv.shape)
    keys = [number.to_bytes(64, "little") for number in range(count)]
    with kvring.attach(list(kv), socket=sidecar.socket, timeout=60) as cache:
        assert cache.save(keys, range(count), timeout=60).wait() == count
        with cache.lookup(keys, timeout=30).wait() as hit:
            cache.load(hit, range(count)[::-1], timeout=60).wait()
    assert np.array_equal(kv[:, ::-1], saved)


def test_64_shards_make_one_block(sidecar, engines):
    keys = chain("a", 2)
    shards = [engines(sidecar, blocks=4, instance="e", shard=i, shards=64) for i in range(64)]
    assert all(engine.save(keys) == 2 for engine in shards)
    assert all(engine.fetch(keys) == 2 for engine in shards)
