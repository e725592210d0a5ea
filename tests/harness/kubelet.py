"""Stands in for the kubelets and the network of a few nodes. podman runs the containers.

It knows only what the API server holds. Each node has a folder as its root, and each pod gets a
new network namespace and address. The lab's router carries host ports and Services to them.
No container is restarted: one that ends by itself fails the test.
"""

import base64
import contextlib
import datetime
import http.client
import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from harness.containers import LIMITS
from harness.kubernetes import API_PORT, API_SERVICE_IP, await_state
from harness.network import within

CAPACITY = {"cpu": "64", "memory": "512Gi", "pods": "110"}


def now():
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


class Node:
    def __init__(self, name, machine, folder, shm):
        self.name, self.machine, self.folder, self.shm = name, machine, folder, shm

    def path(self, path):
        root = self.shm if path.startswith("/dev/shm/") else self.folder
        return root / self.name / path.lstrip("/")


class Pod:
    """With one container. After its end it has `hook`, the result of preStop, and `exit_code`."""

    def __init__(self, kubelet, manifest):
        self.kubelet, self.api, self.podman = kubelet, kubelet.api, kubelet.podman
        self.manifest, self.metadata, self.spec = manifest, manifest["metadata"], manifest["spec"]
        self.name, self.node = self.metadata["name"], kubelet.nodes[self.spec["nodeName"]]
        self.scope = f"/api/v1/namespaces/{self.metadata['namespace']}"
        (self.container,) = self.spec["containers"]
        self.machine = self.node.machine if self.spec.get("hostNetwork") else kubelet.lab.machine()
        self.folder = kubelet.folder / "pods" / self.metadata["uid"]
        self.folder.mkdir(parents=True)
        self.group = self.spec["securityContext"].get("fsGroup", 0)
        self.status = {"hostIP": self.node.machine.ipv4, "podIP": self.machine.ipv4}
        self.deleted = threading.Event()
        self.hook = self.exit_code = None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def port(self, name):
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return ports.get(name, name)

    def get(self, port, path):
        connection = http.client.HTTPConnection(self.machine.ipv4, self.port(port), timeout=10)
        with contextlib.closing(connection):
            within(self.kubelet.lab.router, connection.connect)
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ipcctl(self, *arguments):
        return json.loads(self.podman("exec", self.name, "ipcctl", "--json", *arguments))

    # ---- Volumes ----

    def _field(self, reference):
        part, name = reference["fieldRef"]["fieldPath"].split(".")
        return (self.manifest | {"status": self.status})[part][name]

    def _files(self, kind, source):
        if kind == "serviceAccountToken":
            path = f"{self.scope}/serviceaccounts/{self.spec['serviceAccountName']}/token"
            answer = json.loads(self.api.ask("POST", path, {"spec": {}}))
            return {source["path"]: answer["status"]["token"]}
        if kind == "downwardAPI":
            return {item["path"]: self._field(item) for item in source["items"]}
        path = f"{self.scope}/{kind.lower()}s/{source.get('name') or source['secretName']}"
        data = await_state(lambda: self.api.find(path), path)["data"]
        if kind == "secret":
            data = {key: base64.b64decode(value).decode() for key, value in data.items()}
        if "items" in source:
            return {item["path"]: data[item["key"]] for item in source["items"]}
        return data

    def _make_volume(self, volume):
        ((kind, source),) = (item for item in volume.items() if item[0] != "name")
        if kind == "hostPath":
            assert source["type"] == "DirectoryOrCreate"
            self.node.path(source["path"]).mkdir(0o755, parents=True, exist_ok=True)
            return self.node.path(source["path"])
        path = self.folder / volume["name"]
        path.mkdir()
        os.chown(path, 0, self.group)
        path.chmod(0o2777)
        for part in [] if kind == "emptyDir" else source.get("sources", [{kind: source}]):
            for name, text in self._files(*next(iter(part.items()))).items():
                (path / name).write_text(text)
                (path / name).chmod(source["defaultMode"])
        return path

    # ---- Containers ----

    def _variables(self, container):
        made = {"KUBERNETES_SERVICE_HOST": API_SERVICE_IP, "KUBERNETES_SERVICE_PORT": "443"}
        for entry in container.get("env", []):
            value = self._field(entry["valueFrom"]) if "valueFrom" in entry else entry["value"]
            made[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda m: made.get(m[1], m[0]), value)
        return [f"--env={name}={value}" for name, value in made.items()]

    def _confinement(self, container):
        context = container["securityContext"]
        flags = [f"--cap-drop={name}" for name in context["capabilities"]["drop"]]
        flags += [f"--cap-add={name}" for name in context["capabilities"].get("add", [])]
        flags += [
            f"--group-add={self.group}",
            "--pid=host" if self.spec.get("hostPID") else "--pid=private",
        ]
        if "runAsUser" in context:
            flags += [f"--user={context['runAsUser']}"]
        if context.get("readOnlyRootFilesystem"):
            flags += ["--read-only", "--read-only-tmpfs=false"]
        if not context.get("allowPrivilegeEscalation", True):
            flags += ["--security-opt=no-new-privileges"]
        if profile := context.get("seccompProfile", {}).get("localhostProfile"):
            flags += [
                f"--security-opt=seccomp={self.node.path('/var/lib/kubelet/seccomp')}/{profile}"
            ]
        if memory := container["resources"].get("limits", {}).get("memory"):
            flags += [f"--memory={memory.removesuffix('i')}"]
        return flags

    def _run_arguments(self, container, volumes):
        flags = ["run", "--rm", "--pull=never", "--no-healthcheck", "--ipc=private", *LIMITS]
        flags += [f"--network=ns:{self.machine.path}", f"--hostname={self.name}"]
        flags += [f"--name={self.name}"] if container is self.container else []
        flags += [*self._variables(container), *self._confinement(container)]
        for service in self.api.items(f"{self.scope}/services"):
            name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
            flags += [
                f"--add-host={name}{end}:{address}"
                for end in ("", f".{self.metadata['namespace']}.svc")
            ]
        for mount in container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            flags += [f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{mode}"]
        if "command" in container:
            flags += [f"--entrypoint={json.dumps(container['command'])}"]
        return [*flags, container["image"], *container.get("args", [])]

    def _passes_probes(self, process):
        assert process.poll() is None, self.log
        probes = (self.container[name]["httpGet"] for name in ("livenessProbe", "readinessProbe"))
        try:
            return all(self.get(probe["port"], probe["path"])[0] == 200 for probe in probes)
        except OSError:
            return False

    def live(self):
        volumes = {volume["name"]: self._make_volume(volume) for volume in self.spec["volumes"]}
        for container in self.spec.get("initContainers", []):
            self.podman(*self._run_arguments(container, volumes))
        with (self.folder / "log").open("w") as log:
            arguments = self._run_arguments(self.container, volumes)
            process = self.podman.spawn(*arguments, stdout=log, stderr=subprocess.STDOUT)
        try:
            await_state(lambda: self._passes_probes(process), f"{self.name} is ready")
            ready = {"type": "Ready", "status": "True", "lastTransitionTime": now()}
            status = self.status | {"phase": "Running", "conditions": [ready]}
            self.api.ask("PATCH", f"{self.scope}/pods/{self.name}/status", {"status": status})
            while not self.deleted.wait(0.1):
                assert process.poll() is None, self.log
            if hook := self.container.get("lifecycle", {}).get("preStop"):
                self.hook = self.podman.attempt("exec", self.name, *hook["exec"]["command"])
        finally:
            process.terminate()  # podman passes it on
            self.exit_code = process.wait(self.spec["terminationGracePeriodSeconds"])
        self.api.ask("DELETE", f"{self.scope}/pods/{self.name}?gracePeriodSeconds=0")


class Kubelet:
    def __init__(self, api, podman, lab, folder, shm):
        self.api, self.podman, self.lab, self.folder, self.shm = api, podman, lab, folder, shm
        self.nodes, self.pods, self.work = {}, {}, []
        self.threads, self.ended = ThreadPoolExecutor(32), threading.Event()
        lab.router.tune({"ipv4/conf/all/route_localnet": 1})
        self._route()
        self.work.append(self.threads.submit(self._follow))

    def add_node(self, name, labels, taints):
        self.nodes[name] = Node(name, self.lab.machine(), self.folder / "nodes", self.shm)
        status = {"capacity": CAPACITY, "conditions": [{"type": "Ready", "status": "True"}]}
        node = {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}}
        self.api.create({"apiVersion": "v1", "kind": "Node", "status": status, **node})

    def running(self):
        return [pod for pod in list(self.pods.values()) if pod.exit_code is None]

    def check(self):
        self.api.check()
        for work in self.work:
            if work.done():
                work.result()

    def close(self):
        self.ended.set()
        self.work[0].exception()
        for pod in self.pods.values():
            pod.deleted.set()
        self.threads.shutdown()

    def _follow(self):
        while not self.ended.wait(0.15):
            for manifest in self.api.items("/api/v1/pods?fieldSelector=spec.nodeName!="):
                uid = manifest["metadata"]["uid"]
                if uid not in self.pods:
                    self.pods[uid] = Pod(self, manifest)
                    self._route()
                    self.work.append(self.threads.submit(self.pods[uid].live))
                if "deletionTimestamp" in manifest["metadata"]:
                    self.pods[uid].deleted.set()

    def _route(self):
        routes = {(API_SERVICE_IP, 443): ("127.0.0.1", API_PORT)}
        services = self.api.items("/api/v1/services")
        for pod in self.running():
            for port in pod.container["ports"]:
                if "hostPort" in port and not pod.spec.get("hostNetwork"):
                    target = (pod.machine.ipv4, port["containerPort"])
                    routes[pod.node.machine.ipv4, port["hostPort"]] = target
            for spec in (service["spec"] for service in services):
                if (
                    "selector" in spec
                    and spec["selector"].items() <= pod.metadata["labels"].items()
                ):
                    for port in spec["ports"]:
                        target = (pod.machine.ipv4, pod.port(port["targetPort"]))
                        routes[spec["clusterIP"], port["port"]] = target
        rules = "".join(
            f"ip daddr {address} tcp dport {port} dnat to {to}:{to_port}\n"
            for (address, port), (to, to_port) in routes.items()
        )
        chain = f"chain routes {{\ntype nat hook prerouting priority dstnat\n{rules}}}"
        self.lab.router.run(
            "nft", "-f", "-", script=f"flush ruleset\ntable ip pods {{\n{chain}\n}}\n"
        )
