"""Engines of other TP sizes share blocks, with `share_across_tp`."""

import dataclasses
import itertools

import pytest
import torch
from test_scheduler_adapters import write_adapter
from test_scheduler_models import ALIGNED, MLA, STATE, WINDOW, with_states
from vllm.v1 import kv_cache_interface as kv

from harness.vllm_rig import BLOCK, FULL, layers, prompt

TEXT = prompt("a", 7 * BLOCK + 9)
HIT = 7 * BLOCK
SHARED = {"share_across_tp": True, "weights_id": "the model"}


@pytest.fixture
def sized(sidecar, rigs):
    def make(tp, heads=2, kinds=(FULL, FULL), at=sidecar, **options):
        specs = [dataclasses.replace(kind, num_kv_heads=max(heads // tp, 1)) for kind in kinds]
        options = {"tensor_parallel_size": tp, "heads": heads, "settings": SHARED} | options
        return rigs(at, layers(*specs), **options)

    return make


@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize(("saver", "loader"), list(itertools.permutations([1, 2, 4], 2)))
def test_heads_are_split_merged_and_replicated(sidecar, sized, said, heads, saver, loader):
    assert [sized(tp, heads, as_on_a_gpu=True).ask(TEXT) for tp in (saver, loader)] == [0, HIT]
    stored = 7 * 2 * heads * FULL.page_size_bytes // FULL.num_kv_heads
    assert (sidecar["saved_bytes"], sidecar["duplicate_blocks"], said) == (stored, 0, [])


@pytest.mark.parametrize(
    "options",
    [
        {"kinds": (FULL, WINDOW, WINDOW)},
        {"pipeline_parallel_size": 2},
        {"kernel_block": BLOCK // 4},
        {"kinds": [dataclasses.replace(FULL, dtype=torch.uint8, kv_quant_mode=kv.KVQuantMode(1))]},
        {"settings": SHARED | {"layer_by_layer": True}},
    ],
    ids=["windows", "pipeline", "kernel blocks", "fp8", "layer by layer"],
)
def test_other_kinds_of_engine_share_too(sized, options):
    assert [sized(tp, **options).ask(TEXT) for tp in (2, 1, 4)] == [0, HIT, HIT]


def test_the_order_of_axes_makes_no_difference(sized):
    engines = zip((1, 2, 1, 2), ("LBNHC", "LBHNC", "BHLNC", "BLNHC"), strict=True)
    assert [sized(tp, 4, layout=layout).ask(TEXT) for tp, layout in engines] == [0, HIT, HIT, HIT]


def test_latent_kv_needs_no_conversion(sidecar, rigs):
    options = {"replicated": True, "settings": SHARED}
    sizes = (2, 1, 4)
    hits = [rigs(sidecar, MLA, tensor_parallel_size=tp, **options).ask(TEXT) for tp in sizes]
    assert (hits, sidecar["blocks"]) == ([0, HIT, HIT], 7)


def test_engines_on_the_same_two_hosts_share(sidecar, sidecars, sized):
    nodes = [sidecar, sidecars()]
    assert [sized(tp, 4, nodes=nodes).ask(TEXT) for tp in (2, 4)] == [0, HIT]


def test_an_adapters_blocks_are_shared(sized, folder):
    lora = write_adapter(folder / "lora", "weights")
    assert [sized(tp).ask(TEXT, **lora) for tp in (1, 2)] == [0, HIT]
    assert sized(2).ask(TEXT) == 0


@pytest.mark.parametrize(
    "other",
    [
        {"settings": {"weights_id": "the model"}},
        {"settings": SHARED | {"weights_id": "another"}},
        {"pipeline_parallel_size": 2},
        {"dtype": "float16"},
    ],
    ids=str,
)
def test_every_other_factor_must_be_equal(sized, other):
    assert [sized(1).ask(TEXT), sized(2, **other).ask(TEXT)] == [0, 0]


def test_weights_that_differ_by_rank_share_only_at_their_size(sized, said):
    engines = [sized(tp, settings={"share_across_tp": True}) for tp in (1, 2, 2)]
    assert [engine.ask(TEXT) for engine in engines] == [0, 0, HIT]
    assert ["only at this TP size" in text for text in said] == [True] * 3


def test_ranks_are_no_replicas_unless_the_model_says_so(sidecar, rigs, said):
    def one_head(config):
        config.model_config.model_arch_config.total_num_kv_heads = 1

    specs = layers(dataclasses.replace(FULL, num_kv_heads=1))
    rig = rigs(sidecar, specs, tensor_parallel_size=2, settings=SHARED, adjust=one_head)
    assert [rig.ask(TEXT), rig.ask(TEXT)] == [0, 0]
    assert ["2 KV heads on 2 ranks" in text for text in said] == [True]


def flattened(rank, tensors):
    return {name: tensor.flatten(1, 2) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("specs", "options", "reason"),
    [
        ([FULL, STATE], ALIGNED | {"adjust": with_states}, "Mamba state of model.layers.1.attn"),
        (
            [dataclasses.replace(FULL, kv_quant_mode=kv.KVQuantMode.NVFP4)],
            {},
            "KV quantization nvfp4",
        ),
        ([dataclasses.replace(FULL, num_head_slots=2)], {}, "its heads are not apart"),
        ([FULL], {"tamper": flattened, "layout": "LBHNC"}, "with no axis of heads"),
    ],
    ids=["mamba", "quantization", "packing", "shape"],
)
def test_heads_that_cannot_be_told_apart_are_refused_by_name(
    sidecar, rigs, said, specs, options, reason
):
    rig = rigs(sidecar, layers(*specs), settings=SHARED, **options)
    assert [rig.ask(TEXT), sidecar["blocks"], len(said)] == [0, 0, 1]
    assert "caching is off for this engine: share_across_tp is set" in said[0]
    assert reason in said[0]
