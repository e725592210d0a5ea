"""An engine's GPU through driver calls: the stand-in's, or with TEST_GPU=real a real one's."""

import contextlib
import ctypes
import functools
import gc
import os
import threading
from collections import Counter
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from harness.sidecar import BUILD

IS_REAL = os.environ.get("TEST_GPU") == "real"
STAND_IN = BUILD / "tests/stand-in"
CHUNK = 2 << 20

stand_in_only = pytest.mark.skipif(IS_REAL, reason="a real driver cannot be made to fail at will")

if not IS_REAL:  # for the sidecars
    os.environ["LD_LIBRARY_PATH"] = str(STAND_IN)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)


@functools.cache
def driver():
    if not IS_REAL and not (STAND_IN / "libcuda.so.1").exists():
        pytest.skip("this build has no cuda.h")
    library = ctypes.CDLL("libcuda.so.1" if IS_REAL else str(STAND_IN / "libcuda.so.1"))
    assert library.cuInit(0) == 0
    return library


@functools.cache
def context(ordinal):
    handle = c_void_p()
    assert driver().cuDevicePrimaryCtxRetain(byref(handle), ordinal) == 0
    return handle


def attempt(name, *arguments, ordinal=0):
    """The context is current only meanwhile, so the library cannot lean on the test's."""
    assert driver().cuCtxPushCurrent_v2(context(ordinal)) == 0
    result = getattr(driver(), name)(*arguments)
    driver().cuCtxPopCurrent_v2(byref(c_void_p()))
    return result


def call(name, *arguments, ordinal=0):
    result = attempt(name, *arguments, ordinal=ordinal)
    assert result == 0, f"{name} gave {result}"


def calls(faults):
    """What the stand-in has logged in a faults folder."""
    path = faults / "calls"
    return Counter(path.read_text().split() if path.exists() else [])


def copies(faults):
    return Counter({name: n for name, n in calls(faults).items() if name.endswith("Async")})


def free_bytes():
    free = c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
    return free.value


@contextlib.contextmanager
def allocated(size):
    """Gives the address of memory that is not touched, so on the stand-in it costs no RAM."""
    base = c_uint64()
    call("cuMemAlloc_v2", byref(base), c_size_t(size))
    try:
        yield base.value
    finally:
        call("cuMemFree_v2", base)


@contextlib.contextmanager
def no_collection():
    """Freeing GPU memory waits for the device, so the collector must not do it just now."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Stream:
    def __init__(self):
        self.handle = c_void_p()
        call("cuStreamCreate", byref(self.handle), 1)
        self.cuda_stream = self.handle.value

    @contextlib.contextmanager
    def busy(self):
        """As if a long kernel ran: what the stream is given meanwhile waits."""
        finished = threading.Event()
        kernel = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: finished.wait(30) and None)
        with no_collection():
            call("cuLaunchHostFunc", self.handle, kernel, None)
            try:
                yield
            finally:
                finished.set()
                call("cuStreamSynchronize", self.handle)

    def fill(self, memory, value):
        size = c_size_t(memory.size)
        call("cuMemsetD8Async", c_uint64(memory.address), ctypes.c_ubyte(value), size, self.handle)

    @contextlib.contextmanager
    def capturing(self):
        with no_collection():
            call("cuStreamBeginCapture_v2", self.handle, 0)
            try:
                yield
            finally:
                call("cuStreamEndCapture", self.handle, byref(c_void_p()))


class Tensor:
    """A numpy view's shape and strides, moved onto the GPU."""

    def __init__(self, memory, view, offset):
        self.memory, self.dtype = memory, view.dtype
        address = view.__array_interface__["data"][0] + offset
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": (address, False)}


class GpuMemory:
    """From cuMemAlloc, and not at its start, as a caching allocator hands it out."""

    route = "cuda-ipc"

    def __init__(self, size, ordinal=0):
        self.size, self.call = size, functools.partial(call, ordinal=ordinal)
        self.undo = []
        self.address = self.allocate(ordinal)
        self.write(np.zeros(size, np.uint8))

    def allocate(self, ordinal):
        base = c_uint64()
        self.call("cuMemAlloc_v2", byref(base), c_size_t(self.size + CHUNK))
        self.undo.append(("cuMemFree_v2", base))
        return base.value + 512

    def free(self):
        while self.undo:
            self.call(*self.undo.pop())

    __del__ = free

    def read(self):
        data = np.empty(self.size, np.uint8)
        self.call(
            "cuMemcpyDtoH_v2",
            c_void_p(data.ctypes.data),
            c_uint64(self.address),
            c_size_t(self.size),
        )
        return data

    def write(self, data):
        self.call(
            "cuMemcpyHtoD_v2",
            c_uint64(self.address),
            c_void_p(data.ctypes.data),
            c_size_t(self.size),
        )
        self.call("cuStreamSynchronize", None)

    def view(self, shape_it):
        flat = np.empty(self.size, np.uint8)

        def moved(item):
            if isinstance(item, list | tuple):
                return type(item)(map(moved, item))
            return Tensor(self, item, self.address - flat.ctypes.data)

        return moved(shape_it(flat))


class VmmMemory(GpuMemory):
    """In chunks, and across the border of the first two."""

    route = "cuda-vmm"
    handle_types = 1  # a file descriptor

    def allocate(self, ordinal):
        base, zero, chunk = c_uint64(), c_uint64(0), c_size_t(CHUNK)
        size = c_size_t((self.size // CHUNK + 2) * CHUNK)
        self.call("cuMemAddressReserve", byref(base), size, zero, zero, zero)
        self.undo.append(("cuMemAddressFree", base, size))
        properties = (c_int * 8)(1, self.handle_types, 1, ordinal)  # pinned, on this device
        for address in map(c_uint64, range(base.value, base.value + size.value, CHUNK)):
            handle = c_uint64()
            self.call("cuMemCreate", byref(handle), chunk, properties, zero)
            self.call("cuMemMap", address, chunk, zero, handle, zero)
            self.call("cuMemRelease", handle)
            self.undo.append(("cuMemUnmap", address, chunk))
        self.call("cuMemSetAccess", base, size, (c_int * 3)(1, ordinal, 3), c_size_t(1))
        return base.value + CHUNK - 2560


class UnexportableMemory(VmmMemory):
    route = "staged"
    handle_types = 0


KINDS = {"cuda-ipc": GpuMemory, "cuda-vmm": VmmMemory, "cuda-staged": UnexportableMemory}
