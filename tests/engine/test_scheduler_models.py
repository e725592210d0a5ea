"""Each kind of model, through vLLM's real scheduler and the tensors that vLLM makes for it."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.kv_cache_layout import KVCacheLayout

from harness.vllm_rig import ATTENTION, BLOCK, FULL, continuation, layers, prompt

TEXT = prompt("a", 7 * BLOCK + 9)
WINDOW = kv.SlidingWindowSpec(**ATTENTION, sliding_window=2 * BLOCK + 5)
CHUNKED = kv.ChunkedLocalAttentionSpec(**ATTENTION, attention_chunk_size=3 * BLOCK)
WIDE = dataclasses.replace(FULL, block_size=2 * BLOCK, num_kv_heads=1)
STATE = kv.MambaSpec(
    block_size=BLOCK,
    shapes=((3, 16), (4, 8, 8)),
    dtypes=(torch.float16, torch.float32),
    page_size_padded=FULL.page_size_bytes,
    mamba_cache_mode="align",
)
ALIGNED = {"enable_prefix_caching": True}
SHARED_BY_RANKS = {"max_tp_shards": 1} if hasattr(FULL, "max_tp_shards") else {}


def latent(size, dtype):
    return kv.MLAAttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=size, dtype=dtype, **SHARED_BY_RANKS
    )


def with_states(config):
    config.cache_config.mamba_cache_mode = "align"
    config.cache_config.mamba_block_size = BLOCK


def with_eagle(config):
    """Enough of a drafter's settings for the scheduler and the connector. Only an asynchronous
    scheduler gives it drafts to verify."""

    class Drafter(SimpleNamespace):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return (lambda: name.startswith("use_eagle")) if name.startswith("use") else None

    config.speculative_config = Drafter(
        method="eagle",
        num_speculative_tokens=1,
        max_num_new_slots_for_drafting=0,
        use_heterogeneous_vocab=False,
    )


MLA = {"model.layers.0.indexer": latent(16, torch.uint8), **layers(latent(40, torch.float16))}
FP8 = dataclasses.replace(FULL, dtype=torch.uint8)
DRAFTED = {**layers(FULL, FULL, FULL), "draft.layers.9.attn": FULL}
MODELS = {
    "plain": (layers(FULL, FULL), {}, 7),
    "fp8": (layers(FP8, FP8), {}, 7),
    "small kernel blocks": (layers(FULL, FULL), {"kernel_block": BLOCK // 4}, 7),
    "asynchronous scheduling": (layers(FULL, FULL), {"async_scheduling": True}, 7),
    "chunked prefill": (layers(FULL, WINDOW), {"max_num_batched_tokens": 50}, 7),
    "tensor parallel": (layers(FULL, FULL), {"tensor_parallel_size": 2}, 7),
    "pipeline parallel": (layers(FULL, FULL, FULL), {"pipeline_parallel_size": 2}, 7),
    "stages of unlike layers": (layers(FULL, WINDOW), {"pipeline_parallel_size": 2}, 7),
    "sliding-window hybrid": (layers(FULL, WINDOW, WINDOW), {}, 7),
    "only sliding windows": (layers(WINDOW, WINDOW), {}, 7),
    "chunked-local hybrid": (layers(FULL, CHUNKED), {}, 7),
    "groups of unlike blocks": (layers(WIDE, WINDOW), {}, 6),
    "mamba hybrid": (layers(FULL, STATE, STATE), ALIGNED | {"adjust": with_states}, 7),
    "mla with an indexer": (MLA, {"tensor_parallel_size": 2, "replicated": True}, 7),
    "eagle": (DRAFTED, {"adjust": with_eagle, "lookahead": 1}, 6),
    "eagle in a pipeline": (
        DRAFTED,
        {"adjust": with_eagle, "lookahead": 1, "pipeline_parallel_size": 2},
        6,
    ),
    "mla with a drafter of another kind, in a pipeline": (
        layers(*[latent(40, torch.float16)] * 3) | {"draft.layers.9.attn": FULL},
        {
            "adjust": with_eagle,
            "lookahead": 1,
            "pipeline_parallel_size": 2,
            "tensor_parallel_size": 2,
        },
        6,
    ),
    "eagle with windows": (
        layers(FULL, WINDOW) | {"draft.layers.9.attn": FULL},
        {"adjust": with_eagle, "lookahead": 1},
        6,
    ),
    **{
        f"axes {order.name}": (layers(FULL, WINDOW, FULL, WINDOW), {"layout": order.name}, 7)
        for order in KVCacheLayout
    },
}


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["V1", "V2, asynchronous"])
@pytest.mark.parametrize("model", MODELS)
def test_a_second_engine_loads_what_the_first_computed(sidecar, rigs, said, model, as_on_a_gpu):
    specs, options, blocks = MODELS[model]
    options = options | {"as_on_a_gpu": as_on_a_gpu}
    assert rigs(sidecar, specs, **options).ask(TEXT) == 0
    second = rigs(sidecar, specs, **options)
    assert second.ask(TEXT) == blocks * BLOCK
    assert second.ask(TEXT[: 3 * BLOCK + 1] + prompt("b", 70)) <= 3 * BLOCK
    assert (sidecar["failed_loads"], said) == (0, [])


def test_ranks_with_equal_bytes_store_them_once(sidecar, rigs):
    rig = rigs(sidecar, MLA, tensor_parallel_size=2, replicated=True, max_num_batched_tokens=BLOCK)
    rig.ask(TEXT)
    workers = [client for client in sidecar.ask("clients") if client["role"] == "worker"]
    stored = 7 * sum(spec.page_size_bytes for spec in MLA.values())
    assert (sidecar["saved_bytes"], sidecar["duplicate_blocks"]) == (stored, 0)
    assert [(worker["shard"], worker["saved_bytes"] > 0) for worker in workers] == [(0, True)] * 2


def test_a_window_loads_only_its_last_blocks(sidecar, rigs):
    rig = rigs(sidecar, layers(FULL, WINDOW))
    assert [rig.ask(TEXT), rig.ask(TEXT), sidecar["loaded_blocks"]] == [0, 7 * BLOCK, 7 + 3]


def test_what_was_generated_with_drafts_that_were_partly_rejected_is_saved_right(sidecar, rigs):
    specs, options, _ = MODELS["eagle"]
    rig, first = rigs(sidecar, specs, as_on_a_gpu=True, **options), prompt("a", 40)
    rig.ask(first, count=150)
    assert rig.ask(first + continuation(first, 150) + prompt("b", 9)) == 4 * BLOCK


@pytest.mark.parametrize("model", ["plain", "sliding-window hybrid", "asynchronous scheduling"])
def test_the_next_turn_of_a_chat_hits_the_generated_tokens(sidecar, rigs, model):
    specs, options, _ = MODELS[model]
    rig, first = rigs(sidecar, specs, **options), prompt("a", 40)
    rig.ask(first, count=4 * BLOCK - 40 + 1)
    assert rig.ask(first + continuation(first, 89) + prompt("b", 9)) == 4 * BLOCK


@pytest.mark.parametrize("model", ["plain", "sliding-window hybrid", "groups of unlike blocks"])
def test_only_what_the_engines_own_cache_lacks_is_loaded_and_its_part_is_saved(
    sidecar, rigs, model
):
    specs, _, blocks = MODELS[model]
    warm = rigs(sidecar, specs, enable_prefix_caching=True)
    warm.ask(TEXT[: 2 * BLOCK + 1])
    rigs(sidecar, specs).ask(TEXT)
    keys = sidecar["lookup_keys"]
    assert warm.ask(TEXT) == blocks * BLOCK
    assert sidecar["lookup_keys"] - keys == blocks - 2

    sidecar.ctl("drop", sidecar.ask("namespaces")[0]["namespace"])
    warm.ask(TEXT)
    assert rigs(sidecar, specs).ask(TEXT) > 0


def test_other_axis_orders_and_kernel_blocks_share_nothing_wrongly(sidecar, rigs):
    engines = [{"layout": "LBNHC"}, {"layout": "LBHNC"}, {"layout": "LBHNC", "kernel_block": 8}]
    assert [rigs(sidecar, **options).ask(TEXT) for options in engines] == [0, 0, 0]


def old_ray(config):
    config.parallel_config.distributed_executor_backend = "ray"


def cut_short(rank, tensors):
    return {name: tensor[:, :, 1:] for name, tensor in tensors.items()} if rank else tensors


@pytest.mark.parametrize(
    ("specs", "options", "reason"),
    [
        (layers(dataclasses.replace(FULL, non_causal=True)), {}, "not causal"),
        (layers(FULL), {"enable_chunked_prefill": False}, "unable to go on from a computed prefix"),
        (layers(kv.RSWASpec(**ATTENTION, rswa_window=512)), {}, "the kind RSWASpec"),
        (layers(FULL, FULL), {"pipeline_parallel_size": 2, "adjust": old_ray}, "compiled graph"),
        (layers(FULL), {"tensor_parallel_size": 2, "tamper": cut_short}, "is not 64 blocks of"),
    ],
)
def test_what_cannot_be_cached_is_served_all_the_same_with_one_message(
    sidecar, rigs, said, monkeypatch, specs, options, reason
):
    monkeypatch.setenv("VLLM_USE_RAY_V2_EXECUTOR_BACKEND", "0")
    rig = rigs(sidecar, specs, **options)
    assert [rig.ask(TEXT), rig.ask(TEXT), sidecar["blocks"], len(said)] == [0, 0, 0, 1]
    assert "caching is off for this engine" in said[0]
    assert reason in said[0]


def test_mamba_without_states_at_boundaries_names_the_flags(sidecar, rigs, said):
    rigs(sidecar, layers(FULL, dataclasses.replace(STATE, mamba_cache_mode="none", block_size=512)))
    assert ["--mamba-cache-mode align" in warning for warning in said] == [True]


@pytest.mark.parametrize("model", MODELS)
def test_ranks_on_two_hosts_load_what_they_computed(sidecars, rigs, said, model):
    specs, options, blocks = MODELS[model]
    nodes = [sidecars(), sidecars()]
    options = {"tensor_parallel_size": 2, "nodes": nodes, "as_on_a_gpu": True} | options
    assert [rigs(nodes[0], specs, **options).ask(TEXT) for _ in range(2)] == [0, blocks * BLOCK]
    assert [(node["loads"] > 0, node["failed_loads"]) for node in nodes] == [(True, 0)] * 2
    assert said == []
