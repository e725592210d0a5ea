"""Failures, the choice between loading and computing, and requests that compete."""

import random
import types

import pytest

from harness.sglang_rig import prompt
from harness.sidecar import eventually

PROMPT, HIT = prompt(200), 192


@pytest.fixture
def warm(sidecar, rigs):
    """An engine whose sidecar has the prompt."""
    rigs(sidecar).serve(PROMPT)
    return rigs(sidecar).observe()


def is_attached(rig):
    return rig._kvring_engine.namespace.cache.status().connected


def test_a_failed_load_is_recomputed(warm, copies, said):
    copies.hold("load")
    request = warm.add(PROMPT)
    warm.until(lambda: copies.waiting["load"])
    copies.fail("load")
    warm.run()
    assert (warm.cached[request], warm.total("failed_loads"), len(said)) == (0, 1, 1)


def test_a_kill_during_a_load_is_recomputed(sidecar, warm, copies):
    copies.hold("load")
    request = warm.add(PROMPT)
    warm.until(lambda: copies.waiting["load"])
    sidecar.kill()
    warm.run()
    assert warm.cached[request] == 0


def test_an_aborted_request_gives_back_its_pages_and_pins(sidecar, warm, copies):
    copies.hold("load")
    request = warm.add(PROMPT)
    warm.until(lambda: copies.waiting["load"])
    warm.abort(request)
    warm.run()
    warm.assert_nothing_is_held()
    eventually(lambda: sidecar["pins"] == 0)


def test_serving_begins_before_the_sidecar(sidecar, rigs, said):
    sidecar.stop()
    rig = rigs(sidecar)
    assert [rig.serve(prompt(200, seed)) for seed in range(3)] == [0, 0, 0]
    assert len(said) == 1
    sidecar.start()
    eventually(lambda: is_attached(rig))
    rig.serve(PROMPT)  # SGLang offers again what was not stored
    assert rigs(sidecar).serve(PROMPT) == HIT


def test_serving_goes_on_while_the_sidecar_is_frozen(sidecar, warm):
    with sidecar.frozen():
        requests = [warm.add(prompt(200, seed)) for seed in range(3)]
        warm.until(lambda: not warm.waiting_queue)
        warm.flush()
    assert [warm.cached[request] for request in requests] == [0, 0, 0]


def test_saves_that_do_not_start_give_their_pages_to_a_full_engine(sidecar, rigs, copies, clock):
    rig = rigs(sidecar, tokens=512).observe()
    copies.hold("save")
    rig.add(prompt(480))
    rig.until(lambda: copies.waiting["save"])
    clock.seconds += 1
    rig.step()
    assert rig.total("failed_saves") == 1


def test_a_restarted_sidecar_gets_the_head_that_sglang_holds(sidecar, rigs):
    rig = rigs(sidecar)
    rig.serve(PROMPT)
    sidecar.restart()
    eventually(lambda: rig._kvring_engine.namespace.cache.status().attaches == 2)
    assert rig.serve(prompt(300)) == HIT
    assert rigs(sidecar).serve(prompt(300)) == 288


def test_tails_are_evicted_before_heads(sidecars, rigs):
    sidecar = sidecars("--pool-size", "4MiB")
    rig = rigs(sidecar, "mla", tokens=8192)
    for tokens in range(100, 1700, 100):  # each turn is a save of its own, and uses no older block
        rig.serve(prompt(tokens))
    for seed in range(1, 7):
        rig.serve(prompt(100, seed))
    eventually(lambda: sidecar["evicted_blocks"] > 0)
    hit = rigs(sidecar, "mla", tokens=8192).observe()
    hit.add(prompt(1600))
    for seed in range(1, 7):
        hit.add(prompt(100, seed))
    stored = sidecar["blocks"]
    hit._kvring_engine.linker.offload = lambda *_, **__: False  # so that nothing more is evicted
    hit.run()
    assert sum(hit.cached.values()) == 16 * stored  # no block has lost its head


def test_a_hit_is_computed_where_that_is_sooner(sidecar, rigs):
    rigs(sidecar).serve(PROMPT)
    for settings, cached in (({}, 0), ({"always_load": True}, HIT)):
        rig = rigs(sidecar, settings=settings).observe()
        rig.token_seconds = 1e-7
        rig.serve(prompt(200, seed=1 + cached))
        assert rig.serve(PROMPT) == cached
        rig.until(lambda rig=rig: rig.total("declined_tokens") + rig.total("hit_tokens") == HIT)


