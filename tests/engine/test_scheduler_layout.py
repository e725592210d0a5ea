"""The axis order that the connector asks for, through vLLM's own choice of one."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

import kvring
from harness.vllm_process import with_connector
from harness.vllm_rig import ATTENTION, BLOCK, FULL, base_config, layers, prompt

TEXT = prompt("a", 5 * BLOCK + 9)
ANY = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]
WINDOW = kv.SlidingWindowSpec(**ATTENTION, sliding_window=2 * BLOCK)
LATENT = kv.MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=40, dtype=torch.float16)
LARGE_BLOCKS = dataclasses.replace(FULL, block_size=256)
STATE = kv.MambaSpec(block_size=BLOCK, shapes=((3, 16),), dtypes=(torch.float16,))
BY_HEAD = {"settings": {"share_across_tp": True}}
ASKED = {"settings": {"block_major": True}}


def chosen(monkeypatch, specs=(FULL,), supported=ANY, settings=None, gpu=True, multi=False):
    monkeypatch.setattr("kvring.vllm.layout.current_platform", SimpleNamespace(is_cuda=lambda: gpu))
    transfer = with_connector("/none", settings)["kv_transfer_config"]
    if multi:
        transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
            "kv_connector_extra_config": {"connectors": [transfer]}
        }
    config = copy.deepcopy(base_config(()))
    config.kv_transfer_config = KVTransferConfig(**transfer)
    return resolve_kv_cache_layout(config, [supported], specs).name


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ({}, "BLNHC"),
        ({"specs": (FULL, WINDOW)}, "BLNHC"),
        ({"supported": ["LBHNC", "BLHNC"]}, "BLHNC"),
        ({"specs": (LATENT,)} | ASKED, "BLNHC"),
        ({"specs": (LARGE_BLOCKS,)} | ASKED, "BLNHC"),
        ({"settings": {"block_major": False}}, "LBNHC"),
        ({"settings": {"layer_by_layer": True}}, "LBNHC"),
        ({"gpu": False}, "LBNHC"),
        ({"multi": True} | ASKED, "LBNHC"),
        ({"specs": (FULL, STATE)} | ASKED, "LBNHC"),
        ({"specs": (FULL, LATENT)} | ASKED, "LBNHC"),
        ({"specs": (LATENT,)}, "LBNHC"),
        ({"specs": (LARGE_BLOCKS,)}, "LBNHC"),
        ({"supported": ["LBNHC", "BLHNC"]}, "LBNHC"),
        (BY_HEAD, "BLHNC"),
        ({"specs": (LARGE_BLOCKS,)} | BY_HEAD, "LBHNC"),
        ({"supported": ["LBNHC", "BLNHC"]} | BY_HEAD, "BLNHC"),
        ({"multi": True} | BY_HEAD, "LBNHC"),
    ],
    ids=str,
)
def test_block_major_is_asked_for_only_where_it_is_safe(monkeypatch, case, layout):
    assert chosen(monkeypatch, **case) == layout


@pytest.mark.parametrize("specs", [layers(FULL, FULL), layers(FULL, WINDOW, WINDOW)])
@pytest.mark.parametrize(("before", "after"), [("LBNHC", "BLNHC"), ("LBHNC", "BLHNC")])
def test_an_engine_that_turns_block_major_keeps_its_blocks(sidecar, rigs, specs, before, after):
    assert [rigs(sidecar, specs, layout=name).ask(TEXT) for name in (before, after)] == [0, 160]


def test_a_load_waits_for_the_gpus_work_before_the_forward_pass_and_not_for_the_pass(
    sidecar, rigs, monkeypatch
):
    rig, events = rigs(sidecar, as_on_a_gpu=True), []
    rig.ask(TEXT)
    rig.first_token(rig.add(prompt("b", 9), count=20))
    stream = SimpleNamespace(cuda_stream=0, device=0, wait_stream=lambda _: events.append("fence"))
    worker, load, rank = rig.ranks[0].connector._worker, kvring.Cache.load, rig.ranks[0]
    worker._memory = dataclasses.replace(worker._memory, side_stream=stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(
        rank, "forward", lambda w, run=rank.forward: events.append("pass") or run(w)
    )
    monkeypatch.setattr(
        kvring.Cache, "load", lambda *args, **kw: events.append(kw["stream"]) or load(*args, **kw)
    )
    rig.run(rig.add(TEXT, count=1).is_finished)
    assert events[events.index("fence") :][:3] == ["fence", "pass", stream]
