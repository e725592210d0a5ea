"""Whole SGLang servers on the CPU. A start is dear, so each test takes one through many events."""

import json
import re

import pytest
from safetensors.torch import load_file, save_file

from harness.kv_events import prefixes_of
from harness.sglang_process import TWO_RANKS, Server, linker_flags
from harness.sidecar import eventually
from harness.tiny_models import KINDS, make_adapter, make_model

pytestmark = pytest.mark.timeout(1800)
PROMPT = [3 + place * 37 % 900 for place in range(700)]
WHOLE_PAGES = 688
# So that no result depends on the machine's pace.
ALWAYS = {"always_load": True, "lookup_timeout": 10}
GEMMA = {"head_dim": 64, "sliding_window": 150, "attn_logit_softcapping": None}
GEMMA["hidden_act"] = "gelu_pytorch_tanh"


@pytest.fixture
def servers(folder, sidecars):
    made = []

    def start(*arguments, **options):
        made.append(Server(folder / f"engine-{len(made)}", *arguments, **options))
        return made[-1].await_start()

    yield start
    for server in made:
        server.kill()


def with_lora(name, folder):
    """SGLang ignores an adapter for the values that has nothing for the queries."""
    path = make_adapter(folder / name, 1)
    weights = load_file(f"{path}/adapter_model.safetensors")
    for key, values in list(weights.items()):
        weights[key.replace("v_proj", "q_proj")] = values.repeat(2 if "lora_B" in key else 1, 1)
    save_file(weights, f"{path}/adapter_model.safetensors")
    return ["--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"{name}={path}"]


def serve_a_crowd(server):
    """More than the engine has room for, so that requests wait and its own cache evicts.

    A flush alone leaves the right bytes in the slots, so a load that did nothing would pass.
    """
    prompts = [[10 + number, *PROMPT[1:]] for number in range(16)]
    computed = server.generate_all(prompts)
    assert {cached for _, cached in computed} == {0}
    server.flush()
    assert server.generate_all(prompts) == [(tokens, WHOLE_PAGES) for tokens, _ in computed]
    server.flush()


def test_output_is_equal_across_a_restart_a_kill_and_new_weights(
    sidecar, servers, routers, folder, monkeypatch
):
    monkeypatch.setenv("STAND_IN_PINNING", "1")
    flags = linker_flags(socket=sidecar.socket, store_tokens=True, **ALWAYS)
    flags += ["--chunked-prefill-size", "256"]
    model = make_model(folder / "model", "llama")
    server = servers(model, *flags, *with_lora("a", folder))
    plain, cached = server.generate(PROMPT)
    assert cached == 0
    adapted, cached = server.generate(PROMPT, lora_path="a")
    assert (cached, adapted != plain) == (0, True)
    later = PROMPT + plain + PROMPT[:40]
    server.flush()
    went_on, cached = server.generate(later)
    assert cached == 704  # with generated tokens
    server.flush()
    server.kill()

    # The same bytes under other paths and names, and the other way of scheduling.
    model = make_model(folder / "copy", "llama")
    flags += ["--disable-overlap-schedule", "--enable-metrics"]
    endpoint = f"ipc://{folder}/events"
    flags += ["--kv-events-config", json.dumps({"publisher": "zmq", "endpoint": endpoint})]
    server = servers(model, *flags, *with_lora("b", folder))
    router = routers(endpoint)
    held = {*prefixes_of(later, 16), *prefixes_of(PROMPT + adapted, 16)}
    router.await_blocks(GPU=[], CPU_PINNED=held)  # before any request
    assert server.generate(PROMPT) == (plain, WHOLE_PAGES)
    router.await_blocks(GPU=prefixes_of(PROMPT + plain, 16))
    hashes = {
        name: {it for at, it in router.counts if at == name} for name in ("GPU", "CPU_PINNED")
    }
    assert hashes["GPU"] < hashes["CPU_PINNED"]
    assert server.generate(PROMPT, lora_path="b") == (adapted, WHOLE_PAGES)
    assert server.generate(PROMPT, cache_salt="mine") == (plain, 0)
    hits = re.search(
        r'sglang:kvring_hit_tokens_total\{.*tier="ram"\} (\S+)', server.call("metrics")
    )
    assert float(hits[1]) == 2 * WHOLE_PAGES

    server.flush()
    server.call("release_memory_occupation", {"tags": ["kv_cache"]})
    eventually(lambda: sidecar["clients"] == 0)
    router.await_blocks(GPU=[], CPU_PINNED=[])
    server.call("resume_memory_occupation", {"tags": ["kv_cache"]})
    router.await_blocks(CPU_PINNED=held)
    assert server.generate(PROMPT) == (plain, WHOLE_PAGES)

    server.flush()
    server.call("unified-cache/external-linker", method="DELETE")
    assert server.generate(PROMPT) == (plain, 0)
    server.flush()
    server.call("unified-cache/external-linker", method="PUT")
    sidecar.await_clients(1)
    assert server.generate(PROMPT) == (plain, WHOLE_PAGES)

    server.flush()
    router.await_blocks(GPU=[], CPU_PINNED=held)
    sidecar.kill()
    router.await_blocks(CPU_PINNED=[])
    assert server.generate(later) == (went_on, 0)
    sidecar.start()
    sidecar.await_clients(1)
    server.flush()
    assert server.generate(PROMPT) == (plain, 0)
    server.flush()
    assert server.generate(PROMPT) == (plain, WHOLE_PAGES)

    server.flush()
    other = make_model(folder / "other", "llama", seed=1)
    server.call("update_weights_from_disk", {"model_path": other})
    sidecar.await_clients(1)
    renewed, cached = server.generate(PROMPT)
    assert (cached, renewed != plain) == (0, True)
    server.flush()
    assert server.generate(PROMPT) == (renewed, WHOLE_PAGES)
    serve_a_crowd(server)


def test_two_ranks_of_a_sliding_window_hybrid_agree(sidecar, servers, routers, folder, monkeypatch):
    monkeypatch.setitem(KINDS, "gemma2", GEMMA)
    model = make_model(folder / "model", "gemma2")
    flags = linker_flags(socket=sidecar.socket, **ALWAYS | {"lookup_timeout": 2})
    events = {"publisher": "zmq", "endpoint": f"ipc://{folder}/events", "format": "dynamo"}
    flags += ["--kv-events-config", json.dumps(events)]
    server = servers(model, *flags, "--tp-size", "2", env=TWO_RANKS, module="windowed_server")
    assert "hybrid_swa=True" in server.log
    computed, cached = server.generate(PROMPT)
    assert cached == 0
    server.flush()
    routers(events["endpoint"]).await_blocks(CPU_PINNED=prefixes_of(PROMPT + computed, 16))
    assert server.generate(PROMPT) == (computed, WHOLE_PAGES)
    serve_a_crowd(server)
    with sidecar.frozen():
        assert server.generate(PROMPT) == (computed, 0)
    server.flush()
    sidecar.kill()
    assert server.generate(PROMPT) == (computed, 0)