def test_a_slow_disk_is_not_waited_for(sidecars, disk, rigs, clock):
    sidecar = sidecars("--ssd-dir", disk.path, "--ssd-size", "16MiB")
    rigs(sidecar).serve(PROMPT)
    sidecar.stop()
    sidecar.start().await_recovery()
    rig = rigs(sidecar)
    rig.serve(prompt(200, seed=1))
    disk.hold("read", count=1000)
    request = rig.add(PROMPT)
    rig.until(disk.holding)
    assert request not in rig.cached
    clock.seconds += 2  # its whole prompt's time
    rig.until(lambda: request in rig.cached)
    disk.release()
    assert rig.cached[request] == 0


def test_a_preamble_is_loaded_once_for_all_that_arrive_together(warm):
    requests = [warm.add(PROMPT[:HIT] + prompt(40, seed)) for seed in range(1, 33)]
    warm.run()
    assert {warm.cached[request] for request in requests} == {HIT}
    assert warm.total("hit_tokens") == HIT


def test_a_queue_longer_than_the_engines_memory_loses_no_hit(sidecar, rigs):
    prompts = [prompt(200, seed) for seed in range(12)]
    first, rig = rigs(sidecar), rigs(sidecar, tokens=512)
    for tokens in prompts:
        first.serve(tokens)
    rig.most_at_once = 1
    requests = [rig.add(tokens) for tokens in prompts]
    rig.run()
    assert [rig.cached[request] for request in requests] == [HIT] * 12


def test_a_waiting_request_pins_nothing_and_is_read_ahead(sidecars, folder, rigs):
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "16MiB")
    rigs(sidecar).serve(PROMPT)
    sidecar.stop()
    sidecar.start().await_recovery()
    rig = rigs(sidecar)
    rig.most_at_once, rig.running_batch.batch_is_full = 0, True
    request = rig.add(PROMPT)
    rig.until(lambda: sidecar["blocks"] == 12 and sidecar["pins"] == 0)
    rig.assert_nothing_is_held()
    rig.most_at_once = 1
    rig.run()
    assert rig.cached[request] == HIT


def test_a_flush_ends_operations_and_a_waiting_request_looks_again(warm, copies):
    copies.hold("load", "save")
    warm.add(prompt(100, seed=1))
    request = warm.add(PROMPT)
    warm.until(lambda: copies.waiting["load"] and copies.waiting["save"])
    warm.flush()
    copies.held.clear()
    warm.run()
    assert warm.cached[request] == HIT


def test_a_copy_waits_for_its_slots_and_follows_the_forward_pass(warm, monkeypatch):
    """As on a GPU, with stand-ins for its events and its stream."""
    arrived, ordered = [], []
    ready = types.SimpleNamespace(
        indices_ready=types.SimpleNamespace(query=lambda: bool(arrived)), wait=ordered.append
    )
    copier = warm._kvring_engine.linker._copier
    copier.stream, copier.record_ready = 0, lambda: ready
    request = warm.add(PROMPT)
    warm.until(lambda: any(it.load_future for it in warm.tree_cache.linker.prefetches.values()))
    warm.step()
    assert not ordered
    assert request not in warm.cached
    arrived.append(True)
    warm.run()
    assert (warm.cached[request], ordered) == (HIT, [0])


@pytest.mark.parametrize("shape", ["mha", "sliding", "sparse", "eagle"])
def test_a_small_engine_stays_right_through_aborts_flushes_and_kills(sidecars, shm, rigs, shape):
    sidecar = sidecars("--pool-size", "16MiB", "--pool-file", shm / "pool")
    rig, chance = rigs(sidecar, shape, tokens=1024).observe(), random.Random(1)
    rig.most_at_once = 2
    for turn in range(300):
        tokens = prompt(chance.randrange(3) * 64) + prompt(200, seed=chance.randrange(1, 6))
        rig.add(tokens[: chance.randrange(20, len(tokens))])
        for _ in range(chance.randrange(3)):
            rig.step()
        if rig.waiting_queue and chance.random() < 0.15:
            rig.abort(chance.choice(rig.waiting_queue))
        if chance.random() < 0.05:
            rig.flush()
        if turn % 100 == 50:
            sidecar.kill()
        elif turn % 100 == 60:
            sidecar.start()
            eventually(lambda: is_attached(rig))
    rig.run()
    assert rig.total("hit_tokens") > 0
    rig.until(lambda: sidecar["pins"] == 0)
