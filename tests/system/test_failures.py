"""A missing, frozen or dying sidecar, and dying engines."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.sidecar import BUILD, ROOT, eventually

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 8)
# A sanitizer makes each piece's copy many times slower, and a stop waits only so long.
SLOW_BYTES = 120 << {"asan": 18, "tsan": 16}.get(BUILD.name, 20)


def test_without_a_sidecar_everything_misses_until_one_starts(sidecar, engines, memory):
    sidecar.stop()
    engine = engines(sidecar, memory=memory)
    assert (engine.save(KEYS), engine.fetch(KEYS)) == (0, 0)
    assert sidecar.socket in engine.cache.status().problem
    sidecar.start()
    engine.await_attach(1)
    assert (engine.save(KEYS), engine.fetch(KEYS)) == (8, 8)


def test_a_lease_from_before_a_restart_is_refused_though_its_number_is_reused(sidecar, engines):
    engine = engines(sidecar)
    engine.save(KEYS)
    old = engine.cache.lookup(KEYS).wait()
    sidecar.restart()
    engine.await_attach(2)
    engine.save(chain("b", 8))
    new = engine.cache.lookup(chain("b", 8)).wait()
    assert old.token.number == new.token.number
    with pytest.raises(kvring.Error, match="not from the running sidecar"):
        engine.cache.load(old, range(8)).wait()
    old.release()
    assert engine.cache.load(new, range(8)).wait() == 8


def test_a_frozen_sidecar_costs_one_deadline_and_writes_nothing_late(sidecar, engines, memory):
    engine = engines(sidecar, memory=memory)
    engine.save(KEYS)
    hit = engine.cache.lookup(KEYS).wait()
    engine.clear()
    with sidecar.frozen():
        with pytest.raises(kvring.Error) as raised:
            engine.cache.load(hit, range(8), timeout=0.8).wait()  # before a second of silence
        assert raised.value.errno == errno.ETIMEDOUT
        lookup = engine.cache.lookup(KEYS, timeout=600)
        assert lookup.done()
        assert lookup.wait().count == 0
        assert not engine.cache.status().connected
        late = engines(sidecar, timeout=0.05)
        assert late.save(KEYS) == 0
    eventually(lambda: engine.cache.status().connected)
    late.await_attach(1)
    assert not engine.memory.read().any()
    assert engine.fetch(KEYS) == 8


def test_a_full_ring_to_a_frozen_sidecar_holds_no_caller_up(sidecar, engines):
    cache = engines(sidecar).cache
    with sidecar.frozen():
        # Fenced, so that all are accepted before the client can notice the silence.
        waiting = [cache.save(KEYS, range(8), timeout=600, fenced=True) for _ in range(1000)]
        for save in waiting:
            save.signal()
        eventually(lambda: not cache.status().connected)
        assert {cache.save(KEYS, range(8)).error.errno for _ in range(200)} == {errno.ENOTCONN}
    assert {save.wait() for save in waiting} == {8}


def test_what_ended_before_a_close_keeps_its_result(sidecar, engines):
    cache = engines(sidecar).cache
    save = cache.save(KEYS, range(8))
    eventually(lambda: sidecar["operations"] == 1)
    cache.close()
    assert save.wait() == 8


@contextlib.contextmanager
def signalled_in_a_close(cache, handler):
    def send():
        eventually(lambda: cache._handle.closed)
        os.kill(os.getpid(), signal.SIGUSR1)

    previous, sender = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def test_a_signal_during_a_close_may_close_again(sidecar, engines):
    cache = engines(sidecar).cache

    def close_and_interrupt(*_):
        cache.close()
        raise InterruptedError

    with (
        sidecar.frozen(),
        signalled_in_a_close(cache, close_and_interrupt),
        pytest.raises(InterruptedError),
    ):
        cache.close()


def test_closing_does_not_wait_long_for_a_frozen_sidecar(sidecar, engines):
    engine = engines(sidecar)
    with sidecar.frozen():
        engine.cache.save(KEYS, range(8), timeout=600)
        engine.cache.close()
        engines(sidecar, timeout=0.05).cache.close()
    eventually(lambda: sidecar["clients"] == 0)
    assert sidecar["blocks"] == 0


def test_a_copy_cancelled_in_the_workers_queue_moves_no_byte(sidecar, engines):
    engine = engines(sidecar)
    engine.save(KEYS)
    engine.clear()
    with engine.cache.lookup(KEYS).wait() as hit, sidecar.stuck("copy"):
        load = engine.cache.load(hit, range(8), timeout=600)
        save = engine.cache.save(chain("b", 4), range(4), timeout=600)
        eventually(lambda: sidecar["incomplete_blocks"] == 4)
        assert (load.cancel(), save.cancel(), save.cancel()) == (True, True, False)
        with pytest.raises(kvring.Error, match="cancelled"):
            load.wait()
        assert (save.wait(), sidecar["pins"]) == (0, 12)
    eventually(lambda: sidecar["cancelled_operations"] == 2)
    assert not engine.memory.read().any()
    assert (sidecar["blocks"], sidecar["used_bytes"]) == (8, 8 * 4096)


@pytest.fixture
def halted(sidecar):
    """A load of single bytes, with the sidecar frozen between its first layer and its last.

    `thaw()` lets it go on. If this process was too late to freeze the sidecar, it tries again.
    """
    kv = np.frombuffer(kvring.alloc(SLOW_BYTES), np.uint8).reshape(60, 8, -1, 2)[..., 0]
    with kvring.attach(list(kv), socket=sidecar.socket) as cache, contextlib.ExitStack() as frozen:
        kv[:] = 7
        assert cache.save(KEYS, range(8), timeout=60).wait() == 8
        hit = cache.lookup(KEYS, timeout=60).wait()

        def catch_midway():
            kv[:] = 0
            load = cache.load(hit, range(8), by_layer=True, timeout=0.5)
            with contextlib.suppress(kvring.Error):  # it did not start in time
                load.wait_layers(1)
                frozen.enter_context(sidecar.frozen())
                if not kv[-1].any():
                    return load
                frozen.close()
                load.wait()
            return None

        load = eventually(catch_midway, timeout=60)
        yield SimpleNamespace(load=load, kv=kv, cache=cache, thaw=frozen.close)


def test_a_started_load_cannot_be_cancelled_and_outlasts_its_deadline(halted):
    done = halted.load.layers_done
    assert 1 <= done < 60
    assert (halted.kv[:done] == 7).all()
    assert not halted.load.cancel()
    with pytest.raises(TimeoutError):
        halted.load.wait(0.7)
    halted.thaw()
    assert halted.load.wait() == 8
    assert (halted.kv == 7).all()


def test_a_load_ends_for_its_waiter_only_when_another_threads_close_has_seen_it_out(halted):
    threading.Thread(target=halted.cache.close).start()
    eventually(lambda: halted.cache._handle.closed)
    halted.thaw()
    with contextlib.suppress(kvring.Error):
        halted.load.wait()
    assert (halted.kv[-1] == 7).all()


def test_a_load_cut_off_by_a_kill_fails_once(sidecar, halted):
    sidecar.kill()
    with pytest.raises(kvring.Error, match="went away") as raised:
        halted.load.wait_layers(60)
    assert raised.value.blocks == list(range(8))


def test_sigterm_lets_a_started_copy_finish_and_removes_the_socket(sidecar, halted):
    sidecar.process.terminate()
    halted.thaw()
    assert sidecar.process.wait(30) == 0, sidecar.log
    assert halted.load.wait() == 8
    assert (halted.kv == 7).all()
    assert not os.path.exists(sidecar.socket)


def test_an_interrupted_close_keeps_the_memory_and_the_load_unfinished(halted):
    def interrupt(*_):
        raise KeyboardInterrupt

    with signalled_in_a_close(halted.cache, interrupt), pytest.raises(KeyboardInterrupt):
        halted.cache.close()
    assert not halted.load.done()
    with pytest.raises(TimeoutError):
        halted.load.wait(0.01)
    halted.thaw()
    with contextlib.suppress(kvring.Error):
        halted.load.wait()
    assert (halted.kv[-1] == 7).all()


LOADING_ENGINE = """
import signal, sys
import numpy as np
import kvring
signal.signal(signal.SIGINT, signal.default_int_handler)
keys = [bytes([i]) * 8 for i in range(8)]
kv = np.frombuffer(kvring.alloc(int(sys.argv[2])), np.uint8).reshape(60, 8, -1, 2)[..., 0]
cache = kvring.attach(list(kv), socket=sys.argv[1], timeout=60)
cache.save(keys, range(8), timeout=60).wait()
hit = cache.lookup(keys, timeout=60).wait()

