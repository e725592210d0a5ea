"""Kubernetes' real control plane, on the loopback of a network namespace, and Helm."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess
import time

import pytest

from harness.certificates import Authority
from harness.network import within
from harness.process import ServerProcess
from harness.sidecar import ROOT

CHART = ROOT / "packaging/helm/kvring"
TOOLS = ROOT / "build/kubernetes-tools/bin"
API_PORT, API_SERVICE_IP = 6443, "10.96.0.1"
CONTROLLERS = (
    "daemonset,deployment,replicaset,garbagecollector,serviceaccount,root-ca-cert-publisher"
)
PATIENCE_SECONDS = 180


def need(*programs):
    if missing := [name for name in programs if not (TOOLS / name).exists()]:
        pytest.skip(f"no {', '.join(missing)}: `make test-packages` installs them with micromamba")


def helm(folder, *arguments, values=None, launcher=()):
    """It reads none of the user's settings, so it knows no cluster but that of `folder`."""
    need("helm")
    env = {"HOME": str(folder), "KUBECONFIG": f"{folder}/kubeconfig"}
    command = [
        *launcher,
        TOOLS / "helm",
        *map(str, arguments),
        *(() if values is None else ("-f", "-")),
    ]
    text = json.dumps(values)
    return subprocess.run(command, input=text, env=env, capture_output=True, text=True, check=False)


def await_state(condition, what):
    """As `eventually`, at a pace that leaves the API server time for its work."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never came true: {what}"
        time.sleep(0.1)
    return value


class ApiError(Exception):
    pass


def path_of(thing, namespace=None):
    """Of the collection that it belongs to."""
    version, kind = thing["apiVersion"], thing["kind"].lower()
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{kind}{'es' if kind.endswith('s') else 's'}"


class ControlPlane(contextlib.ExitStack):
    """etcd, the API server, the scheduler, and the controllers that make pods."""

    def __init__(self, folder, network):
        super().__init__()
        self.folder, self.network, self.servers = folder, network, []
        self.token = secrets.token_hex(16)
        self.tls = Authority(folder / "authority").issue("127.0.0.1", API_SERVICE_IP)
        self.context = ssl.create_default_context(cafile=self.tls.ca)
        self.context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def start(self):
        self.network.batch("ip", "link set lo up")
        self._write_credentials()
        self._spawn("etcd", "--data-dir=data", "--unsafe-no-fsync")
        self._spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--secure-port={API_PORT}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--service-cluster-ip-range={API_SERVICE_IP}/24",
            f"--tls-cert-file={self.tls.cert}",
            f"--tls-private-key-file={self.tls.key}",
            f"--token-auth-file={self.folder}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.tls.cert}",
            f"--service-account-signing-key-file={self.tls.key}",
            # No controller runs that would take its taint off a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        await_state(self._is_ready, "the API server is ready")
        common = (
            f"--kubeconfig={self.folder}/kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self._spawn("kube-scheduler", *common)
        own = (f"--controllers={CONTROLLERS}", f"--root-ca-file={self.tls.ca}")
        self._spawn("kube-controller-manager", *common, *own)
        return self

    def _write_credentials(self):
        (self.folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        server = {
            "server": f"https://127.0.0.1:{API_PORT}",
            "certificate-authority": str(self.tls.ca),
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    def _spawn(self, program, *flags):
        server = ServerProcess(self.folder / program)
        server.spawn([*self.network.launcher, TOOLS / program, *flags], {})
        self.callback(server.kill)
        self.servers.append(server)

    def _is_ready(self):
        self.check()
        try:
            return self.ask("GET", "/readyz") and self.find("/api/v1/namespaces/kube-system")
        except (OSError, ApiError):
            return False

    def check(self):
        for server in self.servers:
            assert server.process.poll() is None, server.log[-3000:]

    def ask(self, method, path, body=None):
        """None if there is no such object."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection("127.0.0.1", API_PORT, context=self.context)
        with contextlib.closing(connection):
            within(self.network, connection.connect)
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        if response.status == 404 and method == "GET":
            return None
        if response.status >= 300:
            raise ApiError(f"{method} {path}: {text}")
        return text

    def find(self, path):
        return json.loads(self.ask("GET", path) or "null")

    def items(self, path):
        return self.find(path)["items"]

    def create(self, thing, namespace=None, dry=False):
        query = "?fieldValidation=Strict" + "&dryRun=All" * dry
        return json.loads(self.ask("POST", path_of(thing, namespace) + query, thing))

    def helm(self, *arguments, values=None):
        return helm(self.folder, *arguments, values=values, launcher=self.network.launcher)
