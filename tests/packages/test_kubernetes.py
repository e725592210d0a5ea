"""The Helm chart and the plain manifests under a real control plane, with their pods in podman."""

import contextlib
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from harness.certificates import Authority
from harness.kubelet import Kubelet
from harness.kubernetes import CHART, ApiError, ControlPlane, await_state, need, path_of
from harness.network import within
from harness.redis_servers import PASSWORD, Redis
from harness.sidecar import ROOT, run
from netlab.lab import Lab, UnavailableError

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("image")]
FROM_RAM = "32 from RAM, 0 from SSD, 0 from peers, 0 wrong"
FROM_SSD = "0 from RAM, 32 from SSD, 0 from peers, 0 wrong"
GPU_TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
# A busy machine must not look like a dead directory or peer.
SMALL = {
    "pool": {"size": "64Mi", "overhead": "192Mi"},
    "settings": {
        "meta-timeout": "5s",
        "peer-timeout": "20s",
        "epoch-timeout": "30s",
        "nics": "none",
    },
    "sidecar": {"minReadySeconds": 0},
}


@pytest.fixture(scope="module")
def kubelet(podman):
    need("helm", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
    version = run("kvringd", "--version").stdout.split()[1]
    podman("tag", "kvring", f"kvring:{version}", "kvring:next")
    with contextlib.ExitStack() as stack:
        folder, shm = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvring-test-", dir=root)))
            for root in ("/tmp", "/dev/shm")
        )
        try:
            lab = stack.enter_context(Lab())
            api = stack.enter_context(ControlPlane(folder, lab.router)).start()
            made = stack.enter_context(contextlib.closing(Kubelet(api, podman, lab, folder, shm)))
            made.add_node("cpu", {}, [])
        except UnavailableError as error:
            pytest.skip(str(error))
        for name in ("gpu-a", "gpu-b"):
            made.add_node(name, {"nvidia.com/gpu.present": "true"}, [GPU_TAINT])
        yield made


class Engine:
    """In a container that has only the socket's folder and its group, as an engine's pod has."""

    def __init__(self, podman, program, sockets):
        flags = ("--rm", "-i", "--cap-drop=all", "--user=1234:1234", "--group-add=10001")
        mounts = ("-v", f"{sockets}:/run/kvring:ro", "-v", f"{program}:/engine:ro")
        arguments = podman.apart(
            *flags, *mounts, "--no-healthcheck", "--entrypoint=/engine", "kvring"
        )
        self.process = podman.spawn(
            *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().strip()
        assert answer, "the engine has ended"
        assert "wrong" not in answer or answer.endswith(" 0 wrong")
        return answer

    def save(self, prompt):
        await_state(lambda: self.ask(f"save {prompt}") == "saved 32", "the engine saves")

    def first_hit(self, prompt):
        """It misses until it has attached again, and until a peer has listed all of the prompt."""
        return await_state(lambda: self.ask(f"load {prompt}").replace("miss", ""), "a hit")

    def close(self):
        self.process.communicate()


class Site(contextlib.ExitStack):
    """A Kubernetes namespace, on nodes whose disks and memory are empty."""

    def __init__(self, kubelet, program):
        super().__init__()
        self.kubelet, self.api, self.program = kubelet, kubelet.api, program
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.api.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}}
        )
        await_state(lambda: self.find("v1", "ServiceAccount", "default"), "the controllers run")
        if not self.api.items(path_of(RUNTIME_CLASS)):
            self.api.create(RUNTIME_CLASS)
        self.callback(self._clear)

    def path(self, version, kind, name=""):
        return f"{path_of({'apiVersion': version, 'kind': kind}, self.namespace)}/{name}"

    def find(self, *which):
        return self.api.find(self.path(*which))

    def add_secret(self, name, data):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        self.api.create(secret | {"stringData": data}, self.namespace)

    def try_helm(self, command, *arguments, values=None):
        return self.api.helm(command, "-n", self.namespace, "kvring", *arguments, values=values)

    def helm(self, *arguments, values=None):
        result = self.try_helm(*arguments, values=values)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _is_settled(self, pods):
        self.kubelet.check()
        for kind, counts in (
            ("DaemonSet", ("desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable")),
            ("Deployment", ("replicas", "updatedReplicas", "availableReplicas")),
        ):
            for thing in self.find("apps/v1", kind)["items"]:
                status = thing["status"]
                is_seen = status.get("observedGeneration") == thing["metadata"]["generation"]
                if not is_seen or len({status.get(count, 0) for count in counts}) > 1:
                    return False
        found = self.find("v1", "Pod")["items"]
        steady = [
            pod
            for pod in found
            if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        ]
        return len(found) == len(steady) == pods

    def settle(self, pods, meanwhile=lambda: True):
        await_state(lambda: meanwhile() and self._is_settled(pods), f"{pods} pods have rolled out")

    def pod(self, node):
        (pod,) = (pod for pod in self.kubelet.running() if pod.node.name == node)
        return pod

    def engine(self, node, folder="/run/kvring"):
        made = Engine(self.kubelet.podman, self.program, self.kubelet.nodes[node].path(folder))
        return self.enter_context(contextlib.closing(made))

    def taint(self, node, *taints):
        self.api.ask("PATCH", f"/api/v1/nodes/{node}", {"spec": {"taints": [GPU_TAINT, *taints]}})

    def remove_workloads(self):
        for kind in ("DaemonSet", "Deployment"):
            self.api.ask("DELETE", self.path("apps/v1", kind) + "?propagationPolicy=Background")
        self.settle(0)

    def _clear(self):
        self.remove_workloads()
        for service in self.find("v1", "Service")["items"]:
            self.api.ask("DELETE", self.path("v1", "Service", service["metadata"]["name"]))
        for name in ("gpu-a", "gpu-b"):
            self.taint(name)
            for root in (self.kubelet.nodes[name].folder, self.kubelet.nodes[name].shm):
                shutil.rmtree(root / name, ignore_errors=True)


