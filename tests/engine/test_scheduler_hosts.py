"""One engine whose ranks lie on several hosts, each with its own sidecar."""

import pytest
from test_scheduler_models import MLA, WINDOW

import kvring
from harness.sidecar import eventually
from harness.vllm_process import ALWAYS_LOAD
from harness.vllm_rig import BLOCK, FULL, layers, prompt

TEXT = prompt("a", 7 * BLOCK + 9)
HIT = 7 * BLOCK


@pytest.fixture
def nodes(sidecars, folder):
    flags = [("--ssd-dir", folder / f"ssd{n}", "--ssd-size", "16MiB") for n in range(2)]
    return [sidecars(*each).await_recovery() for each in flags]


@pytest.fixture(params=[False, True], ids=["V1", "V2, asynchronous"])
def spread(request, rigs, nodes):
    defaults = {"tensor_parallel_size": 2, "nodes": nodes, "as_on_a_gpu": request.param}
    return lambda *specs, **options: rigs(nodes[0], *specs, **defaults | options)


def empty(node):
    for namespace in node.ask("namespaces"):
        node.ctl("drop", namespace["namespace"])
    eventually(lambda: node["blocks"] == 0)


def await_no_pins(nodes):
    eventually(lambda: [node["leases"] for node in nodes] == [0] * len(nodes))


@pytest.mark.parametrize(
    ("options", "shards"),
    [
        ({"tensor_parallel_size": 4}, ["0,1 of 4", "2,3 of 4"]),
        ({"tensor_parallel_size": 1, "pipeline_parallel_size": 2}, ["0 of 2", "1 of 2"]),
        ({"settings": {"layer_by_layer": True}}, ["0 of 2", "1 of 2"]),
    ],
    ids=str,
)
def test_each_host_stores_its_own_ranks_part(spread, nodes, options, shards):
    assert [spread(**options).ask(TEXT) for _ in range(2)] == [0, HIT]
    factors = [node.ask("namespaces")[0]["factors"] for node in nodes]
    assert [each["shards"] for each in factors] == shards
    await_no_pins(nodes)


def test_latent_kv_is_stored_once_on_each_host_and_serves_an_engine_on_one(spread, rigs, nodes):
    options = {"tensor_parallel_size": 4, "replicated": True, "max_num_batched_tokens": BLOCK}
    spread(MLA, **options).ask(TEXT)
    stored = 7 * sum(spec.page_size_bytes for spec in MLA.values())
    assert [(node["saved_bytes"], node["duplicate_blocks"]) for node in nodes] == [(stored, 0)] * 2
    assert rigs(nodes[1], MLA, **options).ask(TEXT) == HIT


def test_hosts_that_have_changed_places_load_nothing(spread, rigs, nodes):
    spread().ask(TEXT)
    assert rigs(nodes[1], tensor_parallel_size=2, nodes=nodes[::-1]).ask(TEXT) == 0


def test_two_nodes_may_share_one_sidecar(sidecar, rigs):
    rig = rigs(sidecar, tensor_parallel_size=2, nodes=[sidecar, sidecar])
    assert [rig.ask(TEXT), rig.ask(TEXT)] == [0, HIT]


@pytest.mark.parametrize("specs", [layers(FULL), layers(FULL, WINDOW)], ids=["full", "window"])
@pytest.mark.parametrize("loser", [0, 1])
def test_a_loss_on_one_host_is_a_shorter_hit_and_is_made_good(spread, nodes, specs, loser):
    rig = spread(specs)
    rig.ask(TEXT)
    empty(nodes[loser])
    assert rig.ask(TEXT[: 4 * BLOCK + 1]) == 0
    assert [rig.ask(TEXT), rig.ask(TEXT)] == [4 * BLOCK, HIT]
    assert rig.count("failed_loads") == {}
    await_no_pins(nodes)


@pytest.mark.parametrize("on_ssd", [[0], [1], [0, 1]], ids=str)
def test_each_host_reads_from_its_own_disk(spread, nodes, on_ssd):
    rig = spread(settings=ALWAYS_LOAD | {"lookup_timeout": 60})
    rig.ask(TEXT)
    for number in on_ssd:
        nodes[number].ask("flush")
        nodes[number].ask("evict")
    assert [node["blocks"] for node in nodes] == [0 if n in on_ssd else 7 for n in range(2)]
    assert rig.ask(TEXT) == HIT


def test_a_dead_sidecar_on_another_host_is_named_once_and_costs_only_hits(spread, nodes, said):
    rig = spread()
    rig.ask(TEXT)
    nodes[1].kill()
    assert [rig.ask(TEXT), rig.ask(TEXT)] == [0, 0]
    assert ["nothing hits for now, since on node 1" in text for text in said] == [True]
    nodes[1].start().await_recovery().await_clients(2)
    eventually(lambda: rig.ask(TEXT) == HIT)
    await_no_pins(nodes)


