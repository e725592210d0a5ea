"""The Debian packages in a clean root under systemd, and the Python package through them."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from harness.containers import output, podman_with_debian
from harness.sidecar import BUILD, ROOT, eventually

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("debian")]
ROOT_FILE = """
ARG BASE
FROM ${BASE}
RUN apt-get -qq update && apt-get -qq install --no-install-recommends systemd pkgconf gcc libc6-dev
COPY . /debs
RUN apt-get -qq install --no-install-recommends /debs/*.deb
RUN echo KVRING_POOL_SIZE=256MiB >>/etc/default/kvringd
"""


class Host:
    def __init__(self, podman, home):
        self.podman, self.socket = podman, home / "sockets/kvring.sock"

    def __call__(self, script):
        return self.podman("exec", "host", "sh", "-ec", script)

    def await_sidecar(self):
        command = ("exec", "host", "ipcctl", "health")
        eventually(lambda: self.podman.attempt(*command).returncode == 0, timeout=60)


@pytest.fixture(scope="module")
def host():
    with podman_with_debian("debian") as podman, tempfile.TemporaryDirectory(dir="/tmp") as name:
        home = Path(name)
        for package in (BUILD / "deb").glob("*.deb"):
            shutil.copy(package, home)
        (home / "Containerfile").write_text(ROOT_FILE)
        podman.build("host", home / "Containerfile", home)
        (home / "sockets").mkdir()
        flags = ("-d", "--name", "host", "--systemd", "always", "--shm-size", "512m")
        mount = ("-v", f"{home}/sockets:/run/kvring")
        podman(*podman.apart(*flags, *mount, "host", "/lib/systemd/systemd"))
        made = Host(podman, home)
        made.await_sidecar()
        yield made


def test_the_c_example_builds_by_pkg_config_and_its_blocks_outlive_a_kill(host):
    source = "/usr/share/doc/libkvring-dev/examples/roundtrip.c"
    script = f"cc {source} $(pkg-config --cflags --libs kvring) -o /example && /example"
    assert host(script) == "stored 4\nloaded 4, bytes equal\n"
    before = host("systemctl show --value -p MainPID kvringd")
    assert host(f"stat -c %U /proc/{before.strip()}") == "kvring\n"
    host("systemctl kill --signal KILL kvringd")
    eventually(lambda: host("systemctl show --value -p MainPID kvringd") not in (before, "0\n"))
    host.await_sidecar()
    assert "model=example" in host("ipcctl namespaces")


def test_the_directory_starts_only_when_asked_and_is_then_ready(host):
    assert host("systemctl is-active kvring-meta || :") == "inactive\n"
    assert host("systemctl start kvring-meta; systemctl is-active kvring-meta") == "active\n"


def test_each_program_has_completion_where_debians_shells_look(host):
    for program in ("kvringd", "kvring-meta", "ipcctl", "kvring-bench"):
        assert "complete " in host(f"cat /usr/share/bash-completion/completions/{program}")
        assert f"#compdef {program}" in host(f"cat /usr/share/zsh/vendor-completions/_{program}")


def test_the_package_brings_what_a_plot_needs(host):
    request = '{"input_length": 512, "hash_ids": [1]}'
    host(f"echo '{request}' >/trace; kvring-bench size --trace /trace --plot /plot.svg")
    assert "</svg>" in host("cat /plot.svg")


def modules_in(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_python_package_saves_and_loads_from_a_fresh_venv(host, folder, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this tree is not a git checkout")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    package = next((BUILD / "wheel").glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    output(sys.executable, "-m", "venv", "--without-pip", folder / "venv", env=env)
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv/bin/python")
    output(*pip, "install", package, cwd=folder, env=env)
    assert output(*pip, "freeze", env=env).count("\n") == 1
    (installed,) = (folder / "venv/lib").glob("*/site-packages/kvring")
    assert modules_in(installed) == modules_in(ROOT / "client/python/kvring")  # each connector's
    host("ipcctl evict")
    chat = [folder / "venv/bin/python", ROOT / "client/examples/chat.py", "--turns", "1", "1"]
    for hits in (" 0 of  48", "48 of  48"):
        assert hits in output(*chat, cwd=folder, env=env | {"KVRING_SOCKET": str(host.socket)})
