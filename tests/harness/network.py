"""A cluster whose hosts each have a network namespace, and what a router can do to them."""

import collections
import contextlib
import ctypes
import fcntl
import os
import re
import select
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kvring
from harness.cluster import PIECE, SECRET, Host
from harness.meta import Meta
from harness.sidecar import BUILD
from netlab.lab import MTU, UnavailableError

CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS, EVERY_PROTOCOL = 33, 263, 6, 3
IPV4, IPV6, TCP = 0x0800, 0x86DD, 6


def within(namespace, make):
    """Calls `make` on a thread that has entered the namespace. What it opens stays there."""

    def enter_and_make():
        with open(namespace.path) as file:
            assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0
        return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_make).result()


class MetaOn(Meta):
    def __init__(self, machine, folder, address, *flags):
        super().__init__(folder, *flags, secret=SECRET)
        self.machine, self.address = machine, f"{address}:7100"

    def spawn(self, command, env):
        super().spawn([*self.machine.launcher, *command], env)


class Site:
    """Peers have their default timeouts. A busy machine must not look like a dead directory."""

    def __init__(self, lab, folder, stack, sidecars, engines):
        self.lab, self.folder, self.stack = lab, folder, stack
        self.sidecars, self.engines = sidecars, engines
        self.directory = None
        self.env = {"KVRING_META_TIMEOUT": "5s", "KVRING_NICS": "none"}

    def start_directory(self, *flags, build=BUILD, ipv6=False):
        machine = self.lab.machine()
        address = f"[{machine.ipv6}]" if ipv6 else machine.ipv4
        self.directory = MetaOn(machine, self.folder / "directory", address, *flags)
        self.directory.build = build
        return self.stack.enter_context(self.directory)

    def host(self, *flags, listen="0.0.0.0", ssd=None, build=BUILD, **engine):
        """`ssd` is a size; `listen` None makes a host that only fetches."""
        directory, machine = self.directory or self.start_directory(), self.lab.machine()
        flags += ("--meta", directory.url, "--secret-file", directory.secret_file)
        if listen:
            flags += ("--listen", f"{listen}:7101")
        if ssd:
            flags += ("--ssd-dir", self.folder / f"ssd{machine.number}", "--ssd-size", ssd)
        sidecar = self.sidecars(*flags, env=self.env, build=build, launcher=machine.launcher)
        host = Host(sidecar, self.engines(sidecar, **{"piece": PIECE} | engine))
        host.machine = machine
        return host.await_directory()


# ---- Delay ----


def delay(lab, machine, seconds):
    """Of the IPv4 packets that go to the machine, for as long as the lab lasts."""
    try:
        netem = f"netem delay {seconds * 1000}ms limit 100000"
        lab.router.batch("tc", f"qdisc add dev {machine.router_port} root {netem}")
    except UnavailableError:
        lab.enter_context(_delay_line(lab.router, machine, seconds))


@contextlib.contextmanager
def _delay_line(router, machine, seconds):
    """For a kernel without netem. It holds packets and not bytes, so TCP meets the delay too."""
    name, table = f"delay{machine.number}", 1000 + machine.number
    try:
        fd = within(router, lambda: os.open("/dev/net/tun", os.O_RDWR))
    except OSError as error:
        raise UnavailableError(f"a delay needs netem or /dev/net/tun: {error}") from None
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    router.batch(
        "ip",
        f"link set {name} mtu {MTU} txqueuelen 10000 up",
        f"route add default dev {name} table {table}",
        f"rule add pref 1 iif {name} lookup main",
        f"rule add pref 2 to {machine.ipv4} lookup {table}",
    )
    held, ended = collections.deque(), threading.Event()

    def carry():
        while not ended.is_set():
            while held and held[0][0] <= time.monotonic():
                os.write(fd, held.popleft()[1])
            pause = max(held[0][0] - time.monotonic(), 0) if held else 0.1
            if select.select([fd], [], [], pause)[0]:
                held.append((time.monotonic() + seconds, os.read(fd, MTU)))

    thread = threading.Thread(target=carry)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        os.close(fd)


# ---- Loss ----


@contextlib.contextmanager
def dropping(lab, source, target, one_in=1):
    """Silently, and in that direction alone. Gives a function that counts the dropped packets."""
    table = f"ip from{source.number}to{target.number}"
    some = f"numgen inc mod {one_in} == {one_in - 1}" if one_in > 1 else ""
    rule = f"ip saddr {source.ipv4} ip daddr {target.ipv4} {some} counter drop"
    chain = f"chain forward {{ type filter hook forward priority 0; {rule}; }}"
    lab.router.run("nft", "-f", "-", script=f"table {table} {{\n{chain}\n}}\n")
    try:
        yield lambda: int(
            re.search(r"packets (\d+)", lab.router.run("nft", f"list table {table}"))[1]
        )
    finally:
        lab.router.run("nft", f"delete table {table}")


# ---- Reading the wire ----


class Tap:
    """All that the router is sent, from now on."""

    def __init__(self, lab):
        every = socket.htons(EVERY_PROTOCOL)
        opened = within(
            lab.router, lambda: socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, every)
        )
        self.socket = lab.enter_context(opened)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 128 << 20)
        self.socket.setblocking(False)

    def _packets(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                packet, (_, protocol, direction, *_) = self.socket.recvfrom(1 << 20)
                if direction != socket.PACKET_OUTGOING:
                    yield protocol, packet
        _, lost = struct.unpack("II", self.socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert lost == 0, "the tap missed packets"

    def take(self):
        """The bytes since the last call, by (source, target), each TCP stream put in order."""
        streams, firsts = collections.defaultdict(dict), {}
        between = collections.defaultdict(bytes)
        for protocol, packet in self._packets():
            if protocol == IPV4 and packet[9] == TCP:
                family, ends, tcp = socket.AF_INET, (packet[12:16], packet[16:20]), packet[20:]
            elif protocol == IPV6 and packet[6] == TCP:
                family, ends, tcp = socket.AF_INET6, (packet[8:24], packet[24:40]), packet[40:]
            else:
                between["not TCP"] += packet
                continue
            flow = tuple(socket.inet_ntop(family, end) for end in ends), tcp[:4]
            number = int.from_bytes(tcp[4:8], "big")
            place = (number - firsts.setdefault(flow, number) + 2**31) % 2**32
            payload = tcp[4 * (tcp[12] >> 4) :]
            streams[flow][place] = max(payload, streams[flow].get(place, b""), key=len)
        for (ends, _), parts in streams.items():
            between[ends] += b"".join(parts[place] for place in sorted(parts))
        return between


def telltales(host, keys):
    """By kind, the bytes that would give these blocks away. Keys travel folded, if at all."""
    (client,) = host.sidecar.ask("clients")
    pieces = [piece.tobytes() for key in keys for piece in host.engine.content(key)]
    return {
        "key": [kvring.block_id(key) for key in keys],
        "namespace": [bytes.fromhex(client["namespace"])],
        "block": [piece[:16] for piece in pieces],
    }


def readable(data, signs):
    """For each kind that shows at all, the share of its signs that do."""
    shares = {kind: sum(sign in data for sign in all_) / len(all_) for kind, all_ in signs.items()}
    return {kind: share for kind, share in shares.items() if share}
