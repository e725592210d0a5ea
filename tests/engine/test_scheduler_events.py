"""Aborts, preemptions, answers and failures in every order, against vLLM's real scheduler."""

import itertools

import pytest
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.request import RequestStatus

import kvring
from harness.sidecar import eventually
from harness.vllm_rig import ATTENTION, BLOCK, FULL, continuation, layers, prompt

TEXT = prompt("a", 5 * BLOCK + 9)
WINDOW = kv.SlidingWindowSpec(**ATTENTION, sliding_window=BLOCK + 5)
EVENTS = ("answer", "load ends", "save ends", "preempt", "abort")
LAYER_BY_LAYER = {"settings": {"layer_by_layer": True}}


def steps(rig, count=2):
    for _ in range(count):
        rig.step()


def is_right(request):
    said = list(request.output_token_ids)
    return said == request.whole_text[request.num_prompt_tokens :][: len(said)]


def overwrite_free_blocks(rig):
    """As other requests would, at any moment."""
    for rank in rig.ranks:
        for pages in rank.pages.values():
            pages[[block.block_id for block in rig.pool.blocks if block.ref_cnt == 0]] = 0x55


def play(rig, copies, text, events, load_fails):
    def answer():
        copies.release("probe"), copies.release("lookup")
        rig.run(lambda: is_answered(request))

    request = rig.add(text, count=12)
    copies.hold("probe", "lookup", "load", "save")
    actions = {
        "answer": answer,
        "load ends": lambda: copies.fail("load") if load_fails else copies.release("load"),
        "save ends": lambda: copies.release("save", count=99),
        "preempt": lambda: rig.preempt(request),
        "abort": lambda: rig.abort(request),
    }
    if load_fails:  # so half of the orders begin with the probe unanswered, and half the lookup
        copies.release("probe")
    steps(rig, 1)
    for event in events:
        actions[event]()
        overwrite_free_blocks(rig)
        steps(rig)
    for kind in ("probe", "lookup", "load", "save"):
        overwrite_free_blocks(rig)
        copies.release(kind)
    free = [block.block_id for block in rig.pool.blocks if block.ref_cnt == 0]
    assert all((pages[free] == 0x55).all() for r in rig.ranks for pages in r.pages.values())
    rig.run()
    return request


def is_answered(request):
    return request.status != RequestStatus.WAITING


@pytest.mark.parametrize("load_fails", [False, True])
@pytest.mark.parametrize(
    ("specs", "options"),
    [
        (layers(FULL), {}),
        (layers(FULL, WINDOW), {"as_on_a_gpu": True, "tensor_parallel_size": 2}),
    ],
    ids=["plain", "hybrid on two ranks, as on a GPU"],
)
def test_every_order_of_events_gives_right_tokens_and_frees_each_block_once(
    sidecar, rigs, copies, specs, options, load_fails
):
    rig = rigs(sidecar, specs, blocks=64, **options)
    orders = [*itertools.permutations(EVENTS), *itertools.permutations(EVENTS[:-1])]
    for number, events in enumerate(orders):
        text = prompt(number, len(TEXT))
        rig.ask(text[: 2 * BLOCK + 1], count=1)
        request = play(rig, copies, text, events, load_fails)
        assert is_right(request), events
        assert "abort" in events or request.num_output_tokens == 12
        rig.assert_all_blocks_are_free()
        assert rig.ask(text, count=1) >= 2 * BLOCK, "and all that was saved is right"
    eventually(lambda: sidecar["pins"] == sidecar["leases"] == 0)


def test_a_preempted_request_resumes_with_new_blocks_from_the_cache(sidecar, rigs):
    rig = rigs(sidecar, blocks=9)
    first, second = rig.add(prompt(1, 3 * BLOCK), count=40), rig.add(prompt(2, 3 * BLOCK), count=40)
    rig.run()
    assert (first.num_preemptions, second.num_preemptions) == (0, 1)
    assert [is_right(request) for request in (first, second)] == [True, True]
    assert sidecar["loaded_blocks"] >= 3


def test_a_failed_load_is_recomputed_once_and_not_tried_again(sidecar, rigs, copies, said):
    rig = rigs(sidecar)
    rig.ask(TEXT)
    copies.hold("load")
    request = rig.add(TEXT, count=8)
    rig.run(lambda: copies.waiting["load"])
    copies.fail("load")
    rig.run(lambda: request.num_output_tokens > 1)
    rig.preempt(request)
    rig.run()
    assert (is_right(request), request.num_output_tokens, copies.waiting["load"]) == (True, 8, [])
    assert len(said) == 1
    copies.release("load")
    assert rig.ask(TEXT) == 5 * BLOCK


