"""How the sidecar chooses a copy method, and what it says when one is slower than it could be."""

import contextlib
import re
from ctypes import c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import kvring
from harness import gpu, web
from harness.engine import chain
from harness.gpu import GpuMemory, VmmMemory, calls, copies, stand_in_only
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 4)
GPU_FAILURE = 3
SMALL = {"blocks": 4, "layers": 4, "memory": GpuMemory}
# Each makes its method take 0.8 s for that layout, in 1, 4 and 16 calls.
SLOWED = {
    "batch": {"cuMemcpyBatchAsync": 800},
    "2d": {"cuMemcpy2DAsync": 200},
    "plain": {"cuMemcpyHtoDAsync": 50, "cuMemcpyDtoHAsync": 50},
}


def slow_down(faults, *methods):
    for method in methods:
        for call, milliseconds in SLOWED[method].items():
            (faults / call).write_text(f"slow {milliseconds}")


def choices(sidecar, *fields):
    return {row["op"]: tuple(map(row.get, fields)) for row in sidecar.ctl("gpus")}


def warnings(sidecar, word):
    return [text for text in sidecar["warnings"] if word in text]


# ---- Timing ----


@stand_in_only
@pytest.mark.parametrize("fastest", SLOWED)
def test_auto_takes_the_fastest_method_and_shows_it(on_stand_in, engines, faults, fastest):
    slow_down(faults, *(set(SLOWED) - {fastest}))
    sidecar = on_stand_in()
    engine = engines(sidecar, **SMALL)
    assert set(choices(sidecar, "method", "chosen_by").values()) == {(fastest, "timing")}
    (shown,) = sidecar["gpus"]
    assert shown["copy_method"] == shown["save_method"] == fastest
    rates = choices(sidecar, f"{fastest}_bytes_a_second")
    assert all(rates[op] == (shown[f"{op}_bytes_a_second"],) for op in ("load", "save"))
    told = run("ipcctl", "gpus", "--socket", sidecar.socket).stdout
    assert re.search(rf"load +{fastest} +timing( +\S+B/s){{3}}", told)
    assert re.search(
        r"load rate +\S+B/s", run("ipcctl", "status", "--socket", sidecar.socket).stdout
    )

    before = copies(faults)
    assert engine.save(KEYS) == engine.fetch(KEYS) == 4
    assert set(copies(faults) - before) == set(SLOWED[fastest])


@stand_in_only
def test_each_direction_has_a_choice_of_its_own(on_stand_in, engines, faults):
    slow_down(faults, "batch", "2d")
    (faults / "cuMemcpyDtoHAsync").write_text("slow 150")
    sidecar = on_stand_in()
    engines(sidecar, **SMALL)
    (shown,) = sidecar["gpus"]
    assert (shown["copy_method"], shown["save_method"] == "plain") == ("plain", False)


@stand_in_only
def test_loads_by_layer_have_a_choice_of_their_own(on_stand_in, faults):
    """Whole, four consecutive blocks of this layout are one plain copy. By layer they are 16."""
    slow_down(faults, "plain")
    for call in ("cuMemcpyBatchAsync", "cuMemcpy2DAsync"):
        (faults / call).write_text("slow 400")
    sidecar, kv = on_stand_in(), GpuMemory(4 * 4 * 1024)
    layers = kv.view(lambda flat: list(flat.reshape(4, 4, 1024).swapaxes(0, 1)))
    with kvring.attach(layers, socket=sidecar.socket) as cache:
        assert cache.save(KEYS, range(4)).wait() == 4
        for by_layer, call in ((False, "cuMemcpyHtoDAsync"), (True, "cuMemcpyBatchAsync")):
            before = copies(faults)
            cache.load(cache.lookup(KEYS).wait(), range(4), by_layer=by_layer).wait()
            assert set(copies(faults) - before) == {call}


@pytest.mark.parametrize("kind", [GpuMemory, VmmMemory])
def test_timing_after_a_restart_changes_neither_the_engine_nor_the_pool(
    sidecars, engines, shm, kind
):
    sidecar = sidecars("--pool-file", shm / "pool")
    engine, keys = engines(sidecar, memory=kind), chain("a", 64)
    engine.save(keys)
    engine.memory.write(
        held := np.random.default_rng(1).integers(0, 256, engine.memory.size, np.uint8)
    )
    sidecar.restart()
    engine.await_attach(2)
    assert set(choices(sidecar, "chosen_by").values()) == {("timing",)}
    assert np.array_equal(engine.memory.read(), held)
    assert engine.fetch(keys) == 64


