"""What Helm makes of the chart without a cluster."""

import json
import re

import pytest
import yaml

from harness.containers import output
from harness.kubernetes import CHART, helm
from harness.sidecar import ROOT, run

pytestmark = pytest.mark.xdist_group("files")
DISK = "ssd.folders={/mnt/a},ssd.size=1Ti"
VALKEY = "directory.type=valkey,directory.valkey.url="
MONITORING = ",".join(
    f"monitoring.{part}.enabled=true" for part in ("podMonitor", "rules", "dashboard")
)
# Options that the chart's own values stand for, or that a pod has no use for.
NOT_SETTINGS = (
    "socket admin-socket tenant tenant-ssd tenant-ttl tenant-keep erasure-log http pool-size "
    "pool-file ssd-dir ssd-size meta meta-password-file meta-tls-ca meta-tls-cert meta-tls-key "
    "listen advertise secret-file encryption tls-cert tls-key tls-ca tls-name allow-no-secret "
    "doctor"
)


def render(folder, *arguments, chart=CHART, values=None):
    result = helm(folder, "template", "kvring", chart, *arguments, values=values)
    assert result.returncode == 0, result.stderr
    return {thing["kind"]: thing for thing in yaml.safe_load_all(result.stdout) if thing}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def variables_of(workload):
    return {entry["name"]: entry.get("value") for entry in pod_of(workload)["containers"][0]["env"]}


def test_the_charts_version_and_settings_are_the_programs():
    version = run("kvringd", "--version").stdout.split()[1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    for page in ("deploying", "kubernetes"):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert set(re.findall(r"\bkvring:(\d+\.[\d.]*\d)", text)) == {version}, page
    schema = json.loads((CHART / "values.schema.json").read_text())
    options = re.findall(r"^  --(\S+).*\(KVRING_", run("kvringd", "--help").stdout, re.M)
    assert set(schema["properties"]["settings"]["properties"]) == set(options) - set(
        NOT_SETTINGS.split()
    )


def test_the_schema_allows_the_counts_that_the_program_does():
    schema = json.loads((CHART / "values.schema.json").read_text())
    settings = schema["properties"]["settings"]["properties"]
    bounded = {name: rule for name, rule in settings.items() if "maximum" in rule}
    assert "peer-streams" in bounded
    for name, rule in bounded.items():
        low, high = rule["minimum"], rule["maximum"]
        for value in (low - 1, low, high, high + 1):
            said = run("kvringd", f"--{name}={value}", "--advertise", "alone").stderr
            assert ("--advertise needs --listen" in said) == (low <= value <= high), said


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ("pool.sise=1Gi", "'sise' not allowed"),
        ("pool.size=30G", "/pool/size"),
        ("pool.size=null", "missing property 'size'"),
        ("settings.eviciton=lru", "'eviciton' not allowed"),
        ("settings.eviction=fifo", "'lru', 'reuse'"),
        ("settings.pool-size=1Gi", "'pool-size' not allowed"),
        ("tenants.lab.quota=1Gi", "'quota' not allowed"),
        ("tenants.Lab_1.ram=1Gi", "Lab_1"),
        ("gpu.access=cdi", "'runtimeClass', 'nri', 'none'"),
        ("ssd.folders={mnt},ssd.size=1Ti", "/ssd/folders/0"),
        ("ssd.folders={/mnt/a}", "needs ssd.size"),
        ("ssd.size=1Ti", "needs ssd.folders"),
        ("tenants.default.ram=1Gi", "takes no ram"),
        ("tenants.lab.ssd=1Gi", "tenants.lab.ssd needs"),
        ("tenants.a.ram=29.5GiB,tenants.b.ram=512Mi", "leave some of pool.size 30Gi"),
        ("tenants.a.ram=8Gi,tenants.a.keep=6Gi", "half of its ram"),
        ("tenants.a.ram=20Gi,tenants.b.keep=3Gi,tenants.default.keep=3Gi", "together keep half"),
        (f"{DISK},tenants.a.ssd=1.1TB", "leave some of ssd.size 1Ti"),
        (",".join(f"tenants.t{n}.ttl=1h" for n in range(32)), "32 tenants"),
        ("hostFolders.tenants=/run/kvring/tenants", "which engines mount"),
        ("directory.type=valkey", "needs directory.valkey.url"),
        ("directory.valkey.url=redis://v", "set that to valkey"),
        (f"{VALKEY}redis://user:word@v", "has a password"),
        (f"{VALKEY}redis+sentinel://v/name?sentinelPassword=word", "has a password"),
        (f"{VALKEY}redis://v,peers.encryption=required", "must begin with rediss"),
        ("tls.existingSecret=a,tls.issuerRef.name=b", "not both"),
        ("tls.name=a", "tls.name needs"),
        ("tls.existingSecret=a,directory.type=none", "there is none"),
        ("tls.existingSecret=a,peers.encryption=off", "peers.encryption is off"),
        ("peers.port=7102", "must differ"),
    ],
    ids=lambda text: text[:40],
)
def test_a_typo_or_a_bad_combination_is_refused_by_name(folder, values, error):
    result = helm(folder, "template", "kvring", CHART, "--set", values)
    assert result.returncode == 1
    assert error in result.stderr