def run():
    while True:
        load = cache.load(hit, range(8), by_layer=True, timeout=60)
        load.wait_layers(1)
        print("started", flush=True)
        sys.stdin.readline()
        print("ended" if load.done() else "held", flush=True)
        load.wait()

if sys.argv[3] == "left open":
    run()
try:
    with cache:
        run()
finally:
    cache.close()
"""


@pytest.mark.parametrize(("cache", "presses"), [("left open", 1), ("closed twice", 2)])
def test_ctrl_c_ends_an_engine_whose_load_a_frozen_sidecar_holds(sidecar, cache, presses):
    def interrupt_a_held_load():
        assert engine.stdout.readline() == "started\n"
        with sidecar.frozen():
            print(file=engine.stdin, flush=True)
            if engine.stdout.readline() != "held\n":
                return False
            for _ in range(presses):
                engine.send_signal(signal.SIGINT)
                time.sleep(0.3)
            assert engine.wait(30) == -signal.SIGINT
            return True

    with subprocess.Popen(
        [sys.executable, "-c", LOADING_ENGINE, sidecar.socket, str(SLOW_BYTES), cache],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as engine:
        try:
            eventually(interrupt_a_held_load, timeout=60)
        finally:
            engine.kill()


FORKING_ENGINE = """
import ctypes, os, platform, sys, time
import kvring
from harness.engine import Engine, chain

