"""The connector beside others, and in vLLM's statistics."""

import prometheus_client as prometheus
import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorLogging,
    KVConnectorProm,
)
from vllm.v1.outputs import KVConnectorOutput

from harness.sidecar import eventually
from harness.vllm_process import ALWAYS_LOAD, with_connector
from harness.vllm_rig import BLOCK, FULL, prompt

TEXT = prompt("a", 5 * BLOCK + 9)


def inside_multi(children, policy="recompute"):
    return {
        "kv_connector": "MultiConnector",
        "kv_connector_module_path": None,
        "kv_connector_extra_config": {"connectors": children},
        "kv_load_failure_policy": policy,
    }


def child(sidecar, settings=None):
    return with_connector(sidecar.socket, settings, kv_load_failure_policy="fail")[
        "kv_transfer_config"
    ]


def test_inside_multiconnector_it_loads_when_chosen_and_saves_what_another_loaded(
    sidecars, rigs, said
):
    first, second = sidecars(), sidecars()
    rigs(second).ask(TEXT)
    rig = rigs(first, transfer=inside_multi([child(first), child(second)]))
    assert (rig.ask(TEXT), first["loads"], second["loads"], first["blocks"]) == (5 * BLOCK, 0, 1, 5)
    assert (rig.ask(TEXT), first["loads"], second["loads"]) == (5 * BLOCK, 1, 1)
    eventually(lambda: second["leases"] == 0)
    assert said == []


def test_a_step_in_which_another_connectors_load_failed_is_not_saved(sidecars, rigs, copies):
    first, second = sidecars(), sidecars()
    rigs(second).ask(TEXT[: 2 * BLOCK + 1])
    within_step = child(second)
    within_step["kv_connector_extra_config"]["layer_by_layer"] = True
    rig = rigs(first, transfer=inside_multi([child(first), within_step]))
    copies.hold("load")
    rig.ask(TEXT)
    copies.held.clear()
    assert rigs(first).ask(TEXT) == 5 * BLOCK


def test_under_the_v2_runner_such_a_step_ends_all_saving(sidecar, rigs, said):
    rig = rigs(sidecar, as_on_a_gpu=True)
    rig.add(TEXT)
    output, connector = rig.scheduler.schedule(), rig.scheduler.connector
    connector._scheduler._tracked[next(iter(output.num_scheduled_tokens))].unproven_steps = 2
    rig.in_flight.append((output, rig.execute(output)))
    connector.update_connector_output(KVConnectorOutput(invalid_block_ids={1}))
    saves = eventually(lambda: sidecar["saves"])
    assert (rig.ask(prompt("b", 100)), sidecar["saves"], len(said)) == (0, saves, 1)
    assert "another connector's load failed" in said[0]


def test_a_policy_that_would_fail_requests_is_named_with_its_fix(sidecar, rigs, said):
    alone = rigs(sidecar, transfer={"kv_load_failure_policy": "fail"})
    inner = rigs(sidecar, transfer=inside_multi([child(sidecar)], policy="fail"))
    assert [rig.scheduler.recompute_kv_load_failures for rig in (alone, inner)] == [True, False]
    assert ['add "kv_load_failure_policy": "recompute"' in warning for warning in said] == [
        True
    ] * 2
    assert "outer MultiConnector" in said[1]


def test_a_misspelt_setting_stops_the_start(sidecar, rigs):
    with pytest.raises(ValueError, match="'layerbylayer'; did you mean 'layer_by_layer'"):
        rigs(sidecar, settings={"layerbylayer": True})


@pytest.mark.parametrize("multi", [False, True])
def test_hits_bytes_times_and_failures_reach_the_log_and_prometheus_by_tier(
    cluster, rigs, copies, monkeypatch, multi
):
    here, there = cluster.host(ssd="3MiB"), cluster.host()
    transfer = inside_multi([child(here.sidecar, ALWAYS_LOAD)]) if multi else {}
    rig = rigs(here.sidecar, transfer=transfer, settings=ALWAYS_LOAD)
    local = prompt("only on the SSD", len(TEXT))  # with one holder each, no speed decides the tier
    rig.ask(local[: 2 * BLOCK + 1])
    here.evict()
    rigs(there.sidecar, transfer={"kv_role": "kv_producer"}).ask(TEXT)
    there.sidecar.ask("flush")
    rig.ask(TEXT)
    here.evict()
    there.evict()
    copies.hold("load")
    rig.add(local)
    rig.run(lambda: copies.waiting["load"])
    copies.fail("load")
    rig.run()

    registry, lines = prometheus.CollectorRegistry(), []
    for kind in ("Counter", "Histogram"):
        make = getattr(prometheus, kind)
        in_registry = staticmethod(lambda make=make, **options: make(**options, registry=registry))
        monkeypatch.setattr(KVConnectorProm, f"_{kind.lower()}_cls", in_registry)
    metrics = KVConnectorProm(rig.config, ["engine"], {0: ["0"]})
    log = KVConnectorLogging(rig.config.kv_transfer_config)
    for data in filter(None, (step.kv_connector_stats for step in rig.stats)):
        metrics.observe(data), log.observe(data)
    log.log(lambda text, *values: lines.append(text % values))

    def value(name, **labels):
        return registry.get_sample_value(f"vllm:kvring_{name}", {"engine": "0"} | labels)

    tiers = ("ram", "ssd", "peer_ram", "peer_ssd")
    assert [value("hit_tokens_total", tier=tier) for tier in tiers] == [0, 2 * BLOCK, 5 * BLOCK, 0]
    assert value("loaded_bytes_total", tier="peer_ram") == 5 * 2 * FULL.page_size_bytes
    assert (value("failed_loads_total", tier="ssd"), value("failed_saves_total")) == (1, 0)
    assert (
        value("lookup_seconds_count", tier="miss")
        == value("load_seconds_count", tier="peer_ram")
        == 1
    )
    assert value("saved_bytes_total") == (2 + 5) * 2 * FULL.page_size_bytes
    assert "kvring hit_tokens:peer_ram" in lines[0]
