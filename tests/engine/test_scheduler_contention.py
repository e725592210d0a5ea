"""Requests that want the same prefix, the same blocks or the same place in the batch."""

import pytest

from harness.vllm_rig import BLOCK, continuation, prompt

ROOMY = {"max_model_len": 16384, "max_num_batched_tokens": 16384, "max_num_seqs": 64}
NO_CACHE = {"transfer": {"kv_role": "kv_producer"}}
WAITS = {"settings": {"always_load": True, "lookup_timeout": 30}}
runners = pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["V1", "V2, asynchronous"])


def are_right(requests):
    return all(
        list(one.output_token_ids) == continuation(one.prompt_token_ids, one.max_tokens)
        for one in requests
    )


@runners
@pytest.mark.parametrize("load_fails", [False, True])
def test_requests_that_arrive_together_load_their_preamble_once(
    sidecar, rigs, copies, as_on_a_gpu, load_fails
):
    preamble = prompt("preamble", 100 * BLOCK)
    rigs(sidecar, blocks=128, **ROOMY).ask([*preamble, 2], count=1)
    rig = rigs(sidecar, blocks=4000, enable_prefix_caching=True, as_on_a_gpu=as_on_a_gpu, **ROOMY)
    requests = [rig.add(preamble + prompt(number, 20), count=2) for number in range(32)]
    if load_fails:
        copies.hold("load")
        rig.run(lambda: copies.waiting["load"])
        copies.fail("load")
        copies.release("load")
    rig.run()
    assert are_right(requests)
    assert sidecar["loaded_blocks"] == (0 if load_fails else 100)
    assert rig.computed_tokens == 32 * 21 + load_fails * len(preamble)


def test_a_request_soon_stops_waiting_for_anothers_stuck_load(sidecar, rigs, copies):
    text = prompt("a", 5 * BLOCK + 9)
    rig = rigs(sidecar, enable_prefix_caching=True)
    rig.ask(text)
    assert rig.scheduler.reset_prefix_cache()
    copies.hold("load")
    stuck = rig.add(text)
    rig.run(lambda: copies.waiting["load"])
    copies.held.clear()
    assert rig.first_token(rig.add(text))[1] < 0.5 * len(text) * rig.token_seconds
    copies.release("load")
    rig.run()
    assert are_right([stuck])


def seconds_until_it_starts(rig, text):
    """Short requests keep a third of the blocks busy, and 2.5 more arrive each second."""
    began, arrivals, large = rig.clock(), 0, None
    while not (large and large.num_output_tokens):
        assert rig.clock() - began < 45, "it starves"
        while arrivals < 2.5 * (rig.clock() - began) + 1:
            arrivals += 1
            rig.add(prompt((id(rig), arrivals), 12 * BLOCK), count=40)
        if large is None and arrivals > 12:
            large, asked = rig.add(text, count=1), rig.clock()
        rig.step()
    seconds = rig.clock() - asked
    rig.run()
    assert are_right([large])
    return seconds


@pytest.mark.parametrize(
    ("as_on_a_gpu", "cached_blocks"), [(False, 100), (True, 0), (True, 100), (True, 319)]
)
def test_a_prompt_that_needs_most_blocks_starts_no_later_than_without_the_cache(
    sidecar, rigs, as_on_a_gpu, cached_blocks
):
    text = prompt("large", 320 * BLOCK - 5)
    options = ROOMY | {"blocks": 400, "step_seconds": 0.1, "token_seconds": 0.0002}
    options["as_on_a_gpu"] = as_on_a_gpu
    without = seconds_until_it_starts(rigs(sidecar, **options | NO_CACHE), prompt("b", len(text)))
    rigs(sidecar, **options).ask(text[: cached_blocks * BLOCK + 1], count=1)
    assert seconds_until_it_starts(rigs(sidecar, **options), text) <= 1.05 * without


@pytest.mark.parametrize("waits_for", ["probe", "lookup", "load"])
@pytest.mark.parametrize("scarce", [{"blocks": 12}, {"max_num_seqs": 1}])
def test_a_later_request_does_not_take_what_a_waiting_one_needs(
    sidecar, rigs, copies, scarce, waits_for
):
    text = prompt("a", 8 * BLOCK + 9)
    rig = rigs(sidecar, **scarce | WAITS)
    rig.ask(text[: 4 * BLOCK + 1])
    copies.hold(waits_for)
    first, later = rig.add(text), rig.add(prompt("b", 4 * BLOCK))
    for _ in range(5):
        rig.step()
    assert (first.num_output_tokens, later.num_computed_tokens) == (0, 0)
    copies.release(waits_for)
    rig.run(first.is_finished)
    assert later.num_output_tokens == 0


def test_a_long_prompt_does_not_get_ahead_of_a_hit_that_is_loading(sidecar, rigs):
    text = prompt("a", 5 * BLOCK + 9)
    rig = rigs(sidecar, blocks=128, max_model_len=4000, max_num_batched_tokens=256)
    rig.ask(text)
    hit = rig.add(text)
    rig.add(prompt("b", 3000))
    assert rig.first_token(hit)[1] < 257 * rig.token_seconds + 0.1


def test_a_deep_queue_is_not_walked_while_a_hit_loads(sidecar, rigs, copies, monkeypatch):
    text = prompt("a", 5 * BLOCK + 9)
    rig, asked = rigs(sidecar, blocks=1000, max_num_seqs=256), []
    rig.ask(text)
    match = rig.scheduler.connector.get_num_new_matched_tokens
    monkeypatch.setattr(
        rig.scheduler.connector,
        "get_num_new_matched_tokens",
        lambda *arguments: asked.append(1) or match(*arguments),
    )
    requests = [rig.add(text), *(rig.add(prompt(number, 20), count=1) for number in range(300))]
    rig.step()
    assert len(asked) < 70
    rig.run()
    assert are_right(requests)


@pytest.mark.parametrize("owner_has_ended", [False, True])
def test_an_engine_that_is_out_of_blocks_waits_only_for_a_save_that_will_free_one(
    sidecar, rigs, copies, owner_has_ended
):
    rig = rigs(sidecar)
    copies.hold("save")
    request = rig.add(prompt("a", 2 * BLOCK + 1), count=1 if owner_has_ended else 50)
    rig.run(lambda: request.num_output_tokens)
    assert copies.waiting["save"]
    assert rig.scheduler.connector.has_pending_block_frees() == owner_has_ended
    copies.release("save")


def test_saves_of_running_requests_add_no_step_when_blocks_run_out(sidecar, rigs, copies):
    def steps_until_a_preemption(**options):
        rig = rigs(sidecar, blocks=9, token_seconds=0.0001, **options)
        rig.add(prompt((id(rig), 1), 3 * BLOCK), 40)
        second = rig.add(prompt((id(rig), 2), 3 * BLOCK), 40)
        rig.run(lambda: second.num_computed_tokens)
        steps = rig.steps
        rig.run(lambda: second.num_preemptions)
        return rig.steps - steps

    copies.hold("save")
    without_saves = steps_until_a_preemption(transfer={"kv_role": "kv_consumer"})
    assert steps_until_a_preemption() == without_saves
    copies.release("save")
