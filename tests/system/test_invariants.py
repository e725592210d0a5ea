"""A sidecar whose bookkeeping has gone wrong stops and says so, and the engine gets no bytes."""

import mmap
import resource
import signal

import numpy as np
import pytest

import kvring
from harness.engine import chain

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 8)
HEADER_BYTES, POOL_BYTES = 2 << 20, 8 << 20
SLOTS_OFFSET = HEADER_BYTES + POOL_BYTES + 4096 + 1024 * 1024
FREE, PUBLISHED = 0, 2

# struct block, in sidecar/store/blocks/table.h
BLOCK = np.dtype(
    {
        "names": ["state", "kind", "pins"],
        "formats": ["u1", "u2", "u4"],
        "offsets": [0, 2, 48],
        "itemsize": 64,
    }
)


@pytest.mark.parametrize(("field", "value"), [("pins", 0), ("state", FREE), ("kind", 1 << 6)])
def test_a_stray_write_to_a_leased_block_stops_the_sidecar_before_the_load(
    sidecars, engines, shm, field, value
):
    sidecar = sidecars("--pool-file", shm / "pool", "--pool-size", POOL_BYTES)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_CORE, (0, 0))
    engine = engines(sidecar)
    engine.save(KEYS)
    hit = engine.cache.lookup(KEYS).wait()
    with (shm / "pool").open("r+b") as file:
        slots = np.frombuffer(mmap.mmap(file.fileno(), 0), BLOCK, 1 + len(KEYS), SLOTS_OFFSET)
    assert (slots[1:]["state"] == PUBLISHED).all()
    assert (slots[1:]["pins"] == 1).all()
    slots[5][field] = value

    engine.clear()
    with pytest.raises(kvring.Error, match="the sidecar went away"):
        engine.cache.load(hit, range(8)).wait()
    assert not engine.memory.read().any()
    assert sidecar.process.wait() == -signal.SIGABRT
    assert "stopping on a broken invariant at sidecar/store/" in sidecar.log
    assert "a leased block is not pinned, not whole, or of another namespace" in sidecar.log

    sidecar.restart()
    engine.await_attach(2)
    assert engine.fetch(KEYS) == (8 if field == "pins" else 4)
