"""Real Redis on loopback: alone, with a replica, with Sentinels or as a cluster.

TEST_REDIS_SERVER names another program, like Valkey.
"""

import contextlib
import os
import shutil
import socket
import ssl
from urllib.parse import quote

import pytest

from harness.ports import free_port
from harness.process import ServerProcess
from harness.sidecar import eventually

PROGRAM = os.environ.get("TEST_REDIS_SERVER", "redis-server")
PASSWORD = "p@ss/w%rd:,1"
SENTINEL_PASSWORD = "s@nt&nel#"
MASTER_NAME = "kv-1"
SLOTS = 16384
PATIENT_MS = 60000  # so that nothing fails over until a test wants it to


class RedisError(Exception):
    pass


def encode(words):
    words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)


def read_reply(stream):
    line = stream.readline()
    kind, rest = line[:1], line[1:-2]
    if not line:
        raise ConnectionResetError
    if kind == b"-":
        raise RedisError(rest.decode())
    if kind == b"*":
        return [read_reply(stream) for _ in range(int(rest))]
    if kind == b"$":
        return None if int(rest) < 0 else stream.read(int(rest) + 2)[:-2]
    return int(rest) if kind == b":" else rest


def url_of(servers, suffix=""):
    scheme = "rediss" if servers[0].tls else "redis"
    hosts = ",".join(server.address for server in servers)
    return f"{scheme}{suffix}://:{quote(PASSWORD, safe='')}@{hosts}"


class Redis(ServerProcess):
    """With `tls`, an issued certificate, it speaks only TLS and wants a certificate too."""

    password = PASSWORD

    def __init__(self, folder, clustered=False, host="127.0.0.1", tls=None):
        if not shutil.which(PROGRAM):
            pytest.skip(f"{PROGRAM} is not installed")
        if ":" in host:
            try:
                socket.create_server((host, 0), family=socket.AF_INET6).close()
            except OSError as error:
                pytest.skip(f"no IPv6 here: {error}")
        super().__init__(folder)
        self.clustered, self.host, self.tls = clustered, host, tls
        self.port, self.bus_port = free_port(), free_port()
        if tls:
            self.context = ssl.create_default_context(cafile=tls.ca)
            self.context.check_hostname = False
            self.context.load_cert_chain(tls.cert, tls.key)

    @property
    def address(self):
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self):
        return url_of([self])

    def start(self):
        self.spawn(self.command(), {"PATH": os.environ["PATH"]})
        eventually(lambda: self.process.poll() is not None or self.answers(), "Redis starts")
        assert self.process.poll() is None, self.log
        return self

    def network_flags(self):
        if not self.tls:
            return ["--bind", self.host, "--port", self.port]
        flags = ["--bind", self.host, "--port", 0, "--tls-port", self.port]
        flags += ["--tls-cert-file", self.tls.cert, "--tls-key-file", self.tls.key]
        return [*flags, "--tls-ca-cert-file", self.tls.ca, "--tls-replication", "yes"]

    def command(self):
        command = [PROGRAM, *self.network_flags(), "--save", ""]
        command += ["--requirepass", PASSWORD, "--masterauth", PASSWORD]
        command += ["--repl-diskless-sync-delay", 0]
        if self.clustered:
            command += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
            command += ["--cluster-allow-replica-migration", "no"]
            command += ["--cluster-node-timeout", PATIENT_MS]
            command += ["--tls-cluster", "yes"] if self.tls else []
        return command

    def answers(self):
        try:
            return f"process_id:{self.process.pid}\r".encode() in self("INFO", "server")
        except (OSError, RedisError):
            return False

    def __call__(self, *words):
        """A Sentinel that changes a server's role also closes its clients' connections."""
        try:
            return self.ask(words)
        except (ConnectionError, ssl.SSLError):
            return self.ask(words)

    def ask(self, words):
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection((self.host, self.port), 30))
            if self.tls:
                connection = stack.enter_context(self.context.wrap_socket(connection))
            commands = [["AUTH", self.password], words] if self.password else [words]
            connection.sendall(b"".join(map(encode, commands)))
            stream = stack.enter_context(connection.makefile("rb"))
            return [read_reply(stream) for _ in commands][-1]

    @property
    def is_master(self):
        return self("ROLE")[0] == b"master"

    def follow(self, master):
        self("REPLICAOF", master.host, master.port)

    def await_copy_of(self, master):
        def offset(server):
            return int(server("INFO", "replication").split(b"master_repl_offset:")[1].split()[0])

        eventually(lambda: b"master_link_status:up" in self("INFO", "replication"), "it copies")
        master("PUBLISH", "nobody", "")  # a cluster's map omits a replica that has had nothing
        written = offset(master)
        eventually(lambda: offset(self) >= written, "the replica catches up")

    def fall_behind(self, master):
        """This replica gets nothing more."""
        self.await_copy_of(master)
        self("CONFIG", "SET", "masterauth", "wrong")
        master("CLIENT", "KILL", "TYPE", "replica")

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Sentinel(Redis):
    def __init__(self, folder, master, password, **options):
        super().__init__(folder, **options)
        self.master, self.password = master, password

    def command(self):
        lines = [
            f"sentinel monitor {MASTER_NAME} {self.master.host} {self.master.port} 2",
            f"sentinel auth-pass {MASTER_NAME} {PASSWORD}",
            f"sentinel down-after-milliseconds {MASTER_NAME} {PATIENT_MS}",
            f"sentinel failover-timeout {MASTER_NAME} 3000",
            f'requirepass "{self.password}"',
        ]
        (self.folder / "sentinel.conf").write_text("\n".join(lines) + "\n")
        return [PROGRAM, self.folder / "sentinel.conf", "--sentinel", *self.network_flags()]

    def hurry(self):
        """Shortens its rounds, and keeps a loaded machine from putting it on hold for 30 s."""
        periods = ("INFO-PERIOD", 500, "PUBLISH-PERIOD", 200, "ASK-PERIOD", 200)
        self("SENTINEL", "DEBUG", *periods, "TILT-TRIGGER", 10 * PATIENT_MS)

    def knows(self, others):
        kinds = ("SENTINELS", "REPLICAS")
        return [len(self("SENTINEL", kind, MASTER_NAME)) for kind in kinds] == [others, 1]


