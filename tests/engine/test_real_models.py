"""Real vLLM on the CPU with tiny models of random weights: the same tokens from the cache."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from harness.cluster import free_port
from harness.sidecar import eventually
from harness.tiny_models import VOCABULARY, make_adapter, make_eagle, make_model
from harness.vllm_process import ALWAYS_LOAD, Vllm, await_saves, with_connector

pytestmark = pytest.mark.timeout(600)

PROMPTS = [random.Random(seed).choices(range(3, VOCABULARY), k=800) for seed in range(4)]
TEXT = PROMPTS[0]
BLOCKS = 6  # of 128 tokens
SMALL = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 64 << 20}
PATIENT = {"lookup_timeout": 60}  # so that a slow disk is waited for


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def expected(llama, tmp_path_factory):
    with Vllm(tmp_path_factory.mktemp("plain") / "log", model=llama, **SMALL) as plain:
        return [plain.generate(prompt)[0] for prompt in PROMPTS]


@pytest.fixture
def start(sidecar, folder, llama):
    numbers = itertools.count()

    def start(model=llama, settings=None, transfer=None, cached=True, at=sidecar, **options):
        settings = ALWAYS_LOAD | (settings or {})
        connector = with_connector(at.socket, settings, **transfer or {}) if cached else {}
        return Vllm(folder / f"log{next(numbers)}", model=model, **SMALL | connector | options)

    return start


def computed_then_loaded(engine, sidecar, **options):
    computed = engine.generate(TEXT, **options)
    await_saves(sidecar)
    engine.generate(TEXT[:2])  # steps, in which the saves are reported
    assert engine.call("reset_prefix_cache")
    before = sidecar["loaded_blocks"]
    return computed + engine.generate(TEXT, **options), sidecar["loaded_blocks"] - before


@pytest.mark.parametrize(
    ("options", "loads"),
    [
        ({"tensor_parallel_size": 2}, 2 * BLOCKS),
        ({"pipeline_parallel_size": 2}, 2 * BLOCKS),
        ({"settings": {"layer_by_layer": True}}, BLOCKS),
    ],
    ids=["tensor parallel", "pipeline parallel", "layer by layer"],
)
def test_the_same_tokens_as_without_the_connector(sidecar, start, expected, options, loads):
    with start(**options) as engine:
        # On the CPU, a later pipeline stage makes its input buffers only in such a run.
        engine.call("collective_rpc", "execute_dummy_batch")
        assert computed_then_loaded(engine, sidecar) == (expected[:1] * 2, loads)
        assert engine.generate(*PROMPTS, *PROMPTS) == expected * 2
        assert "kvring: loading in the background" not in engine.log


def test_engines_of_other_tp_sizes_load_each_others_blocks(sidecar, start, expected):
    """The model has two KV heads, and is known by its tensors alone."""
    by_head = {"settings": {"share_across_tp": True}}
    one, two = start(**by_head), start(tensor_parallel_size=2, **by_head)
    with one, two:
        for number, (saver, loader) in enumerate([(one, two), (two, one)]):
            assert saver.generate(PROMPTS[number]) == [expected[number]]
            eventually(lambda number=number: sidecar["blocks"] == (number + 1) * BLOCKS)
            assert sidecar["loaded_blocks"] == number * 2 * BLOCKS
            assert loader.generate(PROMPTS[number]) == [expected[number]]
        assert (sidecar["loaded_blocks"], len(sidecar.ask("namespaces"))) == (4 * BLOCKS, 1)


def test_an_engine_on_two_nodes_hits_what_both_of_their_sidecars_hold(
    sidecar, sidecars, start, expected
):
    far = sidecars()
    spread = {"tensor_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
    later = start(node_rank=1, settings={"socket": far.socket}, **spread)
    with start(**spread) as engine, later:

        def loads():
            await_saves(sidecar), await_saves(far)
            before = [node["loaded_blocks"] for node in (sidecar, far)]
            assert engine.generate(TEXT) == expected[:1]
            return [sidecar["loaded_blocks"] - before[0], far["loaded_blocks"] - before[1]]

        assert [loads(), loads()] == [[0, 0], [BLOCKS] * 2]
        with far.frozen():
            assert engine.generate(TEXT) == expected[:1]
        far.kill()
        assert engine.generate(TEXT) == expected[:1]
        far.start().await_clients(2)  # the worker and its relay
        engine.generate(TEXT[: 2 * 128 + 1])
        assert [loads(), loads()] == [[2, 2], [BLOCKS] * 2]


def test_requests_succeed_whatever_becomes_of_the_sidecar(sidecar, start, expected):
    """With default settings. Whether a hit is loaded then depends on the pace, so it asks again."""

    def await_load():
        def is_loaded():
            assert engine.generate(TEXT) == expected[:1]
            return sidecar["loaded_blocks"] >= before + BLOCKS

        before = sidecar["loaded_blocks"]
        eventually(is_loaded, timeout=120)

    sidecar.stop()
    with start(settings={"always_load": None}) as engine:
        assert engine.generate(TEXT) == expected[:1]
        assert "serving without the cache" in engine.log
        sidecar.start().await_clients(2)
        await_load()
        with sidecar.frozen():
            assert engine.generate(TEXT) == expected[:1]
        await_load()


def test_a_kill_fails_no_request_and_hits_come_back_from_the_pool_file_and_from_ssd(
    sidecars, start, folder, shm, expected
):
    tiers = ("--pool-file", shm / "pool", "--ssd-dir", folder / "ssd", "--ssd-size", "64MiB")
    sidecar = sidecars(*tiers).await_recovery()
    with start(at=sidecar, settings=PATIENT) as engine:
        assert engine.generate(TEXT) == expected[:1]
        eventually(lambda: sidecar["blocks"] == BLOCKS)
        sidecar.ask("flush")
        with sidecar.stuck("copy"):
            engine.ask([TEXT])
            eventually(lambda: sidecar["loads"], timeout=120)
            sidecar.process.kill()
        sidecar.kill()
        assert engine.answer()["tokens"] == expected[:1]
        assert "recomputing request" in engine.log
        for source in ("ram_hit_blocks", "ssd_hit_blocks"):
            sidecar.start().await_recovery().await_clients(2)
            assert engine.generate(TEXT) == expected[:1]
            assert (sidecar[source], sidecar["loaded_blocks"]) == (BLOCKS, BLOCKS)
            engine.ask(PROMPTS[1:])
            sidecar.kill()
            assert engine.answer()["tokens"] == expected[1:]
            (shm / "pool").unlink()


def test_an_engine_on_another_host_answers_from_the_first_ones_ssd(cluster, start, expected):
    a, b = cluster.host(ssd="64MiB"), cluster.host()
    with start(at=a.sidecar.await_recovery()) as engine:
        engine.generate(TEXT, tokens=1)
        eventually(lambda: a["blocks"] == BLOCKS)
    a.evict()
    with start(at=b.sidecar, settings=PATIENT) as engine:
        assert engine.generate(TEXT) == expected[:1]
        assert (b["peer_ssd_hit_blocks"], b["loaded_blocks"], a["blocks"]) == (BLOCKS, BLOCKS, 0)


def test_a_drafters_layer_is_cached_with_the_models(sidecar, start, folder, expected):
    eagle = {"method": "eagle", "model": make_eagle(folder / "eagle"), "num_speculative_tokens": 2}
    with start(speculative_config=eagle) as engine:
        assert computed_then_loaded(engine, sidecar) == (expected[:1] * 2, BLOCKS - 1)
        assert sidecar.ask("namespaces")[0]["groups"][0]["segments"] == 4 + 1


@pytest.mark.parametrize(
    ("kind", "options", "loads"),
    [
        ("ministral", {}, BLOCKS + 2),
        ("qwen3_next", {"enable_prefix_caching": True, "dtype": "bfloat16"}, 2 + 1),
        ("llama", {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}, BLOCKS),
        ("deepseek_v2", {}, 0),  # the CPU's MLA cannot go on from a prefix, so caching is off
    ],
    ids=["sliding-window hybrid", "mamba hybrid", "fp8", "mla"],
)
def test_other_kinds_of_model_give_the_same_tokens(sidecar, start, folder, kind, options, loads):
    if "dtype" in options and "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("vLLM's CPU kernels for this need AVX-512 with bfloat16")
    model = make_model(folder / kind, kind)
    with start(model, cached=False, **options) as plain:
        tokens = plain.generate(TEXT)
    assert len(set(tokens[0])) > 6, "a model that repeats itself would hide wrong KV"
    with start(model, **options) as engine:
        assert computed_then_loaded(engine, sidecar) == (tokens * 2, loads)
        assert engine.log.count("caching is off") == (loads == 0)


def test_adapters_sleep_and_new_weights_never_bring_stale_blocks(sidecar, start, folder, expected):
    model = make_model(folder / "model", "llama")
    with start(model, enable_lora=True, max_lora_rank=8) as engine:
        assert computed_then_loaded(engine, sidecar) == (expected[:1] * 2, BLOCKS)
        seen = [expected[0]]
        for number in (1, 2):
            adapter = ("same name", number, make_adapter(folder / "same path", seed=number))
            (computed, loaded), loads = computed_then_loaded(engine, sidecar, adapter=adapter)
            assert (loaded, loads, computed in seen) == (computed, BLOCKS, False)
            seen.append(computed)

        engine.generate(PROMPTS[1], tokens=1)  # its save is still unreported
        engine.call("sleep")
        assert [client["role"] for client in sidecar.ask("clients")] == ["scheduler"]
        engine.call("wake_up")
        assert computed_then_loaded(engine, sidecar) == (expected[:1] * 2, BLOCKS)

        make_model(folder / "model", "llama", seed=1)
        engine.call("collective_rpc", "reload_weights")
        fresh = engine.generate(TEXT)
        assert fresh != expected[:1]
        # What was saved before vLLM's own cache was reset may have been built on stale blocks.
        assert computed_then_loaded(engine, sidecar) == (fresh * 2, 0)
        assert computed_then_loaded(engine, sidecar) == (fresh * 2, BLOCKS)


def test_one_engine_prefills_and_another_decodes_beside_another_connector(
    sidecar, start, folder, expected
):
    # vLLM turns its hybrid manager off for the other connector, and that is part of the namespace.
    with start(
        transfer={"kv_role": "kv_producer"}, disable_hybrid_kv_cache_manager=True
    ) as producer:
        producer.generate(TEXT, tokens=1)
        eventually(lambda: sidecar["blocks"] == BLOCKS)
    ours = with_connector(sidecar.socket, ALWAYS_LOAD, kv_role="kv_consumer")["kv_transfer_config"]
    theirs = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    theirs["kv_connector_extra_config"] = {"shared_storage_path": str(folder / "theirs")}
    multi = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
    multi["kv_connector_extra_config"] = {"connectors": [ours, theirs]}
    with start(transfer=multi) as consumer:
        assert consumer.generate(TEXT, PROMPTS[1]) == expected[:2]
    assert (sidecar["loaded_blocks"], sidecar["blocks"]) == (BLOCKS, BLOCKS)
    assert os.listdir(folder / "theirs")


@pytest.fixture
def server(sidecar, folder, llama):
    """The address of `vllm serve`."""
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --skip-tokenizer-init"
    flags += f" --no-enable-prefix-caching --kv-cache-memory-bytes {64 << 20} --max-model-len 2048"
    transfer = json.dumps(with_connector(sidecar.socket, ALWAYS_LOAD)["kv_transfer_config"])
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", llama, *flags.split()]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--kv-transfer-config", transfer],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def answers():
        assert process.poll() is None, (folder / "server.log").read_text()[-4000:]
        with suppress(OSError):
            return get(f"127.0.0.1:{port}/health") is not None

    try:
        eventually(answers, "vllm serve starts", timeout=300)
        yield f"127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def get(address, body=None):
    request = urllib.request.Request(
        f"http://{address}",
        body and json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=120
    ) as answer:
        return answer.read().decode()


def test_under_vllm_serve_no_request_fails_whatever_becomes_of_the_sidecar(
    sidecar, server, expected
):
    answered, stop = [], threading.Event()

    def keep_asking(number):
        question = {"prompt": PROMPTS[number], "max_tokens": 12, "temperature": 0}
        question |= {"ignore_eos": True, "return_token_ids": True}
        while not stop.is_set():
            answer = json.loads(get(f"{server}/v1/completions", question))
            assert answer["choices"][0]["token_ids"] == expected[number]
            answered.append(number)

    def await_answers(count=12):
        goal = len(answered) + count
        eventually(lambda: len(answered) >= goal or any(f.done() for f in senders), timeout=120)

    with ThreadPoolExecutor(5) as threads:
        senders = [threads.submit(keep_asking, number) for number in range(4)]
        try:
            await_answers()
            metrics = get(f"{server}/metrics")
            with sidecar.frozen():
                # A copy that has started holds its request, and each sender may have one.
                senders.append(threads.submit(keep_asking, 0))
                await_answers()
            for _ in range(2):
                loads = sidecar["loads"]
                eventually(lambda loads=loads: sidecar["loads"] > loads + 4, timeout=120)
                sidecar.kill()
                await_answers()
                sidecar.start()
        finally:
            stop.set()
        for sender in senders:
            sender.result()
    (hits,) = [
        line
        for line in metrics.splitlines()
        if line.startswith("vllm:kvring_hit_tokens_total") and 'tier="ram"' in line
    ]
    assert float(hits.split()[-1]) >= BLOCKS * 128
