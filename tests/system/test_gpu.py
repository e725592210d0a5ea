"""What only GPU memory has. test_client.py and test_layouts.py run on it too."""

import contextlib
import errno
import functools
import os
import subprocess
import sys
import threading
import time
from ctypes import c_uint64, create_string_buffer
from pathlib import Path

import numpy as np
import pytest

import kvring
from harness import gpu, raw_client
from harness.engine import chain
from harness.gpu import GpuMemory, Stream, VmmMemory, calls, stand_in_only
from harness.sidecar import ROOT, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 8)
GPU_FAILURE = 3


@pytest.fixture(params=gpu.KINDS)
def memory(request):
    return gpu.KINDS[request.param]


@pytest.fixture
def start(on_stand_in):
    return on_stand_in


def await_second_slab(sidecar):
    eventually(lambda: sidecar["pool"]["ready_bytes"] > 256 << 20, "the second slab is prefaulted")


# ---- Ordering ----


def test_a_save_stores_what_the_engines_kernel_has_yet_to_write(sidecar, engines, memory):
    engine, stream = engines(sidecar, memory=memory), Stream()
    engine.save(chain("warm", 1))
    with stream.busy():
        stream.fill(engine.memory, 7)
        save = engine.cache.save(KEYS, range(8), stream=stream, timeout=60)
        other = engine.cache.save(chain("b", 2), range(2), stream=Stream())
        assert other.wait() == 2  # its own stream is free, so it passes
        assert not save.done()
    assert save.wait() == 8
    engine.clear()
    engine.cache.load(engine.cache.lookup(KEYS).wait(), range(8)).wait()
    assert (engine.memory.read().reshape(engine.shape)[:, :8] == 7).all()


def test_loaded_bytes_survive_the_zeroing_that_the_engine_had_queued(sidecar, engines, memory):
    engine, stream = engines(sidecar, memory=memory), Stream()
    engine.save(KEYS)
    with stream.busy(), engine.cache.lookup(KEYS).wait() as hit:
        stream.fill(engine.memory, 0)
        load = engine.cache.load(hit, range(20, 28), stream=stream, timeout=60)
        with contextlib.suppress(TimeoutError):
            load.wait(0.2)
    load.wait()
    assert engine.holds(KEYS, range(20, 28))


def test_a_load_that_times_out_behind_its_fence_never_writes(sidecar, engines, memory):
    engine, stream = engines(sidecar, memory=memory), Stream()
    engine.save(KEYS)
    engine.clear()
    with stream.busy(), pytest.raises(kvring.Error, match="fence was not reached"):
        engine.cache.load(
            engine.cache.lookup(KEYS).wait(), range(8), stream=stream, timeout=0.1
        ).wait()
    eventually(lambda: sidecar["pins"] == 0)
    assert not engine.memory.read().any()


def test_a_graph_capture_is_neither_joined_nor_broken(sidecar, engines, memory):
    engine, captured, other = engines(sidecar, memory=memory), Stream(), Stream()
    engine.save(chain("warm", 1))
    with captured.capturing():
        refused = engine.cache.save(KEYS, range(8), stream=captured)
        assert (refused.wait(), "capturing" in str(refused.error)) == (0, True)
        assert engine.cache.save(KEYS, range(8), stream=other).wait() == 8


# ---- Copy methods ----

LAYERED = {"blocks": 300, "layers": 3, "piece": 1024}


@pytest.mark.parametrize("method", ["auto", "batch", "2d", "plain"])
@pytest.mark.parametrize("kind", [GpuMemory, VmmMemory])
def test_every_method_is_exact_across_slabs_and_strides(sidecars, method, kind):
    sidecar = sidecars("--gpu-copy", method, "--pool-size", "288MiB")
    await_second_slab(sidecar)
    filler = np.frombuffer(kvring.alloc(1 << 20), np.uint8).reshape(1, -1)
    with kvring.attach(filler, socket=sidecar.socket) as cache:
        assert cache.save(chain("filler", 255), [0] * 255).wait() == 255

    def layers(flat):
        return list(flat.reshape(5, 2, 64, 4000).swapaxes(1, 2)[..., :3993])

    kv, keys = kind(5 * 2 * 64 * 4000), chain("a", 30)
    kv.write(expected := np.random.default_rng(1).integers(0, 256, kv.size, np.uint8))
    with kvring.attach(kv.view(layers), socket=sidecar.socket) as cache:
        assert cache.save(keys, range(30)).wait() == 30
        for targets, by_layer in ((list(range(32, 62)), True), (list(range(63, 33, -1)), False)):
            cache.load(cache.lookup(keys).wait(), targets, by_layer=by_layer).wait()
            for layer in layers(expected):
                layer[targets] = layer[:30]
            assert np.array_equal(kv.read(), expected)
    eventually(lambda: sidecar["gpus"][0]["pinned_bytes"] == 288 << 20)


