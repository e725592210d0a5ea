import logging
import os

import pytest

from harness.held_copies import HeldCopies
from harness.kv_events import Index
from harness.punctual import PunctualAnswers
from harness.sglang_process import ENVIRONMENT

os.environ |= ENVIRONMENT


@pytest.fixture
def clock(monkeypatch):
    from harness.sglang_rig import Clock

    monkeypatch.setattr("kvring.connector.clock.now", made := Clock())
    return made


@pytest.fixture
def rigs(sidecars, clock, monkeypatch):
    """Makes engines around the real prefix tree. None may hold a page once it is idle."""
    from harness.sglang_rig import Scheduler

    made = []
    PunctualAnswers(monkeypatch)
    monkeypatch.setattr("kvring.sglang.namespace._REATTACH_SECONDS", 60)

    def make(sidecar, *shape, **options):
        made.append(Scheduler(getattr(sidecar, "socket", sidecar), clock, *shape, **options))
        return made[-1]

    yield make
    try:
        for rig in made:
            rig.run()
            rig.assert_nothing_is_held()
    finally:
        for rig in made:
            rig.close()


@pytest.fixture
def routers():
    """Makes a router's index of the engine that publishes at an endpoint."""
    made = []

    def listen(endpoint):
        made.append(Index(endpoint))
        return made[-1].await_greeting()

    yield listen
    for index in made:
        index.close()


@pytest.fixture
def said():
    """The connector's warnings."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("sglang.kvring").addHandler(handler)
    yield warnings
    logging.getLogger("sglang.kvring").removeHandler(handler)


@pytest.fixture
def copies(monkeypatch):
    return HeldCopies(monkeypatch)
