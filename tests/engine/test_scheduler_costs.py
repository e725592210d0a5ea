"""A hit is loaded only when that is sooner. All times here are the rig's made-up ones."""

import pytest

import kvring
from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, continuation, prompt
from kvring.connector.costs import Costs

LONG = {"blocks": 400, "max_model_len": 8192, "max_num_batched_tokens": 8192}
# As a GPU has them: a step costs as much as 200 tokens.
GPU = LONG | {"as_on_a_gpu": True, "step_seconds": 0.01, "token_seconds": 0.00005}
NO_CACHE = {"transfer": {"kv_role": "kv_producer"}}
TEXT = prompt("a", 100 * BLOCK + 9)


def warmed(rig):
    for length in (20, 100, 500, 3000):
        rig.ask(prompt(("warm", id(rig), length), length))
    return rig


def first_token(rig, text, busy=False):
    other = rig.add(prompt("other", 9), count=3000) if busy else None
    rig.run(lambda: not other or other.num_output_tokens > 12)
    request = rig.add(text, count=1)
    result = rig.first_token(request)
    assert list(request.output_token_ids) == continuation(text, 1)
    if other:
        rig.abort(other)
    rig.run()
    return result


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_hit_in_ram_waits_only_until_its_load_can_be_reported(sidecar, rigs, as_on_a_gpu, busy):
    rigs(sidecar, **LONG).ask(TEXT)
    options = GPU | {"as_on_a_gpu": as_on_a_gpu, "step_seconds": 0.1, "token_seconds": 0.001}
    rig = warmed(rigs(sidecar, **options))
    miss, _ = first_token(rig, prompt("b", len(TEXT)), busy)
    hits = {first_token(rig, TEXT, busy)[0] for _ in range(5)}
    assert hits == {miss + rig.config.max_concurrent_batches}
    assert rig.count("hit_tokens") == {"ram": 5 * 100 * BLOCK}


@pytest.mark.parametrize("busy", [False, True])
def test_no_length_of_hit_is_later_than_computing_and_what_is_declined_is_counted(
    sidecar, rigs, busy
):
    rigs(sidecar, **LONG).ask(TEXT)
    rig, plain = warmed(rigs(sidecar, **GPU)), rigs(sidecar, **GPU | NO_CACHE)
    steps, lengths = {}, (1, 2, 4, 8, 16, 32, 64, 100)
    for blocks in lengths:
        text = TEXT[: blocks * BLOCK + 1]
        computed, cached = first_token(plain, text, busy), first_token(rig, text, busy)
        steps[blocks] = cached[0] - computed[0]
        assert cached[1] <= 1.05 * computed[1], blocks
    assert (steps[1], steps[100] > 0) == (0, True)
    hit, declined = rig.count("hit_tokens")["ram"], rig.count("declined_tokens")["ram"]
    assert (hit + declined, declined >= BLOCK) == (sum(lengths) * BLOCK, True)


def test_always_load_takes_even_a_hit_that_does_not_pay(sidecar, rigs):
    rig = warmed(rigs(sidecar, **GPU, settings={"always_load": True}))
    assert [rig.ask(TEXT[: BLOCK + 1]) for _ in range(2)] == [0, BLOCK]


def test_an_engine_that_has_computed_next_to_nothing_takes_a_long_hit(sidecar, rigs):
    rigs(sidecar, **LONG).ask(TEXT)
    rig = rigs(sidecar, **GPU)
    assert [rig.ask(TEXT) for _ in range(4)] == [100 * BLOCK] * 4


def test_loads_that_turn_out_slow_are_declined_and_tried_again_later(sidecar, rigs, monkeypatch):
    rig, end = warmed(rigs(sidecar, **GPU)), kvring.Load._end
    rig.ask(TEXT)
    with monkeypatch.context() as slow:
        slow.setattr(kvring.Load, "_end", lambda it, result: end(it, result) or slower(it))
        assert [rig.ask(TEXT) for _ in range(4)] == [100 * BLOCK] * 2 + [0] * 2
    rig.clock.seconds += 61
    assert rig.ask(TEXT) == 100 * BLOCK


def test_the_noise_in_large_loads_does_not_pass_for_the_delay_of_a_small_one():
    costs = Costs(steps_at_once=1)
    for blocks, seconds in [(16, 0.012), (32, 0.014), (64, 0.016)]:
        costs.loaded(blocks, seconds)
    assert costs.copy(32) == pytest.approx(0.014, rel=0.1)
    assert costs.copy(1) < 0.001


def slower(operation):
    operation.seconds += 1