@pytest.fixture
def site(kubelet, engine_program):
    with Site(kubelet, engine_program) as made:
        yield made


def roll(site, engine, *command, values=None):
    """The engine goes on asking while each pod is replaced, and no answer has a wrong byte."""
    old = [site.pod(node) for node in ("gpu-a", "gpu-b")]
    site.helm(*command, values=values)
    site.settle(3, meanwhile=lambda: engine.ask("load 0"))
    for pod in old:
        assert pod.hook.returncode == 0, pod.hook.stderr
        assert pod.exit_code == 0, pod.log
        assert pod.log.index("drain to the SSD done") < pod.log.index('"stopping"')
        assert "drain to peers" not in pod.log


def test_an_engine_hits_across_an_upgrade_and_a_rollback_and_a_retired_node_hands_over(site):
    for node in ("gpu-a", "gpu-b"):
        profiles = site.kubelet.nodes[node].path("/var/lib/kubelet/seccomp")
        profiles.mkdir(parents=True)
        shutil.copy(ROOT / "packaging/seccomp.json", profiles / "kvring.json")
    values = SMALL | {
        "ssd": {"folders": ["/mnt/nvme0/kvring", "/mnt/nvme1/kvring"], "size": "128Mi"},
        "tenants": {"lab": {"ram": "24Mi", "ssd": "48Mi", "ttl": "12h", "keep": "4Mi"}},
        "drain": {"limit": "1Gi"},
    }
    site.helm("install", CHART, "--set=sidecar.seccompProfile=kvring.json", values=values)
    site.settle(3)
    a, b = site.engine("gpu-a"), site.engine("gpu-b")
    lab_a, lab_b = (site.engine(node, "/run/kvring-tenants/lab") for node in ("gpu-a", "gpu-b"))
    for prompt in range(4):
        a.save(prompt)
    lab_a.save(4)
    assert lab_a.ask("load 1") == "miss"
    assert {ring["io"] for ring in site.pod("gpu-a").ipcctl("ssd")} == {"io_uring"}
    assert site.pod("gpu-a").spec["runtimeClassName"] == "nvidia"

    changes = "--set=image.tag=next,pool.size=96Mi,peers.encryption=required"
    roll(site, a, "upgrade", CHART, changes, values=values)
    assert site.pod("gpu-a").ipcctl("status")["pool_bytes"] == 96 << 20
    assert a.first_hit(1) == FROM_RAM
    assert b.first_hit(2)

    roll(site, a, "rollback")
    assert site.pod("gpu-a").ipcctl("status")["pool_bytes"] == 64 << 20
    assert a.first_hit(1) == FROM_RAM
    assert b.first_hit(3)
    assert {peer["encryption"] for peer in site.pod("gpu-b").ipcctl("peers")} == {"secret"}

    b.save(5)
    assert a.first_hit(5)  # so the new directory knows both nodes
    retired = site.pod("gpu-a")
    site.taint("gpu-a", {"key": "kvring/retire", "effect": "NoExecute"})
    site.settle(2)
    assert retired.hook.returncode == 0, retired.hook.stderr
    assert b.first_hit(1) == lab_b.first_hit(4) == FROM_RAM

    last = site.pod("gpu-b")
    site.helm("uninstall")  # which may take the hook's access to the node away first
    site.settle(0)
    assert "drain to the SSD done" in last.log


