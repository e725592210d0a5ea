"""A request that waits in vLLM's queue has its hit read meanwhile, and pins nothing."""

import pytest
from vllm.v1 import kv_cache_interface as kv

import kvring
from harness.sidecar import eventually
from harness.vllm_rig import ATTENTION, BLOCK, FULL, continuation, layers, prompt

TEXT = prompt("a", 8 * BLOCK + 9)
HYBRID = layers(FULL, kv.SlidingWindowSpec(**ATTENTION, sliding_window=BLOCK + 5))
# vLLM never asks the connector about a request that lacks a place, but does if it lacks blocks.
NO_PLACE, NO_BLOCKS = {"max_num_seqs": 1}, {"blocks": 12}


def on_ssd(sidecar, rig, *texts):
    for text in texts:
        rig.ask(text, count=1)
    sidecar.ctl("evict")


def occupy(rig):
    """It takes four blocks and a place until it is aborted."""
    request = rig.add(prompt("ahead", 3 * BLOCK + 1), count=200)
    rig.run(lambda: request.num_output_tokens > 1)
    rig.run(lambda: not rig.scheduler.connector.has_pending_push_work())
    return request


def settle(rig, prefetches, count):
    """Until so many have begun and ended, and the connector has had time to begin more."""
    rig.run(lambda: len(prefetches) >= count)
    for _ in range(4):
        for prefetch, _ in prefetches:
            prefetch.wait()
        rig.step()


def is_right(request):
    return list(request.output_token_ids) == continuation(request.prompt_token_ids, 1)


@pytest.mark.parametrize("scarce", [NO_PLACE, NO_BLOCKS], ids=["no place", "no blocks"])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_hit_too_slow_to_wait_for_is_read_in_the_queue_and_pinned_only_at_its_turn(
    ssd, rigs, prefetches, slow_reads, scarce, as_on_a_gpu
):
    rig = rigs(ssd, as_on_a_gpu=as_on_a_gpu, **scarce)
    on_ssd(ssd, rig, TEXT)
    ahead = occupy(rig)
    lookups, request = ssd["lookups"], rig.add(TEXT, count=1)
    settle(rig, prefetches, 1)
    assert (ssd.ring()["read_records"], ssd["leases"], ssd["lookups"]) == (8, 0, lookups)
    with ssd.stuck("ssd"):
        rig.abort(ahead)
        rig.run()
    assert (is_right(request), rig.count("hit_tokens")) == (True, {"ssd": 8 * BLOCK})
    assert (ssd["lookups"], len(prefetches)) == (lookups + 1, 1)


def test_a_hit_that_leaves_ram_during_a_long_wait_is_read_back(ssd, rigs, prefetches):
    rig = rigs(ssd, **NO_PLACE)
    rig.ask(TEXT, count=1)
    ahead = occupy(rig)
    rig.add(TEXT, count=1)
    rig.step()
    ssd.ask("flush"), rig.step(), ssd.ctl("evict")
    rig.clock.seconds += 3
    settle(rig, prefetches, 1)
    assert ssd.ring()["read_records"] == 8
    rig.abort(ahead)


def test_what_the_engine_has_itself_is_not_read(ssd, rigs, prefetches):
    rig = rigs(ssd, enable_prefix_caching=True, **NO_PLACE)
    rig.ask(TEXT[: 5 * BLOCK + 1], count=1)
    on_ssd(ssd, rigs(ssd), TEXT)
    ahead, request = occupy(rig), rig.add(TEXT, count=1)
    settle(rig, prefetches, 1)
    rig.abort(ahead)
    rig.run()
    assert (is_right(request), ssd.ring()["read_records"]) == (True, 3)


