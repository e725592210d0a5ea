"""`ipcctl why` names what ended each hit."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.ring_file import PAGE, SUMMARIES
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 8)


def why(sidecar, instance="e"):
    (answer,) = sidecar.ctl("why", instance)
    return answer


def causes(sidecar):
    return {row["cause"]: row["keys"] for row in why(sidecar)["misses"] if row["keys"]}


def told(sidecar):
    return run("ipcctl", "why", "--socket", sidecar.socket).stdout


def differences(sidecar):
    near = why(sidecar)["near_namespaces"][0]
    return near["missed_keys_held"], [tuple(row.values()) for row in near["differences"]]


def test_keys_that_were_never_saved_evicted_or_dropped(sidecars, engines):
    sidecar = sidecars("--pool-size", "40KiB")
    assert "No engine is attached" in told(sidecar)
    engine = engines(sidecar, instance="e")
    engine.save(KEYS[:6])
    assert (engine.fetch(KEYS[:6]), causes(sidecar)) == (6, {})
    assert (engine.fetch(KEYS), causes(sidecar)) == (6, {"never_saved": 2})
    engine.save(chain("b", 7))
    assert (engine.fetch(KEYS[:6]), causes(sidecar)["evicted"]) == (3, 3)
    sidecar.ctl("drop", why(sidecar)["namespace"])
    assert (engine.fetch(chain("b", 7)), causes(sidecar)["dropped"]) == (0, 7)
    assert (engine.save(chain("c", 14)), engine.fetch(chain("c", 14))) == (10, 10)
    assert causes(sidecar)["no_room"] == 4
    assert "25 of 41 keys hit, in 5 lookups" in told(sidecar)
    assert "raise --pool-size" in told(sidecar)


def test_a_shard_that_has_not_attached_has_not_saved_or_never_did(sidecars, engines):
    sidecar = sidecars("--shard-timeout", "1s")
    first = engines(sidecar, instance="e", shard=0, shards=3)
    first.fetch(KEYS)
    assert "shards [1,2] have not attached" in told(sidecar)
    second, _ = (engines(sidecar, instance="e", shard=shard, shards=3) for shard in (1, 2))
    first.save(KEYS), second.save(KEYS), first.fetch(KEYS)
    assert why(sidecar)["unsaved_shards"] == [2] or sidecar["expired_blocks"]
    eventually(lambda: sidecar["expired_blocks"] >= 8)
    first.fetch(KEYS)
    assert causes(sidecar) == {"shard_missing": 24}


def test_a_deadline_and_a_failing_disk(sidecars, engines, disk):
    sidecar = sidecars("--ssd-dir", disk.path, "--ssd-size", "3MiB")
    engine = engines(sidecar, instance="e")
    engine.save(KEYS), engine.save(chain("b", 5)), sidecar.ctl("evict")
    disk.hold("read", SUMMARIES + 5 * PAGE, count=len(KEYS))
    assert engine.fetch(KEYS, timeout=0.2) == 0
    eventually(lambda: causes(sidecar) == {"deadline": 8})
    disk.release()
    eventually(lambda: sidecar["ssd_pending_reads"] == 0)
    disk.fail("read")
    assert engine.fetch(chain("b", 5), timeout=60) == 0
    assert causes(sidecar) == {"deadline": 8, "read_failed": 5}


def test_an_evicted_window_is_named_though_full_attention_is_there(sidecars):
    sidecar = sidecars("--pool-size", "40KiB")
    full, window = np.frombuffer(kvring.alloc(2 * 8 * 4096), np.uint8).reshape(2, 8, -1)
    groups = [kvring.Group(full), kvring.Group(window, window=1)]
    with kvring.attach(groups, socket=sidecar.socket, instance="e") as cache:
        cache.save(KEYS, [range(8), [None] * 7 + [0]]).wait()
        cache.save(chain("b", 2), [range(2), [None] * 2]).wait()
        assert cache.lookup(KEYS).wait().count == 0
        assert causes(sidecar) == {"evicted": 8}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"factors": {"model": "m", "dtype": "fp16"}}, [("dtype", "fp16", "bf16")]),
        ({"factors": {"model": "m", "eps": "1"}}, [("dtype", None, "bf16"), ("eps", "1", None)]),
        ({"layers": 2}, [("segments a block", "2", "4")]),
    ],
)
def test_a_near_namespace_is_named_with_what_differs(sidecar, engines, options, expected):
    factors = {"model": "m", "dtype": "bf16"}
    engines(sidecar, factors={"model": "other", "a": 1, "b": 2, "c": 3}).save(chain("b", 2))
    engines(sidecar, factors=factors).save(KEYS)
    engines(sidecar, instance="e", **{"factors": factors} | options).fetch(KEYS)
    assert differences(sidecar) == (1, expected)
    assert len(why(sidecar)["near_namespaces"]) == 1
    assert f"{expected[-1][0]}: {expected[-1][1]} here" in told(sidecar)


def test_long_values_are_shown_where_they_differ(sidecar, engines):
    engines(sidecar, factors={"config": "x" * 5000 + "1" + "y" * 900}).save(KEYS)
    engines(sidecar, instance="e", factors={"config": "x" * 5000 + "2" + "y" * 900}).fetch(KEYS)
    ((_, here, there),) = differences(sidecar)[1]
    assert ("x2y" in here, "x1y" in there) == (True, True)


def test_a_namespace_from_before_a_restart_is_compared_by_its_label(sidecars, engines, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    old = engines(sidecar, factors={"model": "my model", "tp": 2})
    old.save(KEYS), old.cache.close()
    sidecar.restart()
    engines(sidecar, instance="e", factors={"model": "my model", "tp": 4}).fetch(KEYS)
    assert differences(sidecar) == (1, [("tp", "4", "2")])


def test_the_admin_is_told_of_an_engine_on_the_wrong_socket(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"a={folder}/a")
    engines(f"{folder}/a").save(KEYS)
    engines(sidecar, instance="e").fetch(KEYS)
    assert differences(sidecar) == (1, [("tenant", "default", "a")])


def test_comparing_is_cut_short_after_a_second_and_the_causes_are_still_given(sidecar, engines):
    engines(sidecar, instance="e").fetch(KEYS)

    def told_late():
        """Empty if it came so late that the sidecar gave up on its control thread."""
        eventually(lambda: len(sidecar.threads("connection")) == 1)
        with ThreadPoolExecutor() as threads, sidecar.stuck("control"):
            asking = threads.submit(told, sidecar)
            eventually(lambda: len(sidecar.threads("connection")) == 2 or asking.done())
            time.sleep(1.1)
        return "too many namespaces" in asking.result() and asking.result()

    assert "never saved" in eventually(told_late, timeout=60)
    assert eventually(lambda: why(sidecar)["near_namespaces"] == [])
