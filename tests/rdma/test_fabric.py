"""The flags for real fabrics, as far as Soft-RoCE shows them; its packets can be tapped."""

import contextlib
import json
import os
import socket
import subprocess
from collections import defaultdict
from ipaddress import ip_address
from pathlib import Path

import pytest

from harness.engine import chain
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = [
    pytest.mark.skipif(
        "RXE_GUEST" not in os.environ,
        reason="changes and taps the guest's cards; run make test-rdma",
    ),
    pytest.mark.usefixtures("patient"),
]

KEYS = chain("a", 4)
ROCE_PORT = (4791).to_bytes(2, "big")
IPV4, IPV6, EVERY_PROTOCOL, UDP = 0x0800, 0x86DD, 3, 17


def gids(card):
    table = Path(f"/sys/class/infiniband/rxe{card}/ports/1/gids")
    return {ip_address((table / str(index)).read_text().strip()): index for index in range(8)}


def host(cluster, card, *flags):
    return cluster.host("--nics", f"rxe{card}", "--pool-size", "2MiB", *flags)


@contextlib.contextmanager
def roce_packets():
    """Fills a dictionary with the traffic classes and partition keys that each address sent."""
    seen = defaultdict(set)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(EVERY_PROTOCOL)) as tap:
        tap.bind(("v0", EVERY_PROTOCOL))
        tap.setblocking(False)
        yield seen
        with contextlib.suppress(BlockingIOError):
            while True:
                packet, (_, protocol, *_) = tap.recvfrom(128)
                if protocol == IPV4 and packet[9] == UDP:
                    source, traffic_class, udp = packet[12:16], packet[1], packet[20:]
                elif protocol == IPV6 and packet[6] == UDP:
                    source, udp = packet[8:24], packet[40:]
                    traffic_class = int.from_bytes(packet[:2], "big") >> 4 & 0xFF
                else:
                    continue
                if udp[2:4] == ROCE_PORT:
                    seen[str(ip_address(source))].add((traffic_class, udp[10:12].hex()))


def ip(*commands):
    subprocess.run(["ip", "-6", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture
def ipv6():
    """Both addresses are local, so rules must keep their packets on the cable and off loopback."""
    changes = ["rule {} pref 2 lookup local"]
    for card in range(2):
        changes += [
            f"address {{}} 2001:db8::{card + 1}/64 dev v{card} nodad",
            f"route {{}} 2001:db8::{2 - card} dev v{card} table {card + 1}",
            f"rule {{}} pref 1 oif v{card} lookup {card + 1}",
        ]
    ip(*(change.format("add") for change in changes), "rule del pref 0")
    addresses = [ip_address(f"2001:db8::{card + 1}") for card in range(2)]
    yield [eventually(lambda n=n: gids(n).get(addresses[n])) for n in range(2)]
    ip("rule add pref 0 lookup local", *(change.format("del") for change in reversed(changes)))


def test_each_host_marks_its_packets_with_its_own_traffic_class(cluster):
    flags = ("--nic-service-level", 3, "--nic-partition-key", "0x7fff")
    owner = host(cluster, 0, "--nic-traffic-class", 106, *flags)
    requester = host(cluster, 1)
    owner.save(KEYS)
    with roce_packets() as seen:
        assert requester.fetch(KEYS) == Sources(peer_ram=4)
    assert seen == {"192.0.2.1": {(106, "ffff")}, "192.0.2.2": {(0, "ffff")}}
    (card,) = owner.sidecar.ctl("status")["cluster"]["nics"]
    assert (card["traffic_class"], card["service_level"]) == (106, 3)
    assert card["partition_key"] == "0xffff"
    assert card["gid_index"] == gids(0)[ip_address("::ffff:192.0.2.1")]


def test_an_ipv6_gid_is_used_when_one_host_names_it(cluster, ipv6):
    owner = host(cluster, 0, "--nic-traffic-class", 160)
    requester = host(cluster, 1, "--nic-traffic-class", 106, "--nic-gid-index", ipv6[1])
    owner.save(KEYS)
    with roce_packets() as seen:
        assert requester.fetch(KEYS) == Sources(peer_ram=4)
    assert requester.owner()["transport"] == "rdma", requester.owner()["note"]
    assert seen == {"2001:db8::1": {(160, "ffff")}, "2001:db8::2": {(106, "ffff")}}
    (card,) = requester["cluster"]["nics"]
    assert (card["gid"], card["gid_index"]) == ("2001:db8::2", ipv6[1])


def test_hosts_that_name_different_kinds_of_gid_use_tcp_and_say_why(cluster):
    ipv4 = gids(0)[ip_address("::ffff:192.0.2.1")]
    link_local = next(index for gid, index in gids(1).items() if gid.is_link_local)
    owner = host(cluster, 0, "--nic-gid-index", ipv4)
    requester = host(cluster, 1, "--nic-gid-index", link_local)
    owner.save(KEYS)
    assert requester.fetch(KEYS) == Sources(peer_ram=4)
    assert requester.owner()["transport"] == "tcp"
    assert "no kind of address in common" in requester.owner()["note"]


@pytest.mark.parametrize(
    ("nics", "flag", "value", "said"),
    [
        ("rxe0", "--nic-gid-index", 200, "--nic-gid-index 200 names no GID of rxe0:1; its best is"),
        ("auto", "--nic-partition-key", "0x8001", "has neither 0x8001 nor 0x0001"),
        ("auto", "--nic-service-level", 8, "RoCE has levels 0 to 7"),
    ],
)
def test_a_value_that_no_card_has_is_refused_at_start(cluster, folder, nics, flag, value, said):
    flags = ("--socket", folder / "socket", "--pool-size", "2MiB", "--meta", cluster.directory.url)
    result = run("kvringd", *flags, "--nics", nics, flag, value)
    assert result.returncode == 1
    assert flag in result.stderr.splitlines()[-1]
    assert said in result.stderr.splitlines()[-1]


def test_the_doctor_tries_the_cards_with_those_values(folder):
    flags = ("--socket", folder / "none", "--nics", "rxe0", "--nic-gid-index", 200)
    rows = json.loads(run("ipcctl", "doctor", "--json", *flags).stdout)
    (row,) = [row for row in rows if row["check"] == "RDMA"]
    assert row["verdict"] == "failed"
    assert "--nic-gid-index 200" in json.dumps(row)
