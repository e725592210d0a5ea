"""The factor kvring.name is shown to people, and decides nothing."""

import pytest

import kvring
from harness import web
from harness.engine import chain
from harness.sidecar import run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 8)
HASH = {"model": "9f2c41d7"}


def named(name, **more):
    return HASH | {"kvring.name": name} | more


def models(sidecar, command):
    return [row["model"] for row in sidecar.ctl(command)]


def test_engines_that_differ_only_in_the_name_share_a_namespace(sidecar, engines):
    engines(sidecar, factors=HASH).save(KEYS)
    assert models(sidecar, "namespaces") == [HASH["model"]]
    for name in ("org/model", "/models/copy"):
        assert engines(sidecar, factors=named(name)).fetch(KEYS) == 8
    assert models(sidecar, "namespaces") == ["org/model"]
    assert models(sidecar, "clients") == [HASH["model"], "org/model", "/models/copy"]


def test_the_clients_of_an_instance_need_not_agree_on_the_name(sidecar, engines):
    first = engines(sidecar, instance="e", shard=0, shards=2, factors=HASH)
    second = engines(sidecar, instance="e", shard=1, shards=2, factors=HASH)
    options = {"socket": sidecar.socket, "instance": "e"}
    with (
        kvring.attach(None, {"kvring.name": "org/model"}, **options),
        kvring.attach(None, named("other"), **options),
    ):
        assert first.save(KEYS) == second.save(KEYS) == first.fetch(KEYS) == 8
        assert models(sidecar, "clients") == ["org/model"] * 4
        assert models(sidecar, "namespaces") == ["org/model"]


def test_every_view_shows_the_name_and_why_finds_no_difference_in_it(sidecars, engines):
    sidecar = sidecars(*web.FLAGS)
    engines(sidecar, factors=named("org/old", dtype="bf16")).save(KEYS)
    engines(sidecar, instance="e", factors=named("org/new", dtype="fp16")).fetch(KEYS)
    (near,) = sidecar.ctl("why", "e")[0]["near_namespaces"]
    assert [row["what"] for row in near["differences"]] == ["dtype"]
    for command in (["clients"], ["namespaces"], ["why", "e"]):
        shown = run("ipcctl", *command, "--socket", sidecar.socket).stdout
        assert ("org/old" in shown, "org/new" in shown) == (True, True)
    assert 'model="org/old"' in web.get(sidecar, "/metrics")[1]


def test_a_long_name_keeps_its_end_and_outlasts_a_restart_and_a_full_label(sidecars, engines, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    filler = {f"a{i}": "x" * 60 for i in range(30)}
    engine = engines(sidecar, factors=named("/" + "\u5f15" * 99 + "/llama-ft2", **filler))
    engine.save(KEYS), engine.cache.close()
    sidecar.restart()
    assert models(sidecar, "namespaces") == ["..." + "\u5f15" * 17 + "/llama-ft2"]
