"""The sockets stay reachable, or health says that they are not; and mistakes get the right fix."""

import json
import os
import resource
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.engine import chain
from harness.sidecar import BUILD, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 4)


def health(*flags):
    answer = run("ipcctl", "health", *flags)
    return "" if answer.returncode == 0 else answer.stderr


@pytest.mark.parametrize("removed", ["the socket", "its folder"])
def test_a_removed_socket_is_made_again_as_it_was(sidecars, engines, folder, removed):
    path = folder / "lab/kvring.sock"
    path.parent.mkdir()
    path.parent.chmod(0o2750)
    sidecar = sidecars("--tenant", f"lab={path}")
    attached = engines(path)
    attached.save(KEYS)
    # In one step, or the socket could be back before its folder is gone.
    shutil.rmtree(path.parent.rename(folder / "gone")) if removed == "its folder" else path.unlink()
    eventually(lambda: "it listens there again" in sidecar.log)
    assert engines(path).fetch(KEYS) == attached.fetch(KEYS) == 4
    assert [stat.S_IMODE(item.stat().st_mode) for item in (path.parent, path)] == [0o2750, 0o660]
    assert sidecar["healthy"]
    second = run("kvringd", "--socket", path, "--pool-size", "8MiB")
    assert "another kvringd is serving" in second.stderr


def test_a_socket_that_cannot_be_made_again_is_unhealthy_and_its_successor_is_left_alone(
    sidecars, folder
):
    path = folder / "lab"
    sidecar = sidecars("--tenant", f"lab={path}")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(folder / "other"))
        (folder / "other").rename(path)
        assert f"{path} was removed or replaced" in health("--socket", sidecar.socket)
        assert not sidecar["healthy"]
        eventually(lambda: "cannot be made again" in sidecar.log)
        sidecar.stop()
    assert path.exists()


def test_health_fails_while_there_are_no_descriptors_for_an_attach(sidecar):
    sidecar.assert_clean()  # the connections that waited for its start have closed
    limits = resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE)
    few = len(sidecar.descriptors()) + 3
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, (few, limits[1]))
    assert "no engine can attach; raise the limit" in health("--socket", sidecar.socket)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, limits)
    assert health("--socket", sidecar.socket) == ""


def test_health_fails_for_a_tenant_whose_namespaces_are_all_in_use(sidecars, engines, folder):
    tenants = ",".join(f"t{number}={folder}/t{number}" for number in range(31))
    sidecar = sidecars("--tenant", tenants, "--stuck-timeout", "1s")
    attached = [engines(folder / "t0", blocks=1, factors={"model": n}) for n in range(32)]
    for path in (sidecar.socket, folder / "t0"):
        assert "tenant t0 has its limit of namespaces" in health("--socket", path)
    assert health("--socket", folder / "t1") == ""
    attached[0].cache.close()
    eventually(lambda: health("--socket", sidecar.socket) == "")


def test_a_hangup_is_ignored(sidecar, engines):
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.process.send_signal(signal.SIGHUP)
    assert (engine.fetch(KEYS), sidecar["healthy"]) == (4, True)


@pytest.mark.parametrize("length", [101, 104, 107])
def test_any_path_that_a_socket_can_have_works_with_its_admin_socket(sidecars, engines, length):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        path = f"{home}/".ljust(length, "s")
        with subprocess.Popen(
            [BUILD / "bin/kvringd", "--socket", path, "--pool-size", "8MiB"]
        ) as process:
            try:
                eventually(lambda: os.path.exists(path))
                engine = engines(path)
                engine.await_attach(1)
                assert engine.save(KEYS, erase_tag="-a") == 4
                answer = run("ipcctl", "--json", "--socket", path, "erase", "tag", "--", "-a")
                assert json.loads(answer.stdout)["ram_blocks"] == 4
                engine.cache.close()
            finally:
                process.terminate()
        assert process.returncode == 0
        assert not [item for item in Path(home).iterdir() if item.is_socket()]


def test_a_path_that_is_too_long_is_told_its_real_limit():
    answer = run("kvringd", "--socket", "/tmp/".ljust(108, "s"))
    assert "--socket: a socket path has 1 to 107 bytes" in answer.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--socket", "add it to the socket's group"), ("--admin-socket", "run ipcctl as that user")],
)
def test_a_user_without_permission_is_told_so(sidecar, folder, flag, advice):
    folder.chmod(0o755)
    ipcctl = shutil.copy(BUILD / "bin/ipcctl", folder)
    path = sidecar.socket if flag == "--socket" else sidecar.admin_socket
    answer = subprocess.run(
        [ipcctl, "status", flag, path],
        capture_output=True,
        text=True,
        user=65534,
        group=65534,
        check=False,
    )
    assert advice in answer.stderr
    assert "start kvringd" not in answer.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ssd-direct", "flase"), "--ssd-direct 'flase'"),
        (("--ssd-dir", "{folder}"), "--ssd-dir needs --ssd-size"),
        (("--tenant", "lab={folder}/no/such/socket"), "cannot create a file in its folder"),
        (("--tenant", "lab={folder}/file"), "is not a socket"),
        (("--erasure-log", "{folder}/file"), "is not a log of erasures"),
        (("--erasure-log", "{folder}/no/log"), "cannot create a file in"),
        (("--meta", "kvring://127.0.0.1:{port}", "--secret-file", "{folder}/no"), "--secret-file"),
        (("--http", "127.0.0.1:{port}"), "--http"),
        (("--tenant-ttl", "lab=1h"), "no such tenant"),
        (("--tenant-ttl", "default=60"), "--tenant-ttl 'default=60'"),
        (("--tenant-ssd", "default=1GiB"), "needs --ssd-dir"),
    ],
)
def test_the_doctor_refuses_what_a_start_refuses(folder, flags, message):
    (folder / "file").write_text("somebody's notes\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(folder=folder, port=taken.getsockname()[1]) for flag in flags]
        flags += ["--socket", folder / "socket", "--pool-size", "8MiB", "--nics", "none"]
        for command in (("ipcctl", "doctor"), ("kvringd",)):
            answer = run(*command, *flags)
            assert answer.returncode != 0
            assert message in answer.stdout + answer.stderr
    assert (folder / "file").read_text() == "somebody's notes\n"
