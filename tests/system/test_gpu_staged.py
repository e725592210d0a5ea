"""The staged route for GPU memory. Here it is the client's driver that logs, blocks and fails."""

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.gpu import UnexportableMemory, copies, stand_in_only
from harness.sidecar import eventually

pytestmark = [stand_in_only, pytest.mark.usefixtures("patient")]

BATCH = "cuMemcpyBatchAsync"
CHUNK_KEYS, CHUNK_BYTES = 4, 16 << 20
KEYS = chain("a", 2 * CHUNK_KEYS + 1)
LARGE = {"blocks": len(KEYS), "layers": 4, "piece": 1 << 20, "memory": UnexportableMemory}


@pytest.fixture(autouse=True)
def client_faults(faults, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", str(faults))


@pytest.mark.parametrize(
    ("capability", "expected"), [("9", {BATCH: 2}), ("10", {"cuMemcpy2DAsync": 64})]
)
def test_pieces_share_driver_calls_and_a_slower_method_is_named(
    sidecar, engines, faults, monkeypatch, capability, expected
):
    monkeypatch.setenv("STAND_IN_CAPABILITY", capability)
    engine, keys = engines(sidecar, memory=UnexportableMemory), chain("a", 32)
    assert engine.save(keys) == engine.fetch(keys) == 32
    assert copies(faults) == expected
    because = sidecar.ctl("clients")[0]["staged_because"]
    assert ("2d and not batched" in because) == (BATCH not in expected)


def test_a_buffer_that_cannot_be_pinned_still_works_and_is_named(sidecar, engines, faults):
    (faults / "cuMemHostRegister").write_text("2")
    engine = engines(sidecar, memory=UnexportableMemory)
    assert engine.save(KEYS) == engine.fetch(KEYS) == len(KEYS)
    assert "cannot pin the staging buffer" in engine.cache.status().staged_because
    (faults / "calls").unlink()  # which has the pageable copies


def test_a_save_reads_the_next_chunk_while_the_sidecar_has_the_last(sidecar, engines, faults):
    engine = engines(sidecar, **LARGE)
    engine.compute(KEYS, range(len(KEYS)))
    with sidecar.frozen():
        save = engine.cache.save(KEYS, range(len(KEYS)), timeout=60)
        eventually(lambda: copies(faults)[BATCH] == 2)
    assert save.wait() == engine.fetch(KEYS) == len(KEYS)


def test_a_load_has_the_sidecar_fill_one_half_while_the_other_enters_the_gpu(
    sidecar, engines, faults
):
    engine = engines(sidecar, **LARGE)
    engine.save(KEYS), engine.clear()
    (faults / BATCH).write_text("block")
    try:
        load = engine.cache.load(engine.cache.lookup(KEYS).wait(), range(len(KEYS)))
        eventually(lambda: sidecar["loaded_bytes"] == 2 * CHUNK_BYTES)
    finally:
        (faults / BATCH).unlink()
    assert load.wait() == len(KEYS)
    assert engine.holds(KEYS, range(len(KEYS)))


def test_a_refused_chunk_ends_its_request_and_the_next_request_is_whole(sidecar, engines, faults):
    engine = engines(sidecar, **LARGE)
    engine.save(KEYS)
    (faults / BATCH).write_text("1")
    assert engine.save(chain("b", len(KEYS))) == 0
    with pytest.raises(kvring.Error, match="GPU driver refused"):
        engine.fetch(KEYS)
    (faults / BATCH).unlink()
    assert (engine.fetch(chain("b", len(KEYS))), engine.fetch(KEYS)) == (0, len(KEYS))


def test_groups_of_different_spans_keep_apart_in_both_halves(sidecar):
    def groups(flat):
        return list(flat.reshape(2, 40, 1 << 20))

    kv, keys = UnexportableMemory(80 << 20), chain("a", 22)
    kv.write(expected := np.random.default_rng(1).integers(0, 256, kv.size, np.uint8))
    narrow, wide = kv.view(groups)
    both = [kvring.Group(narrow), kvring.Group(wide, span=2)]
    with kvring.attach(both, socket=sidecar.socket) as cache:
        assert cache.save(keys, [range(22), range(11)]).wait() == 22
        targets = [list(range(39, 17, -1)), list(range(20, 31))]
        assert cache.load(cache.lookup(keys).wait(), targets).wait() == 22
    for group, blocks in zip(groups(expected), targets, strict=True):
        group[blocks] = group[: len(blocks)].copy()
    assert np.array_equal(kv.read(), expected)
