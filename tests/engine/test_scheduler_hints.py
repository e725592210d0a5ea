"""A request's hints, and why its answer ended."""

import pytest
import tokenizers
import torch
import transformers
from vllm.v1 import kv_cache_interface as kv

import kvring
from harness import release
from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, FULL, continuation, layers, prompt

TEXT = prompt("a", 5 * BLOCK + 9)
NEXT_TURN = TEXT + prompt("b", 2 * BLOCK)
HIT = 5 * BLOCK
KEEP = {"kvring_keep": 600}


@pytest.fixture
def sent(monkeypatch):
    """Each hint's number of keys, and what it says."""
    made, hint = [], kvring.Cache.hint

    def record(cache, keys, **says):
        made.append((len(keys), {name: value for name, value in says.items() if value}))
        return hint(cache, keys, **says)

    monkeypatch.setattr(kvring.Cache, "hint", record)
    return made


def with_tokenizer(folder, marker):
    """The options of an engine in whose vocabulary `marker` is <tool_call>."""
    words = {"<tool_call>" if token == marker else f"word{token}": token for token in range(1000)}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=model).save_pretrained(folder / "words")
    return {"tokenizer": str(folder / "words"), "skip_tokenizer_init": False}


def await_kept(sidecar, keeps, blocks):
    eventually(lambda: (sidecar["keeps"], sidecar["kept_blocks"]) == (keeps, blocks))


@pytest.mark.parametrize(
    ("tokens", "blocks"), [(0, 0), (BLOCK - 1, 0), (2 * BLOCK + 5, 2), (2**64 - 1, 5)]
)
def test_a_request_loads_and_saves_only_so_many_tokens(sidecar, rigs, said, tokens, blocks):
    rig = rigs(sidecar)
    rig.ask(TEXT, transfer_params={"max_offload_tokens": tokens})
    assert (sidecar["blocks"], rig.ask(TEXT)) == (blocks, blocks * BLOCK)
    assert rig.ask(TEXT, transfer_params={"max_load_tokens": tokens}) == blocks * BLOCK
    assert rig.ask(TEXT, transfer_params={"max_offload_tokens": tokens}) == HIT
    assert said == []


def test_the_limit_on_loads_counts_from_what_the_engine_has_itself(sidecar, rigs):
    rigs(sidecar).ask(TEXT)
    rig = rigs(sidecar, enable_prefix_caching=True)
    assert rig.ask(TEXT[: 2 * BLOCK + 1], transfer_params={"max_load_tokens": 0}) == 0
    assert rig.ask(TEXT, transfer_params={"max_load_tokens": BLOCK}) == 3 * BLOCK


def test_a_request_that_may_not_load_reads_nothing_ahead(ssd, rigs, prefetches):
    rig = rigs(ssd, max_num_seqs=1)
    rig.ask(TEXT)
    ssd.ctl("evict")
    rig.add(prompt("ahead", 9), count=20)
    rig.ask(TEXT, transfer_params={"max_load_tokens": 0})
    assert (prefetches, rig.count("hit_tokens")) == ([], {})


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_keep_follows_its_conversation_until_that_is_over(sidecar, rigs, said, as_on_a_gpu):
    rig = rigs(sidecar, as_on_a_gpu=as_on_a_gpu)
    rig.ask(prompt("c", 2 * BLOCK + 1), transfer_params=KEEP | {"kvring_keep_tokens": BLOCK + 3})
    await_kept(sidecar, 1, 1)
    rig.ask(TEXT, count=1, transfer_params=KEEP)
    await_kept(sidecar, 2, 6)
    rig.ask(NEXT_TURN, count=BLOCK, transfer_params={"kvring_keep": "600"})
    await_kept(sidecar, 2, 8)
    rig.ask(NEXT_TURN + prompt("d", BLOCK), transfer_params={"kvring_over": True})
    await_kept(sidecar, 1, 1)
    assert said == []


def test_a_prompt_is_kept_while_its_answer_is_still_being_made(sidecar, rigs):
    rig = rigs(sidecar)
    request = rig.add(TEXT, count=300, transfer_params=KEEP)
    rig.run(lambda: sidecar["kept_blocks"] == 5)
    assert not request.is_finished()


def test_a_hint_waits_for_its_requests_saves_and_nothing_waits_for_it(sidecar, rigs, copies, sent):
    rig = rigs(sidecar)
    copies.hold("save")
    request = rig.add(TEXT, count=1, transfer_params=KEEP | {"kvring_soon": "true"})
    rig.run(request.is_finished)
    for _ in range(5):
        rig.step()
    assert sent == []
    copies.release("save")
    rig.run()
    assert sent == [(5, {"keep": 600, "rolling": True}), (5, {"soon": True})]
    await_kept(sidecar, 1, 5)


def test_hints_are_dropped_while_too_many_are_unanswered(sidecar, rigs, sent, said):
    rig = rigs(sidecar)
    says = {"max_load_tokens": 0, "max_offload_tokens": 0, "kvring_soon": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kvring.Hint, "done", lambda _: False)
        for number in range(140):
            rig.add(prompt(number, BLOCK + 1), count=1, transfer_params=says)
        rig.run()
    assert (len(sent), said) == (128, ["kvring: a hint is dropped: too many wait for the sidecar"])
    eventually(lambda: sidecar["hints"] == 128)
    rig.ask(TEXT, transfer_params=says)
    assert len(sent) == 129