class Servers:
    """Its `nodes` are killed at the end, also of a start that fails."""

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()


class RedisPair(Servers):
    """A master and its replica. The URL names `seeds`."""

    def __init__(self, folder, **options):
        self.folder, self.options, self.tls = folder, options, options.get("tls")
        self.nodes = [Redis(folder / f"node{i}", **options) for i in range(2)]
        self.master, self.replica = self.seeds = self.nodes[:]

    @property
    def url(self):
        return url_of(self.seeds)

    def start(self):
        self.replica.start().follow(self.master.start())
        return self

    def promote(self):
        self.replica("REPLICAOF", "NO", "ONE")
        self.master, self.replica = self.replica, self.master

    def swap(self):
        self.promote()
        self.replica.follow(self.master)


class RedisWithSentinels(RedisPair):
    """Three Sentinels, of which two must agree. Their password may be empty."""

    def __init__(self, folder, password=SENTINEL_PASSWORD, **options):
        super().__init__(folder, **options)
        self.sentinels = self.seeds = [
            Sentinel(folder / f"sentinel{i}", self.master, password, **options) for i in range(3)
        ]
        self.nodes += self.sentinels

    @property
    def url(self):
        password = self.sentinels[0].password
        option = "" if password in ("", PASSWORD) else f"?sentinel_password={quote(password)}"
        return f"{url_of(self.seeds, '+sentinel')}/{MASTER_NAME}{option}"

    def start(self):
        super().start()
        for sentinel in self.sentinels:
            sentinel.start().hurry()
        return self

    def await_sentinels(self):
        eventually(lambda: all(one.knows(2) for one in self.sentinels), "the Sentinels meet")

    def await_take_over(self):
        """After the master was killed or frozen."""
        for sentinel in self.sentinels:
            sentinel("SENTINEL", "SET", MASTER_NAME, "down-after-milliseconds", 1000)
        eventually(lambda: self.replica.is_master, "the replica takes over", timeout=60)
        self.master, self.replica = self.replica, self.master
        for sentinel in self.sentinels:
            sentinel("SENTINEL", "SET", MASTER_NAME, "down-after-milliseconds", PATIENT_MS)


class RedisCluster(Servers):
    """Three masters, and a replica of the first, which has the slot of the erasures."""

    def __init__(self, folder, **options):
        self.nodes = [Redis(folder / f"node{i}", clustered=True, **options) for i in range(4)]
        self.masters, self.replica = self.nodes[:3], self.nodes[3]
        self.seeds, self.tls = self.nodes, options.get("tls")

    @property
    def url(self):
        return url_of(self.seeds)

    @property
    def master(self):
        return self.masters[0]

    def start(self):
        for i, node in enumerate(self.nodes):
            node.start()("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
        third = self.master("CLUSTER", "KEYSLOT", "erasures") * 3 // SLOTS
        for i, node in enumerate(self.masters):
            at = (third + i) % 3
            node("CLUSTER", "ADDSLOTSRANGE", SLOTS * at // 3, SLOTS * (at + 1) // 3 - 1)
        for i, node in enumerate(self.nodes):
            for other in self.nodes[:i]:
                node("CLUSTER", "MEET", other.host, other.port, other.bus_port)
        first = self.master("CLUSTER", "MYID")
        eventually(lambda: first in self.replica("CLUSTER", "NODES"), "the replica meets")
        self.replica("CLUSTER", "REPLICATE", first)
        return self.settle()

    def settle(self):
        def agrees(node):
            ports = {entry[2][1] for entry in node("CLUSTER", "SLOTS")}
            serves = b"cluster_state:ok" in node("CLUSTER", "INFO")
            return serves and ports == {master.port for master in self.masters}

        live = [*self.masters, *filter(None, [self.replica])]
        eventually(lambda: all(map(agrees, live)), "the cluster agrees", timeout=60)
        return self

    def await_replica(self):
        """It has caught up, and every master knows it."""
        self.replica.await_copy_of(self.master)
        line = b"slave " + self.master("CLUSTER", "MYID")
        eventually(lambda: all(line in node("CLUSTER", "NODES") for node in self.masters))

    def await_take_over(self):
        """After the first master was killed or frozen, or its replica was told to."""
        self.replica("CONFIG", "SET", "cluster-replica-validity-factor", 0)
        others = [*self.masters[1:], self.replica]
        for node in others:
            node("CONFIG", "SET", "cluster-node-timeout", 1000)
        eventually(lambda: self.replica.is_master, "the replica takes over", timeout=60)
        for node in others:
            node("CONFIG", "SET", "cluster-node-timeout", PATIENT_MS)
        self.masters[0], self.replica = self.replica, None
        self.settle()

    def fail_over(self):
        """Kills the first master, and promotes its replica."""
        self.masters[0].kill()
        self.replica("CLUSTER", "FAILOVER", "TAKEOVER")
        self.masters[0], self.replica = self.replica, None
        self.settle()

    def restart(self):
        """Only the last shard."""
        self.masters[-1].restart()
        return self.settle()

    @contextlib.contextmanager
    def frozen(self):
        with self.masters[-1].frozen():
            yield