@stand_in_only
@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        ({"STAND_IN_VERSION": "13000"}, {"cuMemcpyBatchAsync": 3}),
        ({"STAND_IN_VERSION": "12080"}, {"cuMemcpyBatchAsync": 3}),
        ({"STAND_IN_VERSION": "12040"}, {"cuMemcpy2DAsync": 3}),
        ({"STAND_IN_CAPABILITY": "10"}, {"cuMemcpyBatchAsync": 3}),
        ({"STAND_IN_HOST_POINTERS": "0"}, {"cuMemcpy2DAsync": 3}),
    ],
)
def test_a_load_of_256_blocks_is_one_call_a_layer_on_any_driver(
    start, engines, faults, driver, expected
):
    sidecar = start("--gpu-copy", "batch", **driver)
    engine, keys = engines(sidecar, memory=GpuMemory, **LAYERED), chain("a", 256)
    engine.save(keys)
    before = calls(faults)
    engine.cache.load(engine.cache.lookup(keys).wait(), range(20, 276), by_layer=True).wait()
    assert engine.holds(keys, range(20, 276))
    assert {name: n for name, n in (calls(faults) - before).items() if "Memcpy" in name} == expected


def test_the_benchmark_counts_calls_and_times_no_stand_in():
    gpu.driver()
    result = run("kvring-bench", "gpu", "--rounds", 1, "--blocks", 4)
    assert result.returncode == 0, result.stderr
    assert "LBHNC" in result.stdout
    assert "timing" in result.stdout.partition("the choices of auto")[2]
    assert ("GB/s" in result.stdout) == gpu.IS_REAL


# ---- Attaching ----


@stand_in_only
def test_a_gpu_is_known_by_uuid_and_untouched_until_an_engine_uses_it(start, engines, faults):
    sidecar = start("--gpu-copy", "batch", CUDA_VISIBLE_DEVICES="1,0")
    engines(sidecar).save(KEYS)
    assert not calls(faults)
    for ordinal in (0, 1):
        assert (
            engines(sidecar, memory=functools.partial(GpuMemory, ordinal=ordinal)).fetch(KEYS) == 8
        )
        assert calls(faults)["cuDevicePrimaryCtxRetain"] == ordinal + 1
    assert [found["uuid"][:8] for found in sidecar["gpus"]] == ["GPU-a0a0", "GPU-a1a1"]
    assert calls(faults)["cuMemHostRegister"] == 1


@stand_in_only
@pytest.mark.parametrize(
    ("kind", "fault", "reason"),
    [
        (GpuMemory, ("cuIpcOpenMemHandle", "201"), "host's PID namespace"),
        (VmmMemory, ("cuMemMap", "2"), "CUDA_ERROR_OUT_OF_MEMORY"),
        (GpuMemory, ("cuDevicePrimaryCtxRetain", "46"), "not exclusive"),
        (GpuMemory, ("cuMemHostRegister", "2"), "cuMemHostRegister gave"),
        (GpuMemory, ("cuInit", "34"), "cuInit gave"),
        (GpuMemory, None, "give kvringd every GPU"),
    ],
)
def test_memory_that_the_sidecar_cannot_reach_is_staged_with_the_reason(
    start, engines, faults, kind, fault, reason
):
    if fault:
        (faults / fault[0]).write_text(fault[1])
    sidecar = start(CUDA_VISIBLE_DEVICES="0" if fault else "1")
    engine = engines(sidecar, memory=kind)
    status = engine.cache.status()
    assert (status.connected, status.route) == (True, "staged")
    assert reason in status.staged_because
    assert reason in sidecar.ctl("clients")[0]["staged_because"]
    assert engine.save(KEYS) == engine.fetch(KEYS) == 8