def test_a_frozen_sidecar_on_another_host_costs_a_small_share_of_a_requests_time(spread, nodes):
    rig = spread()
    _, computed = rig.first_token(rig.add(TEXT, count=1))
    rig.run()
    with nodes[1].frozen():
        _, waited = rig.first_token(rig.add(TEXT, count=1))
    assert computed <= waited < 1.4 * computed
    rig.run()
    await_no_pins(nodes)


def test_an_aborted_request_leaves_no_pin_on_any_host(spread, nodes):
    rig = spread()
    rig.ask(TEXT)
    for steps in range(1, 6):
        request = rig.add(TEXT)
        for _ in range(steps):
            rig.step()
        rig.abort(request)
        rig.run()
        await_no_pins(nodes)


def test_every_host_sees_the_same_traffic(spread, nodes):
    rig = spread(blocks=20)
    for _ in range(2):
        for number in range(6):
            kept = {"kvring_keep": 60} if number == 0 else None
            rig.add(prompt(number, 5 * BLOCK + 3), transfer_params=kept)
        rig.run()
    counters = ("lookups", "lookup_keys", "saved_bytes", "loaded_blocks", "kept_blocks")
    near, far = ([node[name] for name in counters] for node in nodes)
    assert near == far
    assert near[-2:] == [30, 5]


def test_each_host_judges_a_request_by_its_own_erasures(spread, nodes):
    rig = spread()
    for tag in ("bob", "carol", "alice"):
        nodes[1].ctl("erase", "tag", tag)
    assert [rig.ask(TEXT, cache_salt="alice") for _ in range(2)] == [0, HIT]
    rig.add(prompt("b", 2 * BLOCK), count=3 * BLOCK, cache_salt="alice")
    rig.step()
    nodes[1].ctl("erase", "tag", "alice")
    rig.run()
    eventually(lambda: [node["blocks"] for node in nodes] == [7 + 4, 0])


def test_a_reset_moves_every_host_to_a_fresh_namespace(spread, monkeypatch):
    retired = set()
    monkeypatch.setattr(kvring.Cache, "retire", lambda it: retired.add(it.status().instance[-5:]))
    rig = spread()
    rig.ask(TEXT)
    assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    assert [rig.ask(TEXT), rig.ask(TEXT)] == [0, HIT]
    assert retired == {"node0", "node1"}


def on_ray(config):
    config.parallel_config.distributed_executor_backend = "ray"


def test_under_ray_on_one_host_only_the_first_request_waits_for_word_of_that(sidecar, rigs):
    rigs(sidecar, tensor_parallel_size=2).ask(TEXT)
    plain, ray = (rigs(sidecar, tensor_parallel_size=2, **o) for o in ({}, {"adjust": on_ray}))
    assert [plain.ask(TEXT), ray.ask(TEXT)] == [HIT, HIT]
    before = sidecar["lookups"]
    assert (ray.ask(TEXT), sidecar["lookups"]) == (HIT, before + 1)
    assert ray.scheduler.connector._scheduler._lookups.relay_steps == 0


def test_under_ray_the_workers_tell_each_other_their_hosts(rigs, nodes, monkeypatch):
    where = {"host": 0}

    def place_in_world(config):
        where["host"] = config.parallel_config.rank
        return where["host"], 2

    def as_ray(config):
        on_ray(config)
        config.parallel_config.nnodes = 1

    names = [f"the host with boot id {number}" for number in range(2)]
    monkeypatch.setattr("kvring.vllm.placement.place_in_world", place_in_world)
    monkeypatch.setattr("kvring.vllm.placement._boot_id", lambda: where["host"])
    monkeypatch.setattr("kvring.vllm.placement.gather", lambda *_: names)
    monkeypatch.setattr("kvring.vllm.scheduler.this_host", lambda _: names[0])
    rig = rigs(nodes[0], tensor_parallel_size=2, nodes=nodes, adjust=as_ray)
    assert [rig.ask(TEXT), rig.ask(TEXT), nodes[1]["loaded_blocks"]] == [0, HIT, 7]


def test_workers_that_cannot_learn_their_hosts_turn_caching_off(sidecar, rigs, said, monkeypatch):
    hosts = iter(["another host"])
    monkeypatch.setattr("kvring.vllm.placement._boot_id", lambda: next(hosts, "this one"))
    rig = rigs(sidecar, tensor_parallel_size=2)
    assert [rig.ask(TEXT), rig.ask(TEXT), len(said)] == [0, 0, 1]
    assert "several hosts" in said[0]