def test_a_block_larger_than_the_sample_is_timed_too(sidecar, engines):
    gpu.driver()
    engines(sidecar, blocks=1, layers=1, piece=33 << 20, memory=GpuMemory)
    assert set(choices(sidecar, "chosen_by").values()) == {("timing",)}


@stand_in_only
def test_a_geometry_is_timed_once(on_stand_in, engines, faults):
    sidecar = on_stand_in()
    engines(sidecar, **SMALL).cache.close()
    before = copies(faults)
    engines(sidecar, **SMALL)
    assert copies(faults) == before
    engines(sidecar, piece=2048, **SMALL)
    assert [row["piece_bytes"] for row in sidecar.ctl("gpus")] == [2048] * 3 + [1024] * 3
    assert copies(faults) > before


@stand_in_only
def test_auto_never_tries_the_batched_call_from_capability_10(on_stand_in, engines, faults):
    sidecar = on_stand_in(STAND_IN_CAPABILITY="10")
    engine = engines(sidecar, **SMALL)
    assert engine.save(KEYS) == engine.fetch(KEYS) == 4
    assert not calls(faults)["cuMemcpyBatchAsync"]
    assert "compute capability 10" in choices(sidecar, "no_batch_because")["load"][0]


@stand_in_only
def test_a_method_that_the_driver_refuses_is_left_out_aloud(on_stand_in, engines, faults):
    (faults / "cuMemcpyBatchAsync").write_text("1")
    sidecar = on_stand_in()
    engine = engines(sidecar, **SMALL)
    assert engine.save(KEYS) == engine.fetch(KEYS) == 4
    assert len(warnings(sidecar, "batch could not be timed")) == 3
    eventually(lambda: "batch could not be timed for loads" in sidecar.log)


@stand_in_only
def test_loads_that_cannot_be_timed_avoid_a_method_that_saves_were_refused(
    on_stand_in, engines, faults
):
    (faults / "cuMemcpyBatchAsync").write_text("1")
    (faults / "cuMemAlloc").write_text("2")
    engine = engines(on_stand_in(), **SMALL)
    assert engine.save(KEYS) == engine.fetch(KEYS) == 4


@stand_in_only
@pytest.mark.parametrize(("spare_mib", "chosen_by"), [(8, "fallback"), (24, "timing")])
def test_timing_borrows_only_gpu_memory_that_is_spare_and_gives_it_back(
    on_stand_in, engines, leave_free, spare_mib, chosen_by
):
    kv = GpuMemory(4 * 64 * 32768)
    leave_free((600 + spare_mib) << 20)
    sidecar = on_stand_in()
    engine = engines(sidecar, piece=32768, memory=lambda _: kv)
    assert choices(sidecar, "chosen_by") == {
        "load": (chosen_by,),
        "load_by_layer": (chosen_by,),
        "save": ("timing",),
    }
    assert gpu.free_bytes() == spare_mib << 20
    assert engine.save(KEYS) == engine.fetch(KEYS) == 4
    assert bool(warnings(sidecar, "untimed: the GPU has 8MiB free")) == (chosen_by == "fallback")
    assert sidecar["healthy"]


@stand_in_only
def test_a_timing_that_failed_is_tried_again_at_the_next_attach(on_stand_in, engines, faults):
    (faults / "cuMemAlloc").write_text("2")
    sidecar = on_stand_in()
    engines(sidecar, **SMALL)
    eventually(
        lambda: "loads use batch, untimed: cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY" in sidecar.log
    )
    (faults / "cuMemAlloc").unlink()
    engines(sidecar, **SMALL)
    assert (choices(sidecar, "chosen_by")["load"], warnings(sidecar, "untimed")) == (
        ("timing",),
        [],
    )


@stand_in_only
def test_a_timing_that_hangs_stops_no_other_engine(on_stand_in, engines, faults):
    sidecar = on_stand_in()
    serving = engines(sidecar, **SMALL)
    (faults / "cuMemAlloc").write_text("block")
    engines(sidecar, instance="late", piece=2048, timeout=0.01, **SMALL)
    (problem,) = eventually(lambda: sidecar["problems"])
    assert "timing the copy methods for instance late has been in the driver" in problem
    assert serving.save(KEYS) == engines(sidecar, **SMALL).fetch(KEYS) == 4
    third = engines(sidecar, piece=4096, **SMALL)
    assert third.save(KEYS) == third.fetch(KEYS) == 4
    assert warnings(sidecar, "the timing of another layout has not ended")
    (faults / "cuMemAlloc").unlink()


