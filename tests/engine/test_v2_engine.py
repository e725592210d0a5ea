"""Real vLLM with the model runner and the scheduling that it has on a GPU, and tiny models."""

import contextlib
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.sidecar import eventually
from harness.tiny_models import VOCABULARY, make_adapter, make_eagle, make_model
from harness.vllm_process import ALWAYS_LOAD, await_saves, with_connector
from harness.vllm_v2 import VllmV2

pytestmark = pytest.mark.timeout(600)

BLOCK = 32  # tokens
BLOCKS = 4
TOKENS = 8  # in an answer
OPTIONS = {
    "async_scheduling": True,
    "enable_prefix_caching": True,
    "block_size": BLOCK,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 32 << 20,
    "skip_tokenizer_init": True,
}


def prompt(seed, blocks):
    """So many whole blocks, and most of another, which its answer fills."""
    length = (blocks + 1) * BLOCK - TOKENS // 2
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


TEXT, SHORT = prompt(0, BLOCKS), prompt(1, 0)


def computed(model, text):
    """By transformers, which shares neither a cache nor a kernel with the engine."""
    network, text = AutoModelForCausalLM.from_pretrained(model), list(text)
    with torch.no_grad():
        for _ in range(TOKENS):
            text.append(int(network(torch.tensor([text])).logits[0, -1].argmax()))
    assert len(set(text[-TOKENS:])) > TOKENS // 2, "a model that repeats itself would hide wrong KV"
    return text[-TOKENS:]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def start(sidecar, folder):
    @contextlib.contextmanager
    def start(model, **options):
        options = OPTIONS | with_connector(sidecar.socket, ALWAYS_LOAD) | options
        with VllmV2(folder / "engine", model=model, **options) as engine:
            assert engine.describe() == {
                "runner": "vllm.v1.worker.cpu.model_runner",
                "connector": "ActiveKVConnector",
                "scheduler": "AsyncScheduler",
                "steps_in_flight": 2,
            }
            yield engine

    return start


def forget(engine, sidecar):
    """Empties vLLM's own cache. A request's last save is submitted only in a later step."""
    eventually(
        lambda: engine.generate(TEXT[:2], tokens=1) and engine.call("reset_prefix_cache"),
        "vLLM resets its cache",
        timeout=120,
    )
    await_saves(sidecar)


def answers_and_loads(engine, sidecar, *prompts, **options):
    forget(engine, sidecar)
    before = sidecar["loaded_blocks"]
    answers = engine.generate(*prompts, tokens=TOKENS, **options)
    assert "kvring: recomputing" not in engine.log
    return answers, sidecar["loaded_blocks"] - before


@contextlib.contextmanager
def load_held_while_another_decodes(engine, sidecar, other):
    """Asks for `other` and TEXT. The first saves a block only once it has decoded enough."""
    forget(engine, sidecar)
    loads, saves = sidecar["loads"], sidecar["saves"]
    with sidecar.stuck("copy"):
        engine.ask([other, TEXT], tokens=TOKENS)
        eventually(lambda: sidecar["loads"] > loads and sidecar["saves"] > saves, timeout=120)
        yield


def test_hits_give_the_same_tokens_alone_beside_others_in_the_next_turn_and_after_a_failed_load(
    sidecar, start, llama
):
    answer = computed(llama, TEXT)
    with start(llama) as engine:
        assert answers_and_loads(engine, sidecar, TEXT) == ([answer], 0)
        assert answers_and_loads(engine, sidecar, TEXT) == ([answer], BLOCKS)

        with load_held_while_another_decodes(engine, sidecar, SHORT):
            assert sidecar["loaded_blocks"] == BLOCKS
        assert engine.answer()["tokens"] == [computed(llama, SHORT), answer]
        assert sidecar["loaded_blocks"] == 2 * BLOCKS

        turns = [text + computed(llama, text) + [5, 6, 7] for text in (SHORT, TEXT)]
        expected = [computed(llama, turn) for turn in turns]
        assert answers_and_loads(engine, sidecar, *turns) == (expected, 1 + BLOCKS + 1)

        with load_held_while_another_decodes(engine, sidecar, other := prompt(2, 0)):
            sidecar.process.kill()
        sidecar.kill()
        assert engine.answer()["tokens"] == [computed(llama, other), answer]
        assert engine.log.count("kvring: recomputing") == 1


def test_a_hybrid_loads_only_its_window(sidecar, start, folder):
    model = make_model(folder / "model", "ministral", sliding_window=BLOCK + 8)
    expected = [computed(model, TEXT)]
    with start(model) as engine:
        assert answers_and_loads(engine, sidecar, TEXT) == (expected, 0)
        assert answers_and_loads(engine, sidecar, TEXT) == (expected, BLOCKS + 2)


def test_a_drafters_layer_is_cached_with_the_models(sidecar, start, folder, llama):
    eagle = {"method": "eagle", "model": make_eagle(folder / "eagle"), "num_speculative_tokens": 2}
    expected = [computed(llama, TEXT)]
    with start(llama, speculative_config=eagle) as engine:
        assert answers_and_loads(engine, sidecar, TEXT) == (expected, 0)
        assert answers_and_loads(engine, sidecar, TEXT) == (expected, BLOCKS - 1)
        assert sidecar.ask("namespaces")[0]["groups"][0]["segments"] == 4 + 1


def test_an_adapter_hits_only_its_own_blocks(sidecar, start, folder, llama):
    adapter = ("adapter", 1, make_adapter(folder / "adapter", seed=1))
    plain = [computed(llama, TEXT)]
    with start(llama, enable_lora=True, max_lora_rank=8) as engine:
        assert answers_and_loads(engine, sidecar, TEXT) == (plain, 0)
        adapted, loads = answers_and_loads(engine, sidecar, TEXT, adapter=adapter)
        assert (adapted == plain, loads) == (False, 0)
        assert answers_and_loads(engine, sidecar, TEXT, adapter=adapter) == (adapted, BLOCKS)
        assert answers_and_loads(engine, sidecar, TEXT) == (plain, BLOCKS)
