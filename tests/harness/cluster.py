"""Real sidecars on loopback that stand for hosts, around a real directory."""

from harness.meta import Meta
from harness.ports import free_port
from harness.redis_servers import Redis, RedisCluster
from harness.sidecar import BUILD, eventually

SECRET = "a secret for the tests alone"
PIECE = 4096  # so a block of the made-up engine is 16 KiB, and its record on the SSD 20 KiB

# A loaded machine must not look like a dead host. Tests of timeouts set their own.
PATIENT = {
    "KVRING_META_TIMEOUT": "20s",
    "KVRING_PEER_TIMEOUT": "60s",
    "KVRING_EPOCH_TIMEOUT": "20s",
    "KVRING_PIN_TIMEOUT": "60s",
    "KVRING_NICS": "none",
}


DIRECTORIES = {
    "kvring": lambda folder: Meta(folder, secret=SECRET),
    "redis": Redis,
    "redis cluster": RedisCluster,
}


class Host:
    """A sidecar and an engine. What changes its holdings returns once the directory knows."""

    def __init__(self, sidecar, engine):
        self.sidecar, self.engine = sidecar, engine

    def __getitem__(self, name):
        return self.sidecar[name]

    def await_directory(self, epochs=1):
        def ready():
            state = self["cluster"]
            listed = not state["address"] or (state["epochs"] >= epochs and not state["refilling"])
            return listed and state["asks_directory"] and self["healthy"]

        eventually(ready, "the sidecar is in the directory", timeout=60)
        return self

    def save(self, keys, parent=None):
        assert self.engine.save(keys, parent) == len(keys)
        self.sidecar.ask("flush")

    def evict(self):
        eventually(lambda: not self["pins"], "earlier hits are released")
        self.sidecar.ask("evict")

    def fetch(self, keys, timeout=60):
        """Checks the bytes of the hit, and says where its blocks were."""
        assert self.engine.fetch(keys, timeout=timeout) == sum(self.engine.sources)
        return self.engine.sources

    def await_hit(self, keys):
        """Each try keeps what it got, so the last one's sources say nothing."""
        eventually(lambda: sum(self.fetch(keys)) == len(keys), "a whole hit", timeout=60)

    def owners(self):
        return [peer for peer in self.sidecar.ask("peers") if peer["role"] == "owner"]

    def owner(self):
        (only,) = self.owners()
        return only


class Cluster:
    def __init__(self, folder, sidecars, engines, kind):
        """`kind` names a directory to make, or is one that runs."""
        self.folder, self.sidecars, self.engines = folder, sidecars, engines
        self.secret_file = folder / "secret"
        self.secret_file.write_text(SECRET + "\n")
        (folder / "directory").mkdir()
        self.directory = DIRECTORIES[kind](folder / "directory") if kind in DIRECTORIES else kind
        self.count = 0

    def sidecar(self, *flags, ssd=None, port=0, build=BUILD):
        """`ssd` is a size; `port` None makes a host that only fetches."""
        self.count += 1
        flags += ("--meta", self.directory.url)
        if port is not None:
            flags += ("--listen", f"127.0.0.1:{port}")
        if ssd:
            flags += ("--ssd-dir", self.folder / f"ssd{self.count}", "--ssd-size", ssd)
        env = PATIENT | {"KVRING_SECRET_FILE": str(self.secret_file)}
        return self.sidecars(*flags, env=env, build=build)

    def host(self, *flags, ssd=None, port=0, build=BUILD, **engine):
        sidecar = self.sidecar(*flags, ssd=ssd, port=port, build=build)
        return Host(sidecar, self.engines(sidecar, **{"piece": PIECE} | engine)).await_directory()

    def host_behind(self, relay, *flags, **options):
        """Peers reach this host only through the relay, which has to read their frames."""
        relay.target, relay.secret = free_port(), SECRET
        flags += ("--advertise", relay.address, "--encryption", "off")
        return self.host(*flags, port=relay.target, **options)