@stand_in_only
def test_a_gpu_with_no_room_for_the_sidecars_context_is_served_staged(start, engines, leave_free):
    leave_free(500 << 20)
    engine = engines(start(), memory=GpuMemory)
    assert "OUT_OF_MEMORY (2); kvringd needs some 600MiB" in engine.cache.status().staged_because
    assert engine.save(KEYS) == engine.fetch(KEYS) == 8


def test_a_layout_beyond_its_allocation_or_on_two_devices_is_refused(sidecar, memory):
    kv = memory(4096)
    (beyond,) = kv.view(lambda flat: [np.lib.stride_tricks.as_strided(flat, (2, 8), (1 << 36, 1))])
    with pytest.raises(kvring.UsageError, match="leaves its GPU allocation"):
        kvring.attach(beyond, socket=sidecar.socket)
    with pytest.raises(kvring.UsageError, match="different devices"):
        kvring.attach(
            [kv.view(lambda flat: flat.reshape(2, -1)), np.zeros((2, 8))], socket=sidecar.socket
        )


def test_the_sidecar_measures_an_allocation_itself(sidecar):
    kv, handle, uuid = GpuMemory(4096), create_string_buffer(64), create_string_buffer(16)
    gpu.call("cuIpcGetMemHandle", handle, c_uint64(kv.address - 512))
    gpu.call("cuDeviceGetUuid_v2", uuid, 0)
    with raw_client.RawClient(sidecar.socket) as client:
        client.send_attach(raw_client.description(size=1 << 36, gpu=uuid.raw, handle=handle.raw))
        assert f"not the {1 << 36} claimed" in client.goodbye()


def test_two_clients_of_one_allocation_do_not_unmap_each_other(sidecar, engines):
    engine = engines(sidecar, memory=GpuMemory)
    kvring.attach(
        engine.memory.view(lambda flat: flat.reshape(8, -1)), socket=sidecar.socket
    ).close()
    assert engine.save(KEYS) == engine.fetch(KEYS) == 8


@stand_in_only
def test_a_recurring_handle_never_reaches_the_memory_that_it_named_before(sidecar, engines):
    with kvring.attach(
        (old := GpuMemory(4096)).view(lambda f: f.reshape(2, -1)), socket=sidecar.socket
    ) as stale:
        old.free()
        threading.Timer(0.3, stale.close).start()
        engine = engines(sidecar, memory=GpuMemory)
        assert engine.cache.status().route == "cuda-ipc"
        assert engine.save(KEYS) == engine.fetch(KEYS) == 8


ENGINE = """
import sys, time
from harness import gpu
from harness.engine import Engine, chain

engine = Engine(sys.argv[1], memory=gpu.KINDS[sys.argv[2]], instance="doomed")
print(engine.save(chain("a", 8)), flush=True)
time.sleep(100)
"""