@pytest.mark.parametrize("fails", [False, True])
def test_ranks_reach_one_verdict_and_only_when_the_slowest_has_reported(
    sidecar, rigs, copies, fails
):
    rig = rigs(sidecar, tensor_parallel_size=2)
    rig.ask(TEXT)
    copies.hold("load")
    request, computed = rig.add(TEXT), rig.computed_tokens
    rig.run(lambda: copies.waiting["load"])
    (copies.fail if fails else copies.release)("load", count=1)
    steps(rig, 5)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    copies.release("load")
    rig.run()
    assert is_right(request)
    assert rig.computed_tokens - computed == len(TEXT) + 3 - (0 if fails else 5 * BLOCK)


def test_blocks_stay_held_until_the_slowest_rank_has_saved(sidecar, rigs, copies):
    rig = rigs(sidecar, tensor_parallel_size=2)
    copies.hold("save")
    request = rig.add(TEXT, count=1)
    rig.run(request.is_finished)
    copies.release("save", count=1)
    steps(rig)
    assert rig.pool.get_num_free_blocks() == 63 - 5
    copies.release("save")


def test_a_request_that_is_asked_about_with_other_keys_lets_the_old_answer_go(
    sidecar, rigs, copies
):
    rig = rigs(sidecar, enable_prefix_caching=True)
    rigs(sidecar).ask(TEXT)
    rig.ask(TEXT[: 2 * BLOCK + 1])
    copies.hold("lookup")
    request = rig.add(TEXT)
    steps(rig)
    eventually(lambda: sidecar["pins"] == 3)
    assert rig.scheduler.reset_prefix_cache()
    steps(rig)
    eventually(lambda: (sidecar["leases"], sidecar["pins"]) == (1, 5))
    computed = rig.computed_tokens
    copies.release("lookup")
    rig.run()
    assert is_right(request)
    assert rig.computed_tokens - computed == len(TEXT) + 3 - 5 * BLOCK


def test_an_answer_to_a_longer_question_is_cut_to_the_present_one(sidecar, rigs, copies):
    rig = rigs(sidecar)
    rig.ask(TEXT)
    copies.hold("lookup")
    request = rig.add(TEXT)
    steps(rig)
    copies.release("lookup")
    match = rig.scheduler.connector.get_num_new_matched_tokens
    assert eventually(lambda: match(request, 2 * BLOCK)[0]) == 3 * BLOCK
    assert match(request, 5 * BLOCK)[0] == 0
    eventually(lambda: sidecar["pins"] == 0)
    rig.run()
    assert is_right(request)


def test_a_slow_lookup_holds_up_no_other_request(ssd, rigs, prefetches):
    rig = rigs(ssd, settings={"lookup_timeout": "30s", "always_load": True})
    rig.ask(TEXT)
    ssd.ctl("evict")
    with ssd.stuck("ssd"):
        slow, quick = rig.add(TEXT), rig.add(prompt("b", 60))
        rig.run(quick.is_finished)
        assert slow.status == RequestStatus.WAITING
    prefetches[0][0].wait()
    rig.run()
    assert (is_right(slow), ssd["ssd_hit_blocks"]) == (True, 5)


def test_a_long_queue_is_not_all_probed_at_once(sidecar, rigs, copies, monkeypatch):
    rig, probe, probes = rigs(sidecar, blocks=256, max_num_seqs=128), kvring.Cache.probe, []
    monkeypatch.setattr(kvring.Cache, "probe", lambda *a, **k: probes.append(1) or probe(*a, **k))
    copies.hold("probe")
    requests = [rig.add(prompt(number, 40), count=1) for number in range(100)]
    steps(rig)
    assert len(probes) == 32
    copies.release("probe")
    rig.run()
    assert all(request.is_finished() and is_right(request) for request in requests)
    assert sidecar["lookups"] == 100


def test_an_engine_that_is_out_of_blocks_does_not_wait_for_ever_for_a_save(sidecar, rigs, copies):
    rig = rigs(sidecar, blocks=9)
    copies.hold("save")
    first, second = rig.add(prompt(1, BLOCK), count=5 * BLOCK), rig.add(prompt(2, 20), count=100)
    rig.run(lambda: second.num_preemptions)
    copies.release("save")
    rig.run()
    assert [is_right(request) for request in (first, second)] == [True, True]


# ---- Layer by layer ----


