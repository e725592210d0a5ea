import dataclasses
import logging
import os
import types

import pytest

import kvring
from harness.held_copies import HeldCopies
from harness.punctual import PunctualSidecars
from harness.vllm_process import ENVIRONMENT

# torch's threads spin for each other, which is many times slower wherever the cores are shared.
os.environ |= ENVIRONMENT | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def rigs(sidecars, monkeypatch):
    """Makes engines around the real scheduler. None may hold a block once it is idle."""
    from harness.vllm_rig import Clock, Rig

    made, clock = [], Clock()
    monkeypatch.setattr("kvring.connector.clock.now", clock)
    PunctualSidecars(monkeypatch)

    def make(sidecar, *specs, **options):
        made.append(Rig(sidecar.socket, clock, *specs, **options))
        return made[-1]

    yield make
    try:
        for rig in made:
            rig.run()
            rig.assert_all_blocks_are_free()
    finally:
        for rig in made:
            rig.close()


@pytest.fixture
def said():
    """The connector's warnings."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("vllm.kvring").addHandler(handler)
    yield warnings
    logging.getLogger("vllm.kvring").removeHandler(handler)


@pytest.fixture
def ssd(sidecars, folder):
    return sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "16MiB").await_recovery()


@pytest.fixture
def prefetches(monkeypatch):
    """Each with its number of keys."""
    made, prefetch = [], kvring.Cache.prefetch

    def record(cache, keys, **options):
        made.append((prefetch(cache, keys, **options), len(keys)))
        return made[-1][0]

    monkeypatch.setattr(kvring.Cache, "prefetch", record)
    return made


@pytest.fixture
def estimates(monkeypatch):
    """Probes say that any read takes its `seconds`."""
    said, value = types.SimpleNamespace(seconds=0), kvring.Probe._value
    monkeypatch.setattr(
        kvring.Probe, "_value", lambda it: dataclasses.replace(value(it), seconds=said.seconds)
    )
    return said


@pytest.fixture
def slow_reads(estimates):
    estimates.seconds = 60


@pytest.fixture
def copies(monkeypatch):
    return HeldCopies(monkeypatch)
