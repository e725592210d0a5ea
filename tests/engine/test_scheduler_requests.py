"""What a request holds beside its tokens: it splits the keys, or nothing is loaded or cached."""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from vllm import PoolingParams, SamplingParams
from vllm.config import LoRAConfig, MultiModalConfig, PoolerConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, FULL, layers, prompt
from kvring.vllm import groups
from kvring.vllm.adapters import Adapter
from kvring.vllm.coverage import config, requests
from kvring.vllm.coverage.requests import RequestRules
from kvring.vllm.coverage.rules import Verdict
from kvring.vllm.keys import Keys, Naming, complete_hashes, describe_lora

TEXT = prompt("a", 5 * BLOCK + 9)
HIT = 5 * BLOCK
EMBEDS = torch.ones(len(TEXT), 4)
AT = 2 * BLOCK + 3
PLACEHOLDER = 5


def hit(rig, sampling=None, pooling=None):
    """How many tokens the connector would load. The rig's model cannot run such a request."""
    request = Request("name", TEXT, sampling, pooling, block_hasher=rig.hasher)
    rig.scheduler.add_request(request)
    match = rig.scheduler.connector.get_num_new_matched_tokens
    [tokens] = eventually(lambda: [t for t in match(request, 0)[:1] if t is not None])
    rig.abort(request)
    return tokens


# ---- Masks ----


def mixed(zero_at=(), embedded_at=()):
    """vLLM hashes both the token 0 and an embedding's placeholder as 0."""
    tokens = [
        0 if i in zero_at else PLACEHOLDER if i in embedded_at else t for i, t in enumerate(TEXT)
    ]
    mask = [i not in embedded_at for i in range(len(TEXT))]
    return {"tokens": tokens, "prompt_embeds": EMBEDS, "prompt_is_token_ids": mask}


@pytest.mark.parametrize("own_cache", [False, True])
@pytest.mark.parametrize("at", [0, 2 * BLOCK - 1, 2 * BLOCK, AT])
def test_a_hit_ends_before_the_first_difference_of_two_masks(sidecar, rigs, own_cache, at):
    token, embedding = mixed(zero_at=[at]), mixed(embedded_at=[at])
    rig = rigs(sidecar, enable_prefix_caching=own_cache)
    assert [rig.ask(**token), rig.ask(**embedding)] == [0, at - at % BLOCK]
    assert [rigs(sidecar).ask(**request) for request in (token, embedding)] == [HIT, HIT]


def test_masks_that_agree_on_one_token_0_share_up_to_the_next(sidecar, rigs):
    rig, later = rigs(sidecar), 4 * BLOCK
    assert [rig.ask(**mixed([3, later])), rig.ask(**mixed([3], [later]))] == [0, later]


def test_a_difference_in_a_block_that_generated_tokens_complete_counts(keys_of):
    last, more = [len(TEXT) - 1], prompt("more", 2 * BLOCK)
    embedding = keys_of(**mixed(embedded_at=last), outputs=[more])
    at_once, one_by_one = (keys_of(**mixed(zero_at=last), outputs=o) for o in ([more], more))
    assert (len(at_once), len({*at_once} & {*embedding}), one_by_one) == (7, 5, at_once)


def test_ids_and_embeddings_without_a_mask_are_not_cached(sidecar, rigs):
    rig = rigs(sidecar)
    assert [rig.ask(TEXT, prompt_embeds=EMBEDS) for _ in range(2)] == [0, 0]
    assert sidecar["blocks"] == 0


# ---- What is listed as in the key is there ----


