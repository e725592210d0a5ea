"""The control thread polls only the clients that have work, and the others wake it."""

import contextlib
import resource
import threading

import pytest

from harness.engine import chain
from harness.sidecar import eventually

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("shared", 2)
SMALL = {"blocks": 4, "layers": 1, "piece": 4096}
IDLE = 150  # more than one look at the doorbells reports


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def kept_busy(engine):
    done = threading.Event()

    def look_up():
        while not done.is_set():
            engine.cache.lookup(KEYS).wait().release()

    thread = threading.Thread(target=look_up)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.usefixtures("many_descriptors")
@pytest.mark.parametrize("is_busy", [False, True], ids=["asleep", "busy"])
def test_every_idle_client_is_served_when_it_wakes(sidecars, engines, is_busy):
    # With a second of polling, the control thread never sleeps beside the busy client.
    sidecar = sidecars("--poll-time", "1s") if is_busy else sidecars()
    idle = [engines(sidecar, **SMALL) for _ in range(IDLE)]
    bystander = engines(sidecar, **SMALL)
    assert bystander.save(KEYS) == 2

    def await_idling():
        eventually(lambda: all(ring["sidecar_sleeps"] for ring in sidecar.ctl("rings")[:IDLE]))

    with kept_busy(bystander) if is_busy else contextlib.nullcontext():
        await_idling()
        assert [engine.fetch(KEYS) for engine in idle] == [2] * IDLE
        await_idling()
        with sidecar.stuck("control"):
            lookups = [engine.cache.lookup(KEYS) for engine in idle]
        for lookup in lookups:
            with lookup.wait() as hit:
                assert hit.count == 2


@pytest.mark.usefixtures("many_descriptors")
def test_reports_name_each_of_many_clients_once_and_in_order(sidecar, engines):
    names = [f"engine-{number}" for number in range(IDLE // 2)]
    for name in names:
        shards = [
            engines(sidecar, instance=name, shard=shard, shards=2, factors={"model": name}, **SMALL)
            for shard in range(2)
        ]
        assert shards[0].fetch(KEYS) == 0
    assert [client["instance"] for client in sidecar.ctl("clients")[::2]] == names
    assert [namespace["model"] for namespace in sidecar.ctl("namespaces")] == names
    assert [instance["instance"] for instance in sidecar.ctl("why")] == names
    assert len(sidecar.ctl("why", names[-1])[0]["near_namespaces"]) == 3
    assert sidecar["clients"] == IDLE
