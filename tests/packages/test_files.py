"""What other programs read: metrics, rules, manifests, man pages and an installed tree."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from harness import web
from harness.containers import output
from harness.engine import chain
from harness.meta import Meta
from harness.sidecar import ROOT, run

pytestmark = pytest.mark.xdist_group("files")
PACKAGING = ROOT / "packaging"
MANIFESTS = sorted((PACKAGING / "kubernetes").iterdir())


def test_promtool_accepts_the_metrics(cluster, folder):
    a = cluster.host(factors={"model": 'a"\\\n'})
    b = cluster.host(
        *web.FLAGS, "--tenant", f"t={folder}/t", ssd="4MiB", factors={"model": 'a"\\\n'}
    )
    a.save(chain("a", 3)), b.fetch(chain("a", 3))
    with Meta(folder / "meta", *web.FLAGS) as meta:
        for server in (b.sidecar, meta):
            status, text = web.get(server, "/metrics")
            assert status == 200
            output("promtool", "check", "metrics", input=text)


def test_promtool_accepts_the_rules_and_the_dashboards_queries(folder):
    output("promtool", "check", "rules", PACKAGING / "monitoring/alerts.yaml")
    output("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))
    panels = json.loads((PACKAGING / "monitoring/dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (folder / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in output("promtool", "check", "rules", folder / "rules")


def test_the_manifests_pass_their_schemas():
    assert output("kubernetes-validate", "--strict", *MANIFESTS).count("passed for") == 4
    schema = ("--builtin-schema", "vendor.compose-spec")
    output("check-jsonschema", *schema, PACKAGING / "compose.yaml")


def test_the_settings_and_versions_in_the_manifests_are_the_programs():
    known = run("kvringd", "--help").stdout + run("kvring-meta", "--help").stdout
    version = run("kvringd", "--version").stdout.split()[1]
    for path in [*MANIFESTS, PACKAGING / "compose.yaml", *PACKAGING.glob("debian/*.default")]:
        for variable in re.findall(r"KVRING_\w+", path.read_text()):
            assert f"({variable})" in known, path
        assert set(re.findall(r"\bkvring:(\d\S*)", path.read_text())) <= {version}, path


def test_the_sidecar_claims_no_gpu_and_the_engine_shares_only_the_socket():
    sidecar, engine = (
        yaml.safe_load((PACKAGING / f"kubernetes/{name}.yaml").read_text())["spec"]
        for name in ("sidecar", "engine")
    )
    assert sidecar["template"]["spec"]["hostPID"]
    assert "gpu" not in str(sidecar["template"]["spec"]["containers"][0]["resources"])
    assert [v["hostPath"]["path"] for v in engine["volumes"] if "hostPath" in v] == ["/run/kvring"]
    assert not [name for name in engine if name.startswith("host")]


@pytest.mark.timeout(300)
def test_install_keeps_to_its_prefix_and_the_man_pages_have_every_option(folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    output("make", "-C", ROOT, "install", "PREFIX=/opt/kv", f"DESTDIR={folder}/a b", env=env)
    prefix = folder / "a b/opt/kv"
    assert all(prefix in path.parents for path in folder.rglob("*") if path.is_file())
    assert (prefix / "lib/pkgconfig/kvring.pc").read_text().startswith("prefix=/opt/kv\n")
    assert "=/opt/kv/bin/kvringd" in (prefix / "lib/systemd/system/kvringd.service").read_text()
    for page in prefix.glob("share/man/*/*"):
        shown = output(
            "man", "--nh", "--local-file", page, env=env | {"MANWIDTH": "200", "LC_ALL": "C"}
        )
        if page.stem == "libkvring":
            names = re.findall(r"\b(kvr_\w+)\(", (prefix / "include/kvring.h").read_text())
        else:
            names = re.findall(r"^  (--\S+)", output(prefix / "bin" / page.stem, "--help"), re.M)
        assert names
        assert [name for name in names if name not in shown] == []
