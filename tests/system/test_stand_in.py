"""The stand-in driver keeps to cuda.h. With TEST_GPU=real these check that reading of cuda.h."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from harness import gpu
from harness.gpu import GpuMemory, Stream, attempt, call

INVALID_VALUE, OUT_OF_MEMORY, NOT_REGISTERED = 1, 2, 713
HOST, DEVICE, UNIFIED = 1, 2, 4
MAX_PITCH = 2**31 - 1


def side(kind, address, pitch, x=0, y=0):
    """Half of a CUDA_MEMCPY2D."""
    return [x, y, kind, *((address, 0) if kind == HOST else (0, address)), 0, pitch]


def copy_2d(source, target, width, height):
    stream = Stream()
    result = attempt(
        "cuMemcpy2DAsync_v2", (c_uint64 * 16)(*source, *target, width, height), stream.handle
    )
    call("cuStreamSynchronize", stream.handle)
    return result


def test_a_2d_copy_takes_offsets_pageable_memory_and_two_device_sides():
    data, first, second = np.arange(256, dtype=np.uint8), GpuMemory(4096), GpuMemory(4096)
    assert (
        copy_2d(side(HOST, data.ctypes.data, 16, 2, 1), side(DEVICE, first.address, 512), 3, 2) == 0
    )
    assert copy_2d(side(DEVICE, first.address, 512), side(UNIFIED, second.address, 512), 3, 2) == 0
    assert second.read().reshape(8, -1)[:2, :3].tolist() == [[18, 19, 20], [34, 35, 36]]
    assert (
        copy_2d(side(HOST, data.ctypes.data, 4, 2), side(DEVICE, first.address, 512), 3, 2)
        == INVALID_VALUE
    )


def test_a_pitch_beyond_the_limit_is_refused():
    data = np.zeros(16, np.uint8)
    with gpu.allocated(MAX_PITCH + 4096) as address:
        for pitch, expected in ((MAX_PITCH, 0), (MAX_PITCH + 1, INVALID_VALUE)):
            assert (
                copy_2d(side(HOST, data.ctypes.data, 8), side(DEVICE, address, pitch), 8, 2)
                == expected
            )


def test_a_batch_may_be_large_mix_directions_and_have_several_attributes():
    function, count = c_void_p(), 5000
    call("cuGetProcAddress_v2", b"cuMemcpyBatchAsync", byref(function), 12080, c_uint64(0), None)
    if not function:
        pytest.skip("this driver has no batched copy")
    gpu.driver().batch = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 9)(function.value)
    memory, stream, data = GpuMemory(count), Stream(), np.full(count, 7, np.uint8)
    offsets = np.arange(count, dtype=np.uint64)
    targets, sources = offsets + memory.address, offsets + data.ctypes.data
    targets[0], sources[0] = sources[0], targets[0]
    sizes = np.ones(count, np.uint64)
    attributes = (ctypes.c_int * 12)(1, 0, 0, 0, 0, 0, 3)  # in stream order, then in any
    lists = [array.ctypes.data for array in (targets, sources, sizes)]

    def batch(starts, on):
        return attempt(
            "batch", *lists, count, attributes, (c_size_t * 2)(*starts), 2, byref(c_size_t()), on
        )

    assert batch((1, 2), stream.handle) == batch((0, 1), None) == INVALID_VALUE
    assert batch((0, 1), stream.handle) == 0
    call("cuStreamSynchronize", stream.handle)
    assert memory.read().tolist() == data.tolist() == [0] + [7] * (count - 1)


def test_default_flags_and_the_per_thread_stream_are_accepted():
    stream, event, data = c_void_p(), c_void_p(), np.zeros(8192, np.uint8)
    call("cuStreamCreate", byref(stream), 0)
    call("cuEventCreate", byref(event), 0)
    for on in (stream, c_void_p(2)):
        call("cuEventRecord", event, on)
        call("cuEventSynchronize", event)
    call("cuEventDestroy_v2", event)
    call("cuStreamDestroy_v2", stream)
    call("cuMemHostRegister_v2", c_void_p(data.ctypes.data), c_size_t(data.size), 0)
    call("cuMemHostUnregister", c_void_p(data.ctypes.data))
    assert attempt("cuMemHostUnregister", c_void_p(data.ctypes.data)) == NOT_REGISTERED


@gpu.stand_in_only
@pytest.mark.parametrize("kind", [GpuMemory, gpu.VmmMemory])
def test_allocations_use_up_the_memory_until_they_are_freed(kind):
    with gpu.no_collection():
        before = gpu.free_bytes()
        memory = kind(8 << 20)
        assert gpu.free_bytes() <= before - memory.size
        assert attempt("cuMemAlloc_v2", byref(c_uint64()), c_size_t(before)) == OUT_OF_MEMORY
        memory.free()
        assert gpu.free_bytes() == before