@stand_in_only
def test_a_timing_that_outlasts_the_timeout_ends_the_sidecar(on_stand_in, engines, faults):
    (faults / "stream").write_text("block")
    sidecar = on_stand_in("--gpu-timeout", "1s")
    engines(sidecar, instance="e", **SMALL)
    assert sidecar.process.wait(20) == GPU_FAILURE
    assert "timing the copy methods for instance e did not end within --gpu-timeout" in sidecar.log


# ---- Falling back ----

LAYERS, BLOCKS, PIECE = 3, 128, 1024


class Layer:
    def __init__(self, address):
        self.address = c_uint64(address)
        self.__cuda_array_interface__ = {
            "shape": (BLOCKS, PIECE),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }

    def read(self):
        data = np.empty((BLOCKS, PIECE), np.uint8)
        gpu.call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), self.address, c_size_t(data.size))
        return data

    def write(self, data):
        gpu.call("cuMemcpyHtoD_v2", self.address, c_void_p(data.ctypes.data), c_size_t(data.size))
        gpu.call("cuStreamSynchronize", None)


@pytest.fixture(params=["exceed the largest pitch of 2GiB", "no regular stride in one allocation"])
def distant_layers(request):
    """Layers that one 2D copy cannot span, and the reason."""
    with contextlib.ExitStack() as stack:
        if "pitch" in request.param:
            base = stack.enter_context(gpu.allocated(((LAYERS - 1) << 31) + BLOCKS * PIECE))
            starts = [base + (layer << 31) for layer in range(LAYERS)]
        else:
            starts = [stack.enter_context(gpu.allocated(BLOCKS * PIECE)) for _ in range(LAYERS)]
        layers, random = [Layer(start) for start in starts], np.random.default_rng(1)
        for layer in layers:
            layer.write(random.integers(0, 256, (BLOCKS, PIECE), np.uint8))
        yield layers, request.param


def test_2d_joins_consecutive_blocks_where_it_cannot_join_layers(sidecars, distant_layers):
    sidecar, (layers, _), keys = sidecars("--gpu-copy", "2d"), distant_layers, chain("a", 64)
    with kvring.attach(layers, socket=sidecar.socket) as cache:
        assert cache.save(keys, range(64)).wait() == 64
        cache.load(cache.lookup(keys).wait(), range(64, 128)).wait()
        counted = choices(sidecar, "calls", "fallback_pieces")
        assert counted["load"] == counted["save"] == (LAYERS, 0)
        assert not warnings(sidecar, "falls back")
    assert all(np.array_equal(*np.split(layer.read(), 2)) for layer in layers)


def test_2d_that_can_join_nothing_says_so_once_and_counts_it(sidecars, distant_layers):
    sidecar = sidecars("--gpu-copy", "2d", *web.FLAGS)
    (layers, reason), keys = distant_layers, chain("a", 64)
    with kvring.attach(layers, socket=sidecar.socket) as cache:
        assert cache.save(keys, range(64)).wait() == 64
        for _ in range(2):
            cache.load(cache.lookup(keys).wait(), range(127, 63, -1)).wait()
        (warning,) = warnings(sidecar, "2d falls back")
        assert (reason in warning, "block-major" in warning, sidecar["healthy"]) == (True,) * 3
    assert all(np.array_equal(layer.read()[:64], layer.read()[:63:-1]) for layer in layers)
    counted = [n for name, n in web.metrics(sidecar).items() if "gpu_fallback_pieces" in name]
    assert counted == [sidecar["gpus"][0]["fallback_pieces"]] == [2 * 64 * LAYERS]
    sidecar.stop()
    assert sidecar.log.count("2d falls back") == 1


@stand_in_only
@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        ({"STAND_IN_VERSION": "12040"}, "older than 12.8"),
        ({"STAND_IN_HOST_POINTERS": "0"}, "host pointers"),
    ],
)
def test_batch_that_cannot_be_used_says_so_and_counts_it(on_stand_in, engines, driver, reason):
    sidecar = on_stand_in("--gpu-copy", "batch", **driver)
    engines(sidecar, **SMALL).save(KEYS)
    assert reason in warnings(sidecar, "batch falls back to 2d")[0]
    assert choices(sidecar, "method", "chosen_by", "fallback_pieces")["save"] == (
        "2d",
        "fallback",
        16,
    )
    eventually(lambda: reason in sidecar.log)