@pytest.fixture
def keys_of(sidecar, rigs):
    def keys_of(lora_settings=None, pooling=None, tokens=TEXT, keys_ahead=0, outputs=(), **options):
        rig.config.lora_config = LoRAConfig()
        vars(rig.config.lora_config).update(lora_settings or {})
        rules = RequestRules.of(rig.config, keys_ahead)
        naming = Naming(geometry, True, describe_lora(rig.config), rules)
        sampling = None if pooling else SamplingParams()
        request = Request("name", tokens, sampling, pooling, block_hasher=rig.hasher, **options)
        keys_of.vllms = list(request.block_hashes)
        complete_hashes(request, naming)
        keys = Keys(request, naming, request.lora_request and Adapter(request.lora_request, ("a",)))
        for output in outputs:
            request.append_output_token_ids(output)
        return keys.between(0, keys.count_within(request.num_tokens))

    rig = rigs(sidecar, dtype="bfloat16")
    geometry = groups.describe(rig.config, rig.scheduler.kv_cache_config)
    keys_of.rig = rig
    return keys_of


def media(content=b"cat", offset=AT, modality="image"):
    name = hashlib.sha256(content).hexdigest()
    return {
        "mm_features": [MultiModalFeatureSpec(None, modality, name, PlaceholderRange(offset, 9))]
    }


def pooled(**extras):
    return {"pooling": PoolingParams(task="embed", extra_kwargs=extras)}


def unlike_pairs():
    """For each field, two requests that differ in it, and how many keys they still share."""

    def lora(lora_settings=None, **fields):
        adapter = LoRARequest("name", 1, "path", **fields)
        return {"lora_request": adapter, "lora_settings": lora_settings}

    embedded = mixed(embedded_at=[AT])
    pairs = {
        "prompt_token_ids": ({}, {"tokens": [*TEXT[:AT], 1, *TEXT[AT + 1 :]]}, 2),
        "prompt_embeds": (embedded, embedded | {"prompt_embeds": EMBEDS * 2}, 0),
        "prompt_is_token_ids": (embedded, mixed(zero_at=[AT]), 2),
        "cache_salt": ({}, {"cache_salt": "salt"}, 0),
        "mm_features": ({}, media(), 2),
        "identifier": (media(), media(b"dog"), 2),
        "mm_position": (media(), media(offset=AT + BLOCK), 2),
        "offset": (media(), media(offset=AT + 1), 2),
        "extra_kwargs": (pooled(), pooled(compressed_token_type_ids=AT), 2),
        "lora_request": ({}, lora(), 0),
        "is_3d_lora_weight": (lora(), lora(is_3d_lora_weight=True), 0),
    }
    settings = listed_as_in_the_key(config.FIELDS["LoRAConfig"])
    return pairs | {name: (lora(), lora(lora_settings={name: "other"}), 0) for name in settings}


def listed_as_in_the_key(*lists):
    return sorted(
        {n for fields in lists for n, rule in fields.items() if rule.verdict is Verdict.KEY}
    )


def test_each_field_that_is_listed_as_in_the_key_splits_from_where_it_acts(keys_of):
    pairs = unlike_pairs()
    for name in listed_as_in_the_key(*requests.FIELDS.values(), config.FIELDS["LoRAConfig"]):
        one, other, shared = pairs[name]
        first, second = keys_of(**one), keys_of(**other)
        assert (len(first), len(second), len({*first} & {*second})) == (5, 5, shared), name


def test_an_ordinary_requests_keys_are_vllms_hashes(keys_of):
    """Changing them empties every user's cache."""
    for request in ({}, {"tokens": [0, *TEXT]}, media(), pooled(), mixed(embedded_at=[AT])):
        assert keys_of(**request) == keys_of.vllms


def test_embeddings_of_equal_bytes_and_another_dtype_share_nothing(keys_of):
    request, own = mixed(embedded_at=[0]), EMBEDS.bfloat16()
    first, second = (keys_of(**request | {"prompt_embeds": e}) for e in (own, own.view(torch.half)))
    assert not {*first} & {*second}


def test_drafters_that_look_unlike_numbers_of_blocks_ahead_share_nothing(keys_of):
    """One hash would name two different blocks."""
    one, two, three = (keys_of(keys_ahead=count) for count in (1, 2, 3))
    assert (len({*one, *two, *three}), one) == (15, keys_of.vllms)


