"""kvringd's flags, variables and socket."""

import os
import socket
import stat

import pytest

from harness.engine import chain
from harness.sidecar import WITHOUT_MEMLOCK, eventually, run

pytestmark = pytest.mark.usefixtures("patient")


@pytest.mark.parametrize(
    ("typed", "size"),
    [("30MB", 30_000_000), ("30m", 30 << 20), ('"30 MiB"', 30 << 20), ("0.03125Gi", 32 << 20)],
)
def test_a_size_is_read_as_meant_and_logged_in_bytes(sidecars, typed, size):
    for sidecar in (sidecars(f"--pool-size={typed}"), sidecars(env={"KVRING_POOL_SIZE": typed})):
        assert sidecar["pool_bytes"] == size // 4096 * 4096
        eventually(lambda sidecar=sidecar: f"({size} bytes)" in sidecar.log)


@pytest.mark.parametrize("word", ["false", "0", "off", "No"])
def test_a_switch_is_turned_off_by_any_usual_word(sidecars, word):
    pool = sidecars("--lock-memory", word, env={"KVRING_HUGE_PAGES": word})["pool"]
    assert (pool["locked_bytes"], pool["huge_page_bytes"]) == (0, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pool-size", "-5"], "--pool-size '-5' is negative"),
        (["--pool-size", "30"], "did you mean 30GiB?"),
        (["--pool-size", "30", "GiB"], "did you mean 30GiB?"),
        (["--pool-size", "99999999999T"], "too large"),
        (["--pool-size", "0"], "the least is 4KiB"),
        (["--pool-size", "3.9TiB"], "does not fit this"),
        (["--pool-size"], "needs a value"),
        (["--pool-sise", "1G"], "unknown flag --pool-sise; did you mean --pool-size?"),
        (["--eviction", "lur"], "did you mean lru?"),
        (["--lease-timeout", "30"], "did you mean 30s?"),
        (["--huge-pages=perhaps"], "write on or off"),
        (["--socket-mode", "rw"], "like 0660"),
        (["--ssd-dir", "ring"], "needs --ssd-size"),
        (["--ssd-size", "1T"], "needs --ssd-dir"),
        (["--ssd-dir", "/nonexistent/a/b", "--ssd-size", "1G"], "cannot use or create"),
        (["serve"], "unexpected argument 'serve'"),
    ],
)
def test_a_bad_flag_is_refused_by_name(folder, flags, message):
    result = run("kvringd", "--socket", folder / "socket", *flags)
    assert result.returncode != 0
    assert message in result.stderr
    assert not (folder / "socket").exists()


@pytest.mark.parametrize(
    "mistake", ["--ssd-size=-5", "--ssd-size=30", "--ssd-size=99999999999T", "--ssd-sise=1G"]
)
def test_a_bad_flag_is_refused_before_any_file_is_made(folder, shm, mistake):
    files = (
        "--socket",
        folder / "socket",
        "--pool-file",
        shm / "pool",
        "--ssd-dir",
        folder / "ssd",
    )
    result = run("kvringd", *files, "--pool-size=1MiB", mistake)
    assert (result.returncode, "--ssd-size" in result.stderr) == (2, True)
    assert [*folder.iterdir(), *shm.iterdir()] == []


def test_a_bad_variable_is_named_and_an_unknown_one_only_warns(folder, sidecars):
    result = run("kvringd", "--socket", folder / "socket", env={"KVRING_POOL_SIZE": "lots"})
    assert "KVRING_POOL_SIZE 'lots' is not a size" in result.stderr
    log = sidecars(env={"KVRING_POOLSIZE": "1G", "KVRING_SERVICE_PORT": "tcp://x"}).log
    assert "KVRING_POOLSIZE; the nearest is KVRING_POOL_SIZE" in log
    assert "SERVICE" not in log


def test_a_second_sidecar_is_refused_and_the_first_unharmed(sidecar, engines):
    result = run("kvringd", "--socket", sidecar.socket)
    assert result.returncode == 1
    assert "another kvringd is serving" in result.stderr
    assert engines(sidecar).save(chain("a", 1)) == 1
    assert stat.S_IMODE(os.stat(sidecar.socket).st_mode) == 0o660


def test_what_is_not_our_socket_is_left_alone(folder):
    (folder / "notes").write_text("mine")
    assert "is not a socket" in run("kvringd", "--socket", folder / "notes").stderr
    assert (folder / "notes").read_text() == "mine"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(folder / "other"))
        other.listen()
        assert "another program listens" in run("kvringd", "--socket", folder / "other").stderr


def test_without_memlock_the_pool_works_and_the_log_gives_the_fix(sidecars, engines):
    sidecar = sidecars("--huge-pages=off", launcher=WITHOUT_MEMLOCK)
    if "asan" in os.environ.get("LD_PRELOAD", "") or "TSAN_OPTIONS" in os.environ:
        pytest.skip("sanitizers turn mlock into nothing")
    eventually(lambda: "raise the memlock limit" in sidecar.log)
    assert sidecar["pool"]["locked_bytes"] == 0
    assert engines(sidecar).save(chain("a", 1)) == 1
