"""Each KV shape comes back byte for byte, or is refused by name."""

import pytest
import torch
from sglang.srt.mem_cache import memory_pool

from harness import sglang_pools
from harness.sglang_rig import prompt


@pytest.mark.parametrize("shape", sglang_pools.SHAPES)
def test_a_conversation_comes_back_in_another_engine(sidecar, rigs, shape, said):
    first, second = rigs(sidecar, shape), rigs(sidecar, shape, tokens=1024)
    assert first.serve(prompt(200)) == 0
    assert first.serve(prompt(400)) == 192
    second.serve(prompt(70, seed=1))  # so that the pages are not the same ones
    assert second.serve(prompt(200)) == 192
    assert second.serve(prompt(420)) == (384 if shape in ("sparse", "eagle", "mtp") else 400)
    assert not said


@pytest.mark.parametrize("shape", ["mha", "sliding", "mamba", "sparse"])
def test_a_hit_comes_from_the_ssd(sidecars, folder, rigs, shape):
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "32MiB")
    rigs(sidecar, shape).serve(prompt(200))
    sidecar.stop()
    sidecar.start().await_recovery()
    rig = rigs(sidecar, shape, settings={"lookup_timeout": 60}).observe()
    assert rig.serve(prompt(200)) == 192 == rig.total("hit_tokens:ssd")


def test_a_mamba_hit_ends_only_where_a_state_was_kept(sidecar, rigs):
    first = rigs(sidecar, "mamba")
    first.serve(prompt(100))
    first.serve(prompt(300))
    assert rigs(sidecar, "mamba").serve(prompt(250)) == 96


def test_only_the_window_is_loaded(sidecar, rigs):
    rigs(sidecar, "sliding").serve(prompt(330))
    rig = rigs(sidecar, "sliding").observe()
    assert rig.serve(prompt(330)) == 320
    assert rig.total("loaded_bytes") == (20 + 2 * 3) * (2 * 16 * 2 * 32 * 2)


def test_two_fp8_formats_do_not_share(sidecar, rigs):
    rigs(sidecar, "fp8").serve(prompt(100))
    other = rigs(sidecar, lambda size: sglang_pools.mha(size, dtype=torch.float8_e5m2))
    assert other.serve(prompt(100)) == 0


def test_sglangs_tables_of_addresses_follow_its_memory(sidecar, rigs):
    rig = rigs(sidecar)
    pool = rig.pools.kv
    assert rig._kvring_engine.namespace.cache.status().route == "shared"
    assert pool.data_ptrs.tolist() == [it.data_ptr() for it in pool.k_buffer + pool.v_buffer]


def windowed_drafter(size):
    drafter = sglang_pools.sliding(size).kv
    return sglang_pools.drafted(sglang_pools.mha(size), sidecar_draft_device_pools=drafter)


REFUSED = {
    "MHATokenToKVPoolFP4": lambda size: sglang_pools.mha(
        size, kind=memory_pool.MHATokenToKVPoolFP4
    ),
    "MHATokenToKVPoolMXFP8": lambda size: sglang_pools.mha(
        size, kind=memory_pool.MHATokenToKVPoolMXFP8, dtype=torch.float8_e4m3fn
    ),
    "MLATokenToKVPoolFP4": lambda size: sglang_pools.mla(
        size, kind=memory_pool.MLATokenToKVPoolFP4
    ),
    "SWAKVPool": windowed_drafter,
    "--page-size 16": lambda size: sglang_pools.mha(size, page=4),
}


@pytest.mark.parametrize("name", REFUSED)
def test_another_shape_turns_caching_off_with_one_message(sidecar, rigs, said, name):
    rig = rigs(sidecar, REFUSED[name])
    request = rig.add(prompt(100))
    assert not rig.tree_cache.linker.prefetches
    rig.abort(request)
    (message,) = said
    assert "caching is off" in message
    assert name in message
    assert sidecar["clients"] == 0