def test_the_packed_chart_has_the_projects_rules_and_dashboard(folder):
    for command in (("lint", "--strict", CHART), ("package", CHART, "-d", folder)):
        result = helm(folder, *command)
        assert result.returncode == 0, result.stdout + result.stderr
    made = render(folder, "--set", MONITORING, chart=next(folder.glob("*.tgz")))
    source = ROOT / "packaging/monitoring"
    assert made["PrometheusRule"]["spec"] == yaml.safe_load((source / "alerts.yaml").read_text())
    (dashboard,) = made["ConfigMap"]["data"].values()
    assert json.loads(dashboard) == json.loads((source / "dashboard.json").read_text())
    monitor = made["PodMonitor"]["spec"]
    (names,), (endpoint,) = monitor["selector"]["matchExpressions"], monitor["podMetricsEndpoints"]
    for workload in (made["DaemonSet"], made["Deployment"]):
        metadata = workload["spec"]["template"]["metadata"]
        assert monitor["selector"]["matchLabels"].items() <= metadata["labels"].items()
        assert metadata["labels"][names["key"]] in names["values"]
        assert endpoint["port"] in [
            port["name"] for port in pod_of(workload)["containers"][0]["ports"]
        ]
        assert "prometheus.io/scrape" not in metadata["annotations"]


def test_cert_manager_is_asked_for_the_certificate_that_the_pods_expect(folder):
    made = render(folder, "--set", "tls.issuerRef.name=ca,tls.issuerRef.kind=ClusterIssuer")
    asked = made["Certificate"]["spec"]
    assert {"server auth", "client auth"} <= set(asked["usages"])
    for workload in (made["DaemonSet"], made["Deployment"]):
        assert asked["dnsNames"] == [variables_of(workload)["KVRING_TLS_NAME"]]
        assert f"'name': '{asked['secretName']}'" in str(pod_of(workload)["volumes"])


def test_the_sidecar_has_no_access_that_its_values_do_not_need(folder):
    made = render(folder, "--set", "gpu.access=none", "--set-json", "drain.retireTaints=[]")
    pod = pod_of(made["DaemonSet"])
    assert not {"hostPID", "hostNetwork", "runtimeClassName"} & set(pod)
    assert not pod["nodeSelector"]
    assert not pod["automountServiceAccountToken"]
    assert "ClusterRole" not in made
    assert render(folder)["ClusterRole"]["rules"] == [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}
    ]


def test_further_settings_and_pod_fields_arrive_as_they_were_written(folder):
    term = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    fields = {"affinity": {"nodeAffinity": required}, "priorityClassName": "high"}
    values = {
        "image": {"pullSecrets": ["registry"]},
        "pool": {"size": "1.5TB"},
        "settings": {"huge-pages": False, "copy-threads": 0},
        "directory": {"meta": fields},
        "sidecar": {
            "resources": {"limits": {"rdma/hca": 1}},
            "extraVolumes": [{"name": "more", "emptyDir": {}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
            **fields,
        },
    }
    made = render(folder, values=values)
    (folder / "all.yaml").write_text(yaml.safe_dump_all(made.values()))
    assert output("kubernetes-validate", "--strict", folder / "all.yaml").count(
        "passed for"
    ) == len(made)
    for workload in (made["DaemonSet"], made["Deployment"]):
        assert fields.items() <= pod_of(workload).items()
        assert pod_of(workload)["imagePullSecrets"] == [{"name": "registry"}]
    sidecar = variables_of(made["DaemonSet"])
    assert (sidecar["KVRING_HUGE_PAGES"], sidecar["KVRING_COPY_THREADS"]) == ("false", "0")
    assert variables_of(made["Deployment"])["KVRING_MAX_ENTRIES"] == "30000000"
    container = pod_of(made["DaemonSet"])["containers"][0]
    assert container["resources"]["limits"] == {"memory": "1434608Mi", "rdma/hca": 1}
    assert container["volumeMounts"][-1]["mountPath"] == "/more"