def test_a_load_within_its_step_is_waited_for_layer_by_layer(sidecar, rigs, said, monkeypatch):
    rig, waits = rigs(sidecar, layers(FULL, FULL, FULL), **LAYER_BY_LAYER), []
    wait_layers = kvring.Load.wait_layers
    monkeypatch.setattr(
        kvring.Load, "wait_layers", lambda it, n: waits.append(n) or wait_layers(it, n)
    )
    assert [rig.ask(TEXT), rig.ask(TEXT), waits, said] == [0, 5 * BLOCK, [1, 2, 3], []]


def test_a_layer_that_never_waits_is_loaded_before_the_step(sidecar, rigs, monkeypatch):
    rig = rigs(sidecar, {"model.indexer": FULL, **layers(FULL)}, **LAYER_BY_LAYER)
    monkeypatch.setattr(kvring.Load, "wait_layers", None)
    assert [rig.ask(TEXT), rig.ask(TEXT)] == [0, 5 * BLOCK]


@pytest.mark.parametrize("aborts", [False, True])
def test_a_step_whose_load_failed_spoils_neither_the_cache_nor_a_request_beside_it(
    sidecar, rigs, copies, aborts
):
    rigs(sidecar).ask(TEXT[: 2 * BLOCK + 1])
    rig = rigs(sidecar, enable_prefix_caching=True, **LAYER_BY_LAYER)
    rig.ask(prompt("so that the layers are known", 9))
    copies.hold("load")  # so it times out
    first, beside = rig.add(TEXT), rig.add(TEXT + prompt("b", 40))
    rig.run(lambda: copies.waiting["load"])
    copies.held.clear()
    if aborts:
        rig.abort(first)
    rig.run()
    assert [is_right(first), is_right(beside), beside.num_output_tokens] == [True, True, 4]
    assert rigs(sidecar).ask(TEXT) == 5 * BLOCK


@pytest.mark.parametrize(
    ("specs", "options", "reason"),
    [
        (layers(FULL), {"async_scheduling": True}, "--no-async-scheduling"),
        (layers(FULL), {"as_on_a_gpu": True}, "VLLM_USE_V2_MODEL_RUNNER=0"),
        (layers(FULL, WINDOW), {}, "only full attention"),
    ],
)
def test_where_a_step_could_not_be_taken_back_loads_stay_in_the_background(
    sidecar, rigs, said, specs, options, reason
):
    rig = rigs(sidecar, specs, **options, **LAYER_BY_LAYER)
    assert [rig.ask(TEXT), rig.ask(TEXT), len(said), reason in said[0]] == [0, 5 * BLOCK, 1, True]


def test_a_rank_whose_own_load_worked_saves_nothing_of_a_step_that_failed_on_another(
    sidecar, rigs, monkeypatch
):
    rigs(sidecar, tensor_parallel_size=2).ask(TEXT[: 2 * BLOCK + 1])
    rig = rigs(sidecar, tensor_parallel_size=2, **LAYER_BY_LAYER)
    load, first_rank = kvring.Cache.load, rig.ranks[0].connector._worker._cache

    def load_but_on_the_first_rank(cache, token, *arguments, **options):
        return load(
            cache,
            token._replace(boot_id=1) if cache is first_rank else token,
            *arguments,
            **options,
        )

    monkeypatch.setattr(kvring.Cache, "load", load_but_on_the_first_rank)
    rig.ask(TEXT)
    assert rigs(sidecar, tensor_parallel_size=2).ask(TEXT) == 5 * BLOCK


# ---- Roles ----


def test_one_engine_prefills_and_another_decodes_from_its_blocks(sidecar, rigs, copies):
    producer = rigs(sidecar, transfer={"kv_role": "kv_producer"})
    consumer = rigs(sidecar, transfer={"kv_role": "kv_consumer"}, settings={"lookup_timeout": 30})
    copies.hold("save")
    prefill = producer.add(TEXT, count=1)
    producer.run(prefill.is_finished)
    decode = consumer.add(TEXT, 40, transfer_params=producer.transfer_params[prefill.request_id])
    steps(consumer, 5)
    assert decode.status == RequestStatus.WAITING, "the answer has overtaken the save"
    copies.release("save")
    consumer.run()
    assert list(decode.output_token_ids) == continuation(TEXT, 40)
    assert (consumer.computed_tokens, sidecar["blocks"]) == (9 + 39, 5)
    assert producer.ask(TEXT) == 0


def test_saves_that_never_come_cost_only_the_lookup_timeout(sidecar, rigs):
    rig = rigs(sidecar, settings={"lookup_timeout": 0.2}, token_seconds=0)
    assert rig.ask(TEXT, transfer_params={"kvring_saved_tokens": 5 * BLOCK}) == 0
    assert 0.2 <= rig.clock() < 0.25