def test_an_aborted_request_still_says_that_its_conversation_is_over(sidecar, rigs):
    rig = rigs(sidecar)
    rig.ask(TEXT, transfer_params=KEEP)
    await_kept(sidecar, 1, 5)
    request = rig.add(NEXT_TURN, count=50, transfer_params={"kvring_over": True})
    rig.step()
    rig.abort(request)
    rig.run()
    await_kept(sidecar, 0, 0)


def test_kv_hints_carry_the_same_names(sidecar, rigs, said):
    protocol = pytest.importorskip("vllm.v1.kv_hints")
    actions = [
        protocol.KvHintAction("1", "another.connector", "1", {"max_offload_tokens": 0}),
        protocol.KvHintAction("2", "kvring.hint", "1", KEEP | {"max_offload_tokens": 3 * BLOCK}),
        protocol.KvHintAction("3", "kvring.hint", "2", {"max_offload_tokens": 0}),
    ]
    hints = protocol.KvHintsEnvelope("1", "message", actions)
    rigs(sidecar).ask(TEXT, kv_hints=hints, transfer_params={"max_offload_tokens": BLOCK})
    await_kept(sidecar, 1, 3)
    assert len(said) == 1
    assert "must be of version '1'" in said[0]


@pytest.mark.parametrize(
    ("marker", "stops", "ended"),
    [
        ("in the answer", True, "tool_call"),
        ("in the prompt", True, "end_of_turn"),
        ("in the answer", False, None),
        ("not in the vocabulary", True, None),
    ],
)
def test_why_an_answer_ended_is_passed_on_if_it_can_be_told(
    sidecar, rigs, sent, folder, marker, stops, ended
):
    answer = continuation(TEXT, 4)
    tokens = {"in the answer": answer[1], "in the prompt": min(set(TEXT) - set(answer))}
    rigs(sidecar, **with_tokenizer(folder, tokens.get(marker))).ask(TEXT, stops=stops)
    assert sent == ([(5, {"ended": ended})] if ended else [])
    eventually(lambda: sidecar["hints"] == len(sent))


@pytest.mark.parametrize(
    "params",
    [
        {"max_load_tokens": -1},
        {"max_load_tokens": "0"},
        {"max_offload_tokens": False},
        {"max_offload_tokens": 1.5},
        {"kvring_keep": "1h"},
        {"kvring_keep": float("nan")},
        {"kvring_keep": -1},
        {"kvring_keep": [600]},
        {"kvring_keep_tokens": BLOCK},
        {"kvring_keep_tokens": "all"} | KEEP,
        {"kvring_over": {"really": True}},
        {"kvring_soon": "maybe"},
        {"kvring_kep": 600},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_wrong_hint_is_ignored_and_named_once_a_minute(sidecar, rigs, said, sent, params):
    rig = rigs(sidecar)
    assert [rig.ask(TEXT, transfer_params=params) for _ in range(2)] == [0, HIT]
    assert (len(said), sent) == (1, [])
    assert next(iter(params)) in said[0]
    rig.clock.seconds += 60
    rig.ask(TEXT, transfer_params=params)
    assert len(said) == 2


def test_over_gives_way_to_a_hint_that_contradicts_it(sidecar, rigs, said, sent):
    rigs(sidecar).ask(TEXT, transfer_params={"kvring_over": True, "kvring_soon": True})
    assert (sent, len(said)) == ([(5, {"soon": True})], 1)


@pytest.mark.parametrize("params", ["text", [1], 7])
def test_params_that_are_no_object_are_taken_for_none(sidecar, rigs, said, params):
    rig = rigs(sidecar)
    assert [rig.ask(TEXT, transfer_params=params) for _ in range(2)] == [0, HIT]
    assert ["must be an object" in warning for warning in said] == [True]


def test_a_keep_beyond_the_budget_is_reported(sidecars, rigs, said):
    sidecar = sidecars("--tenant-keep", "default=8KiB")
    rig = rigs(sidecar)
    rig.ask(TEXT, transfer_params=KEEP)
    await_kept(sidecar, 1, 2)
    rig.run(lambda: said)
    assert f"keeps {2 * BLOCK} of {HIT} tokens" in said[0]


def test_a_mamba_state_is_kept_with_its_prompt_and_not_saved_beyond_the_limit(sidecar, rigs):
    state = kv.MambaSpec(
        block_size=BLOCK,
        shapes=((64,),),
        dtypes=(torch.float16,),
        page_size_padded=FULL.page_size_bytes,
        mamba_cache_mode="align",
    )

    def align(config):
        config.cache_config.mamba_cache_mode = "align"
        config.cache_config.mamba_block_size = BLOCK

    rig = rigs(sidecar, layers(FULL, state), enable_prefix_caching=True, adjust=align)
    rig.ask(prompt("c", len(TEXT)), transfer_params={"max_offload_tokens": 2 * BLOCK})
    assert sidecar["blocks"] == 2
    rig.ask(TEXT, transfer_params=KEEP)
    await_kept(sidecar, 1, 6)


def test_with_a_sidecar_of_the_first_release_limits_hold_and_the_rest_does_nothing(
    sidecars, rigs, said, folder
):
    rig = rigs(sidecars(build=release.built()), **with_tokenizer(folder, 0))
    rig.ask(TEXT, stops=True, transfer_params={"max_offload_tokens": BLOCK, "kvring_over": True})
    assert said == []
    assert [rig.ask(TEXT, transfer_params=KEEP), rig.ask(TEXT)] == [BLOCK, HIT]
    assert len(said) == 1
    assert "upgrade kvringd" in said[0]