def test_with_nri_valkey_and_certificates_an_erasure_waits_for_no_replaced_pod(site, folder):
    site.api.ask("DELETE", path_of(RUNTIME_CLASS))
    assert "set gpu.access to nri" in site.try_helm("install", CHART).stderr

    machine = site.kubelet.lab.machine()
    valkey_tls = Authority(folder / "valkey-ca").issue(machine.ipv4)
    peers_tls = Authority(folder / "peers-ca").issue("cache.example")
    valkey = Redis(folder / "valkey", host=machine.ipv4, tls=valkey_tls)
    site.callback(valkey.kill)
    within(machine, valkey.start)
    for name, issued in (("valkey-tls", valkey_tls), ("peers-tls", peers_tls)):
        texts = (path.read_text() for path in issued)
        site.add_secret(name, dict(zip(("tls.crt", "tls.key", "ca.crt"), texts, strict=True)))
    site.add_secret("own", {"cluster": secrets.token_hex(16), "password": PASSWORD})
    access = {"passwordSecret": "own", "caSecret": "valkey-tls", "clientSecret": "valkey-tls"}
    values = SMALL | {
        "gpu": {"access": "nri"},
        "directory": {"type": "valkey", "valkey": {"url": f"rediss://{valkey.address}", **access}},
        "secret": {"existingSecret": "own", "key": "cluster"},
        "tls": {"existingSecret": "peers-tls", "name": "cache.example"},
        "peers": {"encryption": "required"},
    }
    site.helm("install", CHART, values=values)
    site.settle(2)
    old = site.pod("gpu-a")
    wanted = old.metadata["annotations"][f"nvidia.cdi.k8s.io/container.{old.container['name']}"]
    assert wanted == "management.nvidia.com/gpu=all"
    a, b = site.engine("gpu-a"), site.engine("gpu-b")
    a.save(1)

    site.helm(
        "upgrade", CHART, "--set=peers.hostNetwork=true,sidecar.maxUnavailable=100%", values=values
    )
    site.settle(2)
    assert old.hook.returncode == 0, old.hook.stderr
    assert "drain to" not in old.log
    assert b.first_hit(1)
    assert {peer["encryption"] for peer in site.pod("gpu-b").ipcctl("peers")} == {"certificates"}
    hosts = site.pod("gpu-a").ipcctl("erase", "tenant", "default")["hosts"]
    assert [host["state"] for host in hosts] == ["confirmed"] * 2
    assert b.ask("load 1") == "miss"


def test_the_plain_manifests_work_and_the_chart_takes_over_their_blocks(site):
    site.add_secret("kvring", {"secret": secrets.token_hex(16)})
    for path in sorted((ROOT / "packaging/kubernetes").iterdir()):
        text = (
            path.read_text()
            .replace("value: 30Gi", "value: 64Mi")
            .replace("value: 200Gi", "value: 32Mi")
        )
        for thing in yaml.safe_load_all(text):
            site.api.create(thing, site.namespace, dry=thing["kind"] == "Pod")  # vLLM needs a GPU
    site.settle(3)
    a, b = site.engine("gpu-a"), site.engine("gpu-b")
    a.save(1)
    assert b.first_hit(1)
    site.remove_workloads()

    alone = {"directory": {"type": "none"}, "ssd": {"folders": ["/var/lib/kvring"], "size": "32Mi"}}
    site.helm("install", CHART, values=SMALL | alone)
    site.settle(2)
    assert a.first_hit(1) == FROM_RAM
    assert a.ask("load 2") == "miss"  # and the hit's lease is released by now
    site.pod("gpu-a").ipcctl("evict")
    assert a.first_hit(1) == FROM_SSD


def test_the_generated_secret_is_the_same_in_each_revision_and_cannot_be_replaced(site):
    def secret():
        return site.find("v1", "Secret", "kvring-generated")["data"]["secret"]

    no_pods = {
        "gpu": {"nodeLabel": "none"},
        "directory": {"meta": {"nodeSelector": {"no": "node"}}},
    }
    site.helm("install", CHART, values=no_pods)
    first = secret()
    for command in (["--set=secret.existingSecret=own"], []):
        site.helm("upgrade", CHART, *command, values=no_pods)
        assert secret() == first
    for revision in (2, 1):
        site.helm("rollback", revision)
        assert secret() == first
    blind = yaml.safe_load(site.helm("template", CHART, "-s", "templates/credentials.yaml"))
    with pytest.raises(ApiError, match="immutable"):
        site.api.ask("PATCH", site.path("v1", "Secret", "kvring-generated"), blind)
