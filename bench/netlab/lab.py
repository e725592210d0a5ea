"""Network namespaces that stand for hosts, each with a cable to one router and to nothing else.

They have no names, and go with the processes in them, so a run that is killed leaves nothing.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

MTU = 9000
_GATEWAY = "192.0.2.254"
# Hosts dial from so few ports that each flow can have a traffic class to itself.
_FIRST_PORT, _PORTS = 32768, 256
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class UnavailableError(Exception):
    """This user or this kernel cannot do it."""


def _program(name: str) -> str:
    path = shutil.which(name, path=_PATH)
    if not path:
        raise UnavailableError(f"{name} is not installed")
    return path


class Namespace:
    def __init__(self) -> None:
        self._holder = subprocess.Popen(
            [_program("unshare"), "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            said = self._holder.communicate()[1].strip()
            raise UnavailableError(f"network namespaces need root: {said}")
        self.pid = self._holder.pid
        self.path = f"/proc/{self.pid}/ns/net"
        self.launcher = [_program("nsenter"), f"--net={self.path}"]

    def close(self) -> None:
        self._holder.communicate()

    def run(self, program: str, *arguments: str, script: str = "") -> str:
        command = [*self.launcher, _program(program), *arguments]
        done = subprocess.run(command, input=script, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return done.stdout
        said = f"{program}: {done.stderr.strip()}"
        if re.search(r"(?i)kind is unknown|unknown device type|not supported|not found", said):
            raise UnavailableError(f"this kernel lacks a part: {said}")
        raise RuntimeError(said)

    def batch(self, program: str, *lines: str) -> None:
        """For `ip` and `tc`."""
        self.run(program, "-batch", "-", script="\n".join(lines) + "\n")

    def tune(self, settings: dict[str, object]) -> None:
        lines = (f"echo {value} >/proc/sys/net/{name}" for name, value in settings.items())
        self.run("sh", "-e", script="\n".join(lines))


class Machine(Namespace):
    """Its limits apply to what it sends. A later one replaces an earlier one."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number, self.router_port = number, f"port{number}"
        self.ipv4, self.ipv6 = f"192.0.2.{number}", f"2001:db8::{number}"

    def limit_link(self, bytes_per_second: float) -> None:
        burst = max(int(bytes_per_second / 500), 4 * MTU)
        self.batch(
            "tc",
            f"qdisc replace dev eth0 root handle 2: tbf rate {bytes_per_second:.0f}bps "
            f"burst {burst} latency 50ms",
        )

    def limit_each_flow(self, bytes_per_second: float) -> None:
        """Of the IPv4 connections that others have dialled, as clouds do."""
        lines = ["qdisc replace dev eth0 root handle 1: htb"]
        for index in range(_PORTS):
            lines += [
                f"class add dev eth0 parent 1: classid 1:{index + 1:x} htb "
                f"rate {bytes_per_second:.0f}bps burst 128k cburst 128k quantum 65536",
                f"filter add dev eth0 parent 1: protocol ip prio 1 u32 "
                f"match ip dport {_FIRST_PORT + index} 0xffff flowid 1:{index + 1:x}",
            ]
        self.batch("tc", *lines)

    def bytes_of_each_flow(self) -> list[int]:
        """Since limit_each_flow(), the largest first."""
        classes = self.run("tc", "-s", "class", "show", "dev", "eth0")
        return sorted(map(int, re.findall(r"Sent ([1-9]\d*) bytes", classes)), reverse=True)

    def sent_bytes(self) -> int:
        counters = Path(f"/proc/{self.pid}/net/dev").read_text().split("eth0:")[1]
        return int(counters.split()[8])


class Lab(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self.router = Namespace()
        self.callback(self.router.close)
        self.router.tune(
            {
                "ipv4/ip_forward": 1,
                "ipv4/conf/all/rp_filter": 0,
                "ipv4/conf/default/rp_filter": 0,
                "ipv6/conf/all/forwarding": 1,
                "ipv6/conf/default/accept_dad": 0,
            }
        )

    def machine(self) -> Machine:
        self._count += 1
        machine = Machine(self._count)
        self.callback(machine.close)
        machine.tune(
            {
                "ipv4/ip_local_port_range": f"{_FIRST_PORT} {_FIRST_PORT + _PORTS - 1}",
                "ipv6/conf/default/accept_dad": 0,
            }
        )
        port = machine.router_port
        self.router.batch(
            "ip",
            f"link add {port} mtu {MTU} type veth peer name eth0 mtu {MTU} netns {machine.pid}",
            f"link set {port} up",
            f"address add {_GATEWAY} peer {machine.ipv4} dev {port}",
            f"address add fe80::1/64 dev {port} nodad",
            f"route add {machine.ipv6} dev {port}",
        )
        machine.batch(
            "ip",
            "link set lo up",
            "link set eth0 up",
            f"address add {machine.ipv4} peer {_GATEWAY} dev eth0",
            f"address add {machine.ipv6} dev eth0 nodad",
            f"route add default via {_GATEWAY}",
            "route add ::/0 via fe80::1 dev eth0",
        )
        return machine