engine = Engine(sys.argv[1], timeout=60)
engine.save(chain("a", 8), timeout=60)
hit = engine.cache.lookup(chain("a", 8), timeout=60).wait()
if sys.argv[2] == "fork":
    child = os.fork()
else:  # behind the C library's back, so that no fork handler runs
    child = ctypes.PyDLL(None).syscall({"x86_64": 56, "aarch64": 220}[platform.machine()], 17, 0)
if child == 0:
    try:
        sys.argv[2] == "fork" and engine.cache.lookup(chain("a", 8))
        print(os.getpid(), "unchecked", flush=True)
    except kvring.Error as error:
        print(os.getpid(), error, flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize("how", ["fork", "clone"])
def test_a_killed_engine_is_let_go_while_its_child_lives(sidecar, engines, how):
    path = f"{os.environ['PYTHONPATH']}:{ROOT / 'tests'}"
    with subprocess.Popen(
        [sys.executable, "-c", FORKING_ENGINE, sidecar.socket, how],
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
    ) as engine:
        child, said = engine.stdout.readline().split(maxsplit=1)
        try:
            assert ("does not survive fork" in said) == (how == "fork")
            assert sidecar["pins"] == 8
            engine.kill()
            engine.wait()
            eventually(lambda: not sidecar.client_resources())
            assert sidecar["pins"] == 0
        finally:
            engine.kill()
            os.kill(int(child), signal.SIGKILL)
    assert engines(sidecar).fetch(KEYS) == 8


def test_blocks_whose_last_shard_died_expire(sidecars, engines):
    sidecar = sidecars("--shard-timeout", "300ms")
    shards = [engines(sidecar, instance="e", shard=i, shards=4) for i in range(4)]
    shards.pop().cache.close()
    assert [engine.save(KEYS) for engine in shards] == [8, 8, 8]
    assert shards[0].fetch(KEYS) == 0
    eventually(lambda: sidecar["used_bytes"] == 0)


def test_an_idle_sidecar_sleeps(sidecar, engines):
    engines(sidecar).save(KEYS)
    (control,) = sidecar.threads("control")
    eventually(lambda: sidecar.ctl("rings")[0]["sidecar_sleeps"])

    def wake_ups():
        with open(f"/proc/{control}/status") as status:
            return [line for line in status if "ctxt_switches" in line]

    def sleeps_on():
        before = wake_ups()
        time.sleep(0.5)
        return wake_ups() == before

    eventually(sleeps_on, "half a second passes without a wake-up")