@pytest.mark.parametrize("leaves_by", ["abort", "admission"])
def test_a_request_that_leaves_the_queue_ends_its_prefetch(
    ssd, rigs, prefetches, slow_reads, leaves_by
):
    rig = rigs(ssd, **NO_PLACE)
    on_ssd(ssd, rig, TEXT)
    ahead = occupy(rig)
    with ssd.stuck("ssd"):
        request = rig.add(TEXT, count=1)
        rig.run(lambda: prefetches)
        [(prefetch, _)] = prefetches
        assert not prefetch.done()
        rig.abort(request if leaves_by == "abort" else ahead)
        rig.run(request.is_finished)
        assert prefetch.done()
        assert prefetch.error
    rig.abort(ahead)


def test_a_long_queue_is_read_ahead_only_as_far_as_the_engine_has_blocks(ssd, rigs, prefetches):
    rig, texts = rigs(ssd, blocks=28, **NO_PLACE), [prompt(n, len(TEXT)) for n in range(8)]
    on_ssd(ssd, rig, *texts)
    ahead = occupy(rig)
    requests = [rig.add(text, count=1) for text in texts]
    settle(rig, prefetches, 3)
    assert ssd.ring()["read_records"] == 3 * 8
    rig.abort(ahead)
    rig.run()
    assert (all(map(is_right, requests)), rig.count("hit_tokens")) == (True, {"ssd": 64 * BLOCK})


def test_it_reads_less_far_ahead_after_its_blocks_were_evicted(ssd, rigs, prefetches):
    rig, texts = rigs(ssd, blocks=34, **NO_PLACE), [prompt(n, len(TEXT)) for n in range(8)]
    on_ssd(ssd, rig, *texts)
    ahead = occupy(rig)
    first, *_ = [rig.add(text, count=50) for text in texts[:4]]
    settle(rig, prefetches, 4)
    ssd.ctl("evict")
    rig.abort(ahead)
    rig.run(lambda: first.num_output_tokens)
    prefetches.clear()
    rig.add(texts[4], count=1)  # with the three before it, it would have fitted
    for _ in range(5):
        rig.step()
    assert not prefetches


@pytest.mark.parametrize("specs", [layers(FULL), HYBRID], ids=["plain", "hybrid"])
@pytest.mark.parametrize("change", ["shrinks", "grows"])
def test_a_hit_that_changes_between_its_probe_and_its_pin_loads_what_was_pinned(
    sidecar, rigs, monkeypatch, said, specs, change
):
    rig, other = rigs(sidecar, specs), rigs(sidecar, specs, transfer={"kv_role": "kv_producer"})
    other.ask(TEXT[: 5 * BLOCK + 1], count=1)
    lookup = kvring.Cache.lookup

    def after_a_change(*arguments, **options):
        if change == "shrinks":
            sidecar.ctl("evict")
        other.ask(TEXT[: 2 * BLOCK + 1] if change == "shrinks" else TEXT, count=1)
        return lookup(*arguments, **options)

    monkeypatch.setattr(kvring.Cache, "lookup", after_a_change)
    assert rig.ask(TEXT) in ([2 * BLOCK] if change == "shrinks" else [5 * BLOCK, 8 * BLOCK])
    assert (sidecar["lookups"], rig.count("failed_loads"), said) == (1, {}, [])


def test_a_pin_that_came_too_late_is_let_go_if_the_room_has_gone(sidecar, rigs, copies):
    rig = rigs(sidecar, **NO_BLOCKS)
    rig.ask(TEXT, count=1)
    copies.hold("lookup")
    request = rig.add(TEXT, count=1)
    rig.run(lambda: sidecar["leases"])
    taken = rig.pool.get_new_blocks(8)
    copies.release("lookup")
    for _ in range(3):
        rig.step()
    eventually(lambda: sidecar["leases"] == 0)
    rig.pool.free_blocks(taken)
    rig.run()
    assert (is_right(request), rig.count("hit_tokens")) == (True, {"ram": 8 * BLOCK})


def test_blocks_that_were_saved_while_a_request_waited_are_found(sidecar, rigs):
    rig = rigs(sidecar, **NO_PLACE)
    requests = [rig.add(TEXT, count=40), rig.add(TEXT, count=1)]
    rig.run()
    assert (is_right(requests[1]), rig.count("hit_tokens")) == (True, {"ram": 8 * BLOCK})
