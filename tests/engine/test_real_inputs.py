"""Real vLLM on the CPU, with requests that are more than their tokens."""

import random

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.config import PoolerConfig

from harness.sidecar import eventually
from harness.tiny_models import COMMON, VOCABULARY, make_model
from harness.vllm_process import ALWAYS_LOAD, Vllm, with_connector

pytestmark = pytest.mark.timeout(600)

BLOCK = 128
TEXT = random.Random(0).choices(range(3, VOCABULARY), k=3 * BLOCK + 20)


@pytest.fixture
def start(sidecar, folder):
    def start(**options):
        options |= with_connector(sidecar.socket, ALWAYS_LOAD)
        return Vllm(folder / "log", model=model, kv_cache_memory_bytes=64 << 20, **options)

    model = make_model(folder / "llama", "llama")
    # A pooling engine does not start without a tokenizer.
    words = models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(model)
    return start


def test_mean_pooling_gives_one_prompt_the_same_embedding_twice(sidecar, start):
    def embed():
        return engine.call("embed", {"prompt_token_ids": TEXT})[0].outputs.embedding

    mean = PoolerConfig(seq_pooling_type="MEAN")
    with start(runner="pooling", pooler_config=mean, enable_chunked_prefill=True) as engine:
        first = embed()
        eventually(lambda: sidecar["blocks"] == 3)
        assert (embed(), sidecar["loads"]) == (first, 0)


def test_equal_ids_and_embeddings_under_two_masks_share_only_up_to_the_difference(sidecar, start):
    def answer(mask, salt):
        prompt = {"prompt_token_ids": ids, "prompt_embeds": embeds, "prompt_is_token_ids": mask}
        greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
        engine.call("enqueue", prompt | {"cache_salt": salt}, greedy)
        return engine.call("wait_for_completion")[0].outputs[0].cumulative_logprob

    differing = range(BLOCK + 5, 2 * BLOCK)
    ids = [0 if i in differing else token for i, token in enumerate(TEXT)]
    embeds = torch.randn(len(TEXT), COMMON["hidden_size"], generator=torch.manual_seed(0))
    as_tokens, as_embeddings = [True] * len(TEXT), [i not in differing for i in range(len(TEXT))]
    with start(enable_prompt_embeds=True) as engine:
        expected = pytest.approx(answer(as_embeddings, "alone"), abs=1e-3)
        assert answer(as_tokens, "shared") != expected
        eventually(lambda: sidecar["blocks"] == 6)
        assert answer(as_embeddings, "shared") == expected
        assert sidecar["loaded_blocks"] <= 1