# ---- What is cached only in part ----


def test_a_prompt_is_cached_only_up_to_a_video_that_is_pruned(keys_of):
    model = keys_of.rig.config.model_config
    model.hf_config.rope_parameters["mrope_section"] = [2, 3, 3]
    model.multimodal_config = MultiModalConfig()
    assert len(keys_of(**media(modality="video"))) == 5
    model.multimodal_config.video_pruning_rate = 0.5
    assert [len(keys_of(**media(modality=kind))) for kind in ("video", "image")] == [2, 5]


@pytest.mark.parametrize(("kept_whole", "count"), [(True, 5), (False, 2)])
def test_an_image_whose_tokens_see_each_other_is_cached_only_if_no_chunk_can_split_it(
    keys_of, monkeypatch, kept_whole, count
):
    engine = keys_of.rig.config
    monkeypatch.setattr(type(engine.model_config), "is_mm_prefix_lm", property(lambda _: True))
    engine.scheduler_config.disable_chunked_mm_input = kept_whole
    assert len(keys_of(**media())) == count


def test_only_the_prompt_of_a_diffusion_model_is_cached(sidecar, rigs):
    rig = rigs(sidecar)
    rig.config.model_config.is_diffusion = True
    request = rig.add(TEXT)
    assert RequestRules.of(rig.config, 0).judge(request) == (len(TEXT), True)
    rig.abort(request)


# ---- What needs every position's hidden state ----


@pytest.mark.parametrize(
    "changes",
    [
        {"sampling": SamplingParams(skip_reading_prefix_cache=True)},
        {"sampling": SamplingParams(prompt_logprobs=0, skip_reading_prefix_cache=False)},
        {"pooling": PoolingParams(task="embed", skip_reading_prefix_cache=True)},
        *(
            {"pooling": PoolingParams(task=task)}
            for task in ("token_embed", "token_classify", "embed&token_classify", "plugin")
        ),
    ],
    ids=lambda changes: getattr(changes.get("pooling"), "task", "sampling"),
)
def test_a_request_that_needs_every_position_loads_nothing(sidecar, rigs, changes):
    rig = rigs(sidecar)
    rig.ask(TEXT)
    assert [hit(rig, **changes), hit(rig, SamplingParams())] == [0, HIT]


@pytest.mark.parametrize("task", ["embed", "classify"])
@pytest.mark.parametrize(("pooling", "loaded"), [("LAST", HIT), ("MEAN", 0), ("CLS", 0)])
def test_only_pooling_of_the_last_token_loads(sidecar, rigs, task, pooling, loaded):
    def adjust(engine):
        engine.model_config.pooler_config = PoolerConfig(seq_pooling_type=pooling)

    rig = rigs(sidecar, adjust=adjust)
    rig.ask(TEXT)
    assert (sidecar["blocks"], hit(rig, pooling=PoolingParams(task=task))) == (5, loaded)


def test_an_engine_that_returns_routed_experts_loads_nothing(sidecar, rigs):
    def adjust(engine):
        holder = getattr(engine, "aux_output_config", engine.model_config)
        holder.enable_return_routed_experts = True
        vars(engine.model_config.model_arch_config).update(num_experts=2, num_experts_per_token=1)

    rigs(sidecar).ask(TEXT)
    assert hit(rigs(sidecar, adjust=adjust), SamplingParams()) == 0


def test_an_engine_that_extracts_hidden_states_is_not_cached(sidecar, rigs):
    rig = rigs(sidecar, layers(FULL))
    engine = SimpleNamespace(**vars(rig.config))
    engine.speculative_config = SimpleNamespace(
        method="extract_hidden_states", use_eagle=lambda: False
    )
    with pytest.raises(groups.UnsupportedError, match="extracts hidden states"):
        groups.describe(engine, rig.scheduler.kv_cache_config)
