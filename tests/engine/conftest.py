import logging
import os

import pytest

from harness.held_copies import HeldCopies
from harness.vllm_process import ENVIRONMENT

os.environ |= ENVIRONMENT


@pytest.fixture
def rigs(sidecars, monkeypatch):
    """Makes engines around the real scheduler. None may hold a block once it is idle."""
    from harness.vllm_rig import Clock, Rig

    made, clock = [], Clock()
    monkeypatch.setattr("kvring.vllm.clock.now", clock)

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
def copies(monkeypatch):
    return HeldCopies(monkeypatch)