@pytest.mark.parametrize("busy", [False, True])
def test_a_disk_that_gives_nothing_costs_next_to_nothing_and_the_part_in_ram_is_used(
    ssd, rigs, estimates, busy
):
    estimates.seconds = 0.001  # the sidecar has yet to notice
    options = GPU | {"step_seconds": 0.1, "token_seconds": 0.0005}
    rig, plain = warmed(rigs(ssd, **options)), rigs(ssd, **options | NO_CACHE)
    other = prompt("b", len(TEXT))
    _, computed = first_token(plain, TEXT, busy)
    rig.ask(other)
    ssd.ctl("evict")
    plain.ask(other[: 60 * BLOCK + 1])
    with ssd.stuck("ssd"):
        # A busy engine can look at the reads again only after a step.
        assert first_token(rig, TEXT, busy)[1] <= 1.03 * computed + busy * rig.step_seconds
        assert first_token(rig, other, busy)[1] < 0.7 * computed
    assert rig.count("hit_tokens") == {"ram": 60 * BLOCK}
    assert rig.count("declined_tokens") == {"late": (100 + 40) * BLOCK}
    eventually(lambda: ssd["leases"] == 0)


def test_a_busy_engine_waits_a_step_for_a_disk_that_is_worth_it(ssd, rigs, prefetches):
    rig = warmed(rigs(ssd, **GPU | {"step_seconds": 0.1, "token_seconds": 0.0005}))
    rig.ask(TEXT)
    other = rig.add(prompt("other", 9), count=3000)
    rig.run(lambda: other.num_output_tokens > 12)
    ssd.ctl("evict")
    with ssd.stuck("ssd"):
        request = rig.add(TEXT, count=1)
        rig.run(lambda: prefetches)
    prefetches[0][0].wait()
    rig.run(request.is_finished)
    rig.abort(other)
    assert (rig.count("hit_tokens"), rig.count("declined_tokens")) == ({"ssd": 100 * BLOCK}, {})


@pytest.mark.parametrize("estimate", ["holds", "worsens"])
def test_a_request_waits_as_long_as_the_estimate_says_unless_a_new_one_is_too_slow(
    ssd, rigs, prefetches, estimates, estimate
):
    rig = warmed(rigs(ssd, **GPU | {"token_seconds": 0.0002}))
    rig.ask(TEXT)
    ssd.ctl("evict")
    estimates.seconds = 0.04
    with ssd.stuck("ssd"):
        request = rig.add(TEXT, count=1)
        rig.run(lambda: prefetches)
        began = rig.clock()
        estimates.seconds = 0.04 if estimate == "holds" else 60
        rig.run(lambda: request.num_computed_tokens)
        assert rig.clock() - began == pytest.approx(
            0.06 if estimate == "holds" else 0.013, abs=0.01
        )
    rig.run()
    assert rig.count("declined_tokens") == {"late": 100 * BLOCK}


def test_a_hit_that_would_take_longer_to_read_than_to_compute_is_not_read(ssd, rigs, slow_reads):
    rig = warmed(rigs(ssd, **GPU))
    rig.ask(TEXT)
    ssd.ctl("evict")
    assert (rig.ask(TEXT), ssd.ring()["read_records"]) == (0, 0)
    assert rig.count("declined_tokens") == {"ssd": 100 * BLOCK}
    assert rig.ask(TEXT) == 100 * BLOCK, "it was saved again"


def test_the_sidecar_counts_each_request_once_and_knows_why_it_missed(ssd, rigs, slow_reads):
    rig = rigs(ssd)
    assert [rig.ask(TEXT[: blocks * BLOCK + 1]) for blocks in (3, 5)] == [0, 3 * BLOCK]
    ssd.ctl("evict")
    assert rig.ask(TEXT[: 4 * BLOCK + 1]) == 0
    (why,) = ssd.ctl("why")
    causes = {row["cause"]: row["keys"] for row in why["misses"] if row["keys"]}
    assert (ssd["lookups"], causes) == (3, {"never_saved": 3 + 2, "deadline": 4})


@pytest.mark.parametrize(("cap", "waited"), [(None, 0.064), ("20ms", 0.02)])
def test_the_setting_caps_the_wait_for_reads(ssd, rigs, cap, waited):
    options = GPU | {"token_seconds": 0.001, "settings": {"lookup_timeout": cap}}
    rig = warmed(rigs(ssd, **options))
    rig.ask(TEXT)
    ssd.ctl("evict")
    with ssd.stuck("ssd"):
        request, began = rig.add(TEXT, count=1), rig.clock()
        rig.run(lambda: request.num_computed_tokens)
        assert rig.clock() - began == pytest.approx(waited, abs=0.01)


def test_a_frozen_sidecar_costs_a_request_a_small_share_of_its_time(sidecar, rigs):
    rig = warmed(rigs(sidecar, **GPU))
    _, computed = first_token(rig, prompt("b", len(TEXT)))
    with sidecar.frozen():
        assert rig.first_token(rig.add(TEXT, count=1))[1] <= 1.15 * computed