def save_and_die(sidecar, kind):
    env = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT / 'tests'}"}
    command = [sys.executable, "-c", ENGINE, sidecar.socket, kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as engine:
        stored = engine.stdout.readline()
        engine.kill()
    assert stored == b"8\n"


@pytest.mark.parametrize("kind", ["cuda-ipc", "cuda-vmm"])
def test_a_dead_engines_memory_is_unmapped_and_its_blocks_stay(start, engines, kind):
    sidecar = start()
    save_and_die(sidecar, kind)
    eventually(lambda: not sidecar.client_resources())
    assert engines(sidecar, memory=GpuMemory).fetch(KEYS) == 8


@stand_in_only
def test_a_close_returns_only_once_the_sidecar_has_unmapped(start, engines, faults):
    sidecar = start()
    engine = engines(sidecar, memory=GpuMemory)
    (faults / "cuIpcCloseMemHandle").write_text("block")
    threading.Timer(0.3, (faults / "cuIpcCloseMemHandle").unlink).start()
    engine.cache.close()
    assert "stand-in-gpu" not in Path(f"/proc/{sidecar.process.pid}/maps").read_text()


@stand_in_only
def test_a_close_during_an_attach_waits_for_that_mapping_too(start, engines, faults):
    sidecar = start()
    (faults / "cuMemGetAddressRange").write_text("block")
    engine = engines(sidecar, memory=GpuMemory, timeout=0.01)
    eventually(lambda: calls(faults)["cuMemGetAddressRange"])
    threading.Timer(0.3, (faults / "cuMemGetAddressRange").unlink).start()
    engine.cache.close()
    assert "stand-in-gpu" not in Path(f"/proc/{sidecar.process.pid}/maps").read_text()


# ---- A failing driver ----


@stand_in_only
def test_when_the_pool_cannot_all_be_pinned_engines_go_on_staged(start, engines, faults):
    sidecar = start("--pool-size", "288MiB", "--gpu-copy", "batch")
    await_second_slab(sidecar)
    (faults / "cuStreamCreate").write_text("block")  # which follows the first slab
    engine = engines(sidecar, blocks=8, layers=1, piece=1 << 20, memory=GpuMemory, timeout=0.01)
    eventually(lambda: calls(faults)["cuStreamCreate"])
    (faults / "cuMemHostRegister").write_text("2")
    (faults / "cuStreamCreate").unlink()
    engine.await_attach(1)
    assert engine.fetch(KEYS) == 0
    assert engine.cache.save(chain("more than a slab", 270), [0] * 270).wait() < 270
    engine.await_attach(2)
    assert "cannot be pinned" in engine.cache.status().staged_because
    assert engine.save(KEYS) == engine.fetch(KEYS) == 8


@stand_in_only
def test_a_copy_that_has_ended_does_not_wait_while_the_next_one_pins(start, engines, faults):
    sidecar = start("--pool-size", "288MiB", "--gpu-copy", "batch")
    await_second_slab(sidecar)
    shape = {"blocks": 40, "layers": 2, "piece": 1 << 19}
    on_host, in_second_slab, in_first_slab = engines(sidecar, **shape), KEYS, chain("b", 2)
    for keys in (in_second_slab, chain("the rest of that slab", 40), in_first_slab):
        on_host.save(keys)
    (faults / "cuStreamCreate").write_text("block")  # which follows the first slab
    engine = engines(sidecar, **shape, memory=GpuMemory, timeout=0.01)
    eventually(lambda: calls(faults)["cuStreamCreate"])
    for call in ("cuMemHostRegister", "cuMemcpyBatchAsync"):
        (faults / call).write_text("block")
    (faults / "cuStreamCreate").unlink()
    engine.await_attach(1)
    first = engine.cache.load(engine.cache.lookup(in_first_slab).wait(), [0, 1])
    eventually(lambda: calls(faults)["cuMemcpyBatchAsync"])
    second = engine.cache.load(engine.cache.lookup(in_second_slab).wait(), range(2, 10))
    eventually(lambda: sidecar["running_operations"] == 2)
    (faults / "cuMemcpyBatchAsync").unlink()
    first.wait(20)
    assert not second.done()
    (faults / "cuMemHostRegister").unlink()
    second.wait()


@stand_in_only
def test_a_driver_that_does_not_start_is_named(start, engines, faults):
    sidecar = start()
    (faults / "cuInit").write_text("block")
    engine = engines(sidecar, memory=GpuMemory, timeout=0.01)
    eventually(
        lambda: "cuInit has been in the driver" in str(sidecar.ask("status").get("problems"))
    )
    (faults / "cuInit").unlink()
    engine.await_attach(1)
    assert sidecar["healthy"]


@stand_in_only
def test_memory_that_cannot_be_unmapped_ends_the_sidecar(start, faults):
    sidecar = start()
    (faults / "cuMemUnmap").write_text("1")
    save_and_die(sidecar, "cuda-vmm")
    assert sidecar.process.wait(20) == GPU_FAILURE
    assert "cuMemUnmap" in sidecar.log


@stand_in_only
def test_a_context_that_was_lost_while_idle_ends_the_sidecar_at_the_next_attach(
    start, engines, faults
):
    sidecar = start()
    engines(sidecar, memory=GpuMemory)
    for call in ("cuIpcOpenMemHandle", "cuEventQuery"):
        (faults / call).write_text("700")
    late = engines(sidecar, memory=GpuMemory)
    assert (sidecar.process.wait(20), late.cache.status().route) == (GPU_FAILURE, "cuda-ipc")


@stand_in_only
def test_an_unmapping_that_blocks_is_named_and_stops_nobody_else(start, engines, faults):
    sidecar = start()
    (faults / "cuIpcCloseMemHandle").write_text("block")
    save_and_die(sidecar, "cuda-ipc")
    (problem,) = eventually(lambda: sidecar["problems"])
    assert "unmapping memory for instance doomed has been in the driver" in problem
    assert run("ipcctl", "health", "--socket", sidecar.socket).returncode == 0
    assert engines(sidecar, memory=GpuMemory).fetch(KEYS) == 8
    (faults / "cuIpcCloseMemHandle").unlink()
    eventually(lambda: sidecar["healthy"])


@stand_in_only
@pytest.mark.parametrize(
    ("kind", "call"), [("cuda-ipc", "cuIpcCloseMemHandle"), ("cuda-vmm", "cuMemUnmap")]
)
def test_an_unmapping_that_outlasts_the_timeout_ends_the_sidecar(start, faults, kind, call):
    sidecar = start("--gpu-timeout", "1s", "--gpu-copy", "batch")
    (faults / call).write_text("block")
    save_and_die(sidecar, kind)
    assert sidecar.process.wait(20) == GPU_FAILURE
    assert "unmapping memory for instance doomed did not end within --gpu-timeout" in sidecar.log


@stand_in_only
def test_a_load_does_not_queue_behind_a_save(start, engines, faults):
    engine = engines(start("--gpu-copy", "plain"), memory=GpuMemory)
    engine.save(KEYS)
    (faults / "cuMemcpyDtoHAsync").write_text("block")
    save = engine.cache.save(chain("b", 8), range(8))
    assert (engine.fetch(KEYS), save.done()) == (8, False)
    (faults / "cuMemcpyDtoHAsync").unlink()
    assert save.wait() == 8


@stand_in_only
def test_a_refused_copy_fails_its_operation_and_publishes_nothing(start, engines, faults):
    sidecar = start("--gpu-copy", "batch")
    engine = engines(sidecar, memory=GpuMemory)
    engine.save(KEYS)
    (faults / "cuMemcpyBatchAsync").write_text("1")
    save = engine.cache.save(chain("b", 8), range(8))
    assert (save.wait(), save.error.errno, sidecar["used_bytes"]) == (0, errno.EIO, 8 * 4096)
    with pytest.raises(kvring.Error, match="GPU driver refused"):
        engine.fetch(KEYS)
    assert "CUDA_ERROR_INVALID_VALUE" in sidecar["problems"][0]
    (faults / "cuMemcpyBatchAsync").unlink()
    assert engine.fetch(KEYS) == 8


@stand_in_only
@pytest.mark.parametrize(
    ("fault", "said"), [("700", "ILLEGAL_ADDRESS"), ("block", "--gpu-timeout")]
)
def test_after_a_sticky_error_or_a_hung_copy_the_sidecar_exits_and_keeps_its_pool(
    start, engines, faults, shm, fault, said
):
    sidecar = start("--pool-file", shm / "pool", "--gpu-timeout", "1s", "--gpu-copy", "batch")
    engine = engines(sidecar, memory=GpuMemory)
    engine.save(KEYS)
    (faults / "stream").write_text(fault)
    alive_at = time.monotonic()
    load = engine.cache.load(engine.cache.lookup(KEYS).wait(), range(8), timeout=60)

    def has_died():
        nonlocal alive_at
        now = time.monotonic()
        if sidecar.process.poll() is None:
            alive_at = now
        return sidecar.process.returncode

    assert eventually(has_died) == GPU_FAILURE
    with pytest.raises(kvring.Error, match="went away"):
        load.wait()
    assert time.monotonic() - alive_at > 0.5  # its blocks were kept while a last DMA could land
    assert said in sidecar.log

    (faults / "stream").unlink()
    sidecar.start()
    engine.await_attach(2)
    assert "waiting for the last process's GPU and RDMA copies" in sidecar.log
    assert engine.fetch(KEYS) == 8


@pytest.mark.skipif(not gpu.IS_REAL, reason="torch needs a real GPU")
def test_torch_tensors_from_the_caching_allocator_make_a_round_trip(sidecars):
    torch = pytest.importorskip("torch")
    sidecar = sidecars("--pool-size", "256MiB")
    layers = [torch.zeros(2, 64, 16, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in range(8)]
    views = [layer.transpose(0, 1) for layer in layers]
    with (
        kvring.attach(views, socket=sidecar.socket) as cache,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        assert cache.status().route in ("cuda-ipc", "cuda-vmm")
        views[0][:8].normal_().zero_()  # loading a kernel could wait the sleep out
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        for view in views:
            view[:8].normal_()
        assert cache.save(KEYS, range(8)).wait() == 8
        cache.load(cache.lookup(KEYS).wait(), range(40, 48)).wait()
        assert all(view[:8].any() and torch.equal(view[:8], view[40:48]) for view in views)
