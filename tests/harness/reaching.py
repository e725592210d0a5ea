"""Hosts that reach a cluster's directory by some other way, or listen somewhere else."""

from harness.cluster import PATIENT, PIECE, Host
from harness.sidecar import BUILD


def url_at(directory, address):
    return directory.url.replace(directory.address, address)


def start_host(cluster, *flags, via=None, launcher=(), build=BUILD):
    """`via` stands for the directory's HOST:PORT. Without --listen, the host only fetches."""
    url = url_at(cluster.directory, via) if via else cluster.directory.url
    env = PATIENT | {"KVRING_SECRET_FILE": str(cluster.secret_file)}
    sidecar = cluster.sidecars("--meta", url, *flags, env=env, launcher=launcher, build=build)
    return Host(sidecar, cluster.engines(sidecar, piece=PIECE, instance="e"))


def port_of(directory):
    return int(directory.address.rsplit(":", 1)[1])


def miss_causes(host):
    (answer,) = host.sidecar.ctl("why", "e")
    return {row["cause"]: row["keys"] for row in answer["misses"] if row["keys"]}
