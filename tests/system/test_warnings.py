"""Set-ups that work badly are named with their fix, and the sidecar stays healthy."""

import json

import numpy as np
import pytest

import kvring
from harness import gpu
from harness.raw_client import RawClient
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

TWO_MIB = {"blocks": 16, "layers": 4, "piece": 32768}


@pytest.mark.parametrize("kind", gpu.KINDS.values())
def test_small_gpu_pieces_are_named_once_for_an_instance(sidecar, engines, kind):
    engines(sidecar, memory=kind, **TWO_MIB)
    engines(sidecar, piece=8192)
    assert sidecar["warnings"] == []
    for shard in range(2):
        engines(sidecar, instance="e", shard=shard, shards=2, piece=8192, memory=kind)
    (warning,) = sidecar["warnings"]
    for words in ("instance 'e'", "pieces of 8KiB", "28KiB", "block-major", "larger block size"):
        assert words in warning
    assert sidecar["healthy"]
    assert warning in run("ipcctl", "status", "--socket", sidecar.socket).stdout
    eventually(lambda: warning in sidecar.log)


def test_a_block_major_layout_of_small_layers_is_one_large_piece(sidecar):
    kv = gpu.GpuMemory(16 * 4 * 8192)
    layers = kv.view(lambda flat: list(flat.reshape(16, 4, 8192).swapaxes(0, 1)))
    with kvring.attach(layers, socket=sidecar.socket):
        assert (sidecar.ctl("clients")[0]["gpu_piece_bytes"], sidecar["warnings"]) == (32768, [])


def test_a_pool_smaller_than_the_engines_memory_is_named_while_it_is(sidecars, engines, memory):
    sidecar = sidecars("--pool-size", "3MiB")
    options = {"instance": "e", "shards": 3, "memory": memory} | TWO_MIB
    first, _ = (engines(sidecar, shard=0, **options) for _ in range(2))
    assert sidecar["warnings"] == []
    others = [engines(sidecar, shard=shard, **options) for shard in (1, 2)]
    first.cache.close()
    eventually(lambda: sidecar["clients"] == 3)
    (warning,) = sidecar["warnings"]
    for words in ("has 3MiB", "KV memory is 6MiB", "raise --pool-size"):
        assert words in warning
    assert sidecar["healthy"]
    for engine in others:
        engine.cache.close()
    eventually(lambda: sidecar["warnings"] == [])
    sidecar.stop()
    assert sidecar.log.count("will rarely hit") == 1


def test_memory_that_groups_share_is_counted_once(sidecar):
    tensor = np.frombuffer(kvring.alloc(1 << 20), np.uint8).reshape(16, -1)
    with kvring.attach([kvring.Group(tensor), kvring.Group(tensor)], socket=sidecar.socket):
        assert sidecar.ctl("clients")[0]["kv_bytes"] == 1 << 20


def test_a_quota_is_compared_with_its_own_engines_and_told_to_no_other_tenant(
    sidecars, engines, folder
):
    sidecar = sidecars("--tenant", f"a={folder}/a:1MiB")
    engines(f"{folder}/a", **TWO_MIB), engines(sidecar, **TWO_MIB)
    (warning,) = sidecar["warnings"]
    assert "the quota of tenant a has 1MiB for engines whose own KV memory is 2MiB" in warning
    for socket, expected in ((f"{folder}/a", [warning]), (sidecar.socket, [])):
        with RawClient(socket) as client:
            assert json.loads(client.command("status"))["warnings"] == expected
