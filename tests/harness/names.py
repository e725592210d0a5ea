"""Names that only a test's own programs see, through a mount namespace."""

import contextlib
import socket
import subprocess

import pytest

HOSTS_BYTES = 512
# A shell crashes with ThreadSanitizer preloaded. Our own programs link their runtime.
UNSHARE = ["env", "-u", "LD_PRELOAD", "unshare"]
MOUNTS = 'for f in hosts resolv.conf nsswitch.conf; do mount --bind "$0/$f" /etc/$f || exit; done'


def need_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"no IPv6 here: {error}")


def need_namespace(launcher):
    tried = subprocess.run([*launcher, "true"], capture_output=True, text=True, check=False)
    if tried.returncode != 0:
        pytest.skip(f"cannot make a namespace here: {tried.stderr.strip()}")


def silent_name_server():
    for number in range(1, 255):
        server = socket.socket(type=socket.SOCK_DGRAM)
        try:
            server.bind((f"127.53.0.{number}", 53))
        except OSError as error:
            server.close()
            problem = error
        else:
            return server
    pytest.skip(f"cannot bind a name server's port here: {problem}")


class Names:
    """Any name that was not set goes to a name server that never answers."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.server = folder, silent_name_server()
        (folder / "hosts").touch()
        (folder / "nsswitch.conf").write_text("hosts: files dns\n")
        (folder / "resolv.conf").write_text(
            f"nameserver {self.server.getsockname()[0]}\noptions timeout:30 attempts:5\n"
        )
        self.launcher = [*UNSHARE, "--mount", "sh", "-c", MOUNTS + '; exec "$@"', str(folder)]
        need_namespace(self.launcher)

    def set(self, **addresses):
        """In one write of a fixed size, so that no reader finds the file empty."""
        lines = [f"{address} {name}\n" for name, each in addresses.items() for address in each]
        with (self.folder / "hosts").open("r+") as hosts:
            hosts.write("".join(lines).ljust(HOSTS_BYTES, "\n"))

    def await_question(self):
        self.server.settimeout(20)
        return self.server.recv(512)

    def close(self):
        self.server.close()


@contextlib.contextmanager
def black_hole(host, port):
    """A port whose queue is full, so that the kernel ignores every further try to connect."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, port), family=family, backlog=0),
        socket.create_connection((host, port)),
    ):
        yield
