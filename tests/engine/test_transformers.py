"""kvring.transformers, with real architectures of a few small layers and a real sidecar."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import kvring.transformers
from harness.generating import (
    GREEDY,
    AdaptedLayer,
    assert_same,
    build,
    hit_tokens,
    left_padded,
    loaded,
    run,
    text,
)
from harness.sidecar import ROOT, eventually

PROMPT = text(100)  # three blocks and a bit
SETTINGS = {"always_load": True, "lookup_timeout": 30}  # so that no test depends on the pace


@pytest.fixture
def attach(sidecars):
    caches = []

    def attach(model, sidecar, **settings):
        socket = getattr(sidecar, "socket", sidecar)
        caches.append(kvring.transformers.attach(model, socket=socket, **SETTINGS | settings))
        return model

    yield attach
    for cache in caches:
        cache.close()


@pytest.fixture
def model(attach, sidecar):
    """Its prompt is in the cache."""
    made = attach(build(), sidecar)
    assert loaded(made, PROMPT) == 0
    return made


@pytest.fixture
def messages(caplog):
    return lambda: [
        record.getMessage()
        for when in ("setup", "call")
        for record in caplog.get_records(when)
        if record.name == "kvring.transformers"
    ]


def assert_uncached(model, messages, cause, *args, **options):
    assert [loaded(model, *args, **options) for _ in range(2)] == [0, 0]
    (message,) = messages()
    assert cause in message


# ---- What is cached ----


@pytest.mark.timeout(600)
def test_the_model_of_gpu_check_is_warm_in_a_new_process():
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    printed = subprocess.check_output(
        [sys.executable, "-m", "harness.first_token", "cpu"],
        env=os.environ | {"PYTHONPATH": path},
        text=True,
    )
    cold, warm, verdict = printed.splitlines()
    assert ("with 0 of 1025" in cold, "with 1024 of 1025" in warm) == (True, True)
    assert "equal" in verdict


def test_importing_it_imports_no_engine():
    code = "import sys, kvring.transformers; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "deepseek_v2", "ministral"])
def test_another_instance_of_a_model_loads_its_prompt(attach, sidecar, messages, kind):
    assert [loaded(attach(build(kind), sidecar), PROMPT) for _ in range(2)] == [0, 96]
    assert not messages()


def test_a_hit_ends_at_the_first_difference_and_before_the_last_token(model):
    assert loaded(model, PROMPT[:, :96]) == 64
    assert loaded(model, torch.cat([PROMPT[:, :40], text(60, 1)], dim=1)) == 32
    assert loaded(model, torch.cat([text(32, 2), PROMPT[:, 32:]], dim=1)) == 0
    assert loaded(model, PROMPT[:, :1]) == 0


def test_the_next_turn_loads_the_answer(model):
    answer = model.generate(PROMPT, **GREEDY | {"max_new_tokens": 30})
    assert loaded(model, torch.cat([answer, text(10, 1)], dim=1)) == 128


def test_rows_share_blocks_however_they_are_padded(model):
    short, other = text(70, 1), text(131, 2)
    assert loaded(model, **left_padded(PROMPT, short)) == 30  # up to the short row's start
    assert loaded(model, **left_padded(other, short, PROMPT)) == 0
    assert loaded(model, **left_padded(other, short, PROMPT)) == 125 + 64 + 94
    assert (loaded(model, short), loaded(model, other)) == (64, 128)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"num_beams": 3, "num_return_sequences": 2}, 3),
        ({"do_sample": True, "num_return_sequences": 2}, 2),
        ({"prompt_lookup_num_tokens": 3, "eos_token_id": 2}, 1),
        ({"assistant_model": "another"}, 1),
        ({"guidance_scale": 1.5}, 1),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_way_to_decode_loads_and_saves_the_right_kv(attach, sidecar, messages, options, rows):
    model, prompt = attach(build(), sidecar), PROMPT[:, :90]
    if "assistant_model" in options:
        options = {"assistant_model": build(seed=1)}
    options = options | {"max_new_tokens": 10}
    assert [loaded(model, prompt, **options) for _ in range(2)] == [0, 64 * rows]
    for answer in run(model.generate, prompt, **options).sequences:
        assert loaded(model, answer[None]) >= 64
    assert not messages()


def test_a_streamer_gets_the_whole_prompt_and_each_token(model):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    output = model.generate(PROMPT, streamer=(streamer := Streamer()), **GREEDY)
    assert (streamer, hit_tokens(model.generate)) == (output[0].tolist(), 96)


def test_a_prompt_passes_through_a_smaller_buffer(attach, sidecar, monkeypatch):
    monkeypatch.setattr("kvring.transformers.transfer._BUFFER_BYTES", 300 << 10)  # two blocks
    model = attach(build(), sidecar)
    assert [loaded(model, text(230)) for _ in range(2)] == [0, 224]


def test_threads_each_get_their_own_prefix(model):
    prompts = [text(100, seed) for seed in range(1, 5)]
    plain = [run(type(model).generate, model, prompt) for prompt in prompts]
    for _ in range(2):
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(lambda prompt: run(model.generate, prompt), prompts))
        for output, expected in zip(outputs, plain, strict=True):
            assert_same(output, expected)
    assert hit_tokens(model.generate) == 4 * 96


def test_inference_mode_may_be_on_at_any_time(attach, sidecar):
    with torch.inference_mode():
        model = attach(build(), sidecar)
        assert loaded(model, PROMPT) == 0
    assert loaded(model, PROMPT) == 96


def test_a_hit_that_is_sooner_computed_is_declined(attach, sidecar, monkeypatch):
    model = attach(build(), sidecar, always_load=False)
    assert loaded(model, PROMPT) == 0
    monkeypatch.setattr("kvring.connector.costs.Costs.copy", lambda *_: 1e6)
    assert loaded(model, PROMPT) == 0
    eventually(lambda: loaded(model, PROMPT) or model.generate.stats["declined_tokens:ram"])
    assert hit_tokens(model.generate) == 0


# ---- What splits ----


def test_each_salt_has_its_own_blocks(model):
    assert [loaded(model, PROMPT, cache_salt=salt) for salt in "aab"] == [0, 96, 0]


def test_a_salt_is_an_erase_tag(model, sidecar):
    assert [loaded(model, PROMPT, cache_salt=salt) for salt in "ab"] == [0, 0]
    assert sidecar.ctl("erase", "tag", "a")["ram_blocks"] == 3
    assert [loaded(model, PROMPT, cache_salt=salt) for salt in ("a", "b", None)] == [0, 96, 96]


def test_other_weights_or_another_configuration_share_nothing(model, attach, sidecar):
    for other in (build(seed=1), build(rms_norm_eps=0.1)):
        assert loaded(attach(other, sidecar), PROMPT) == 0


def test_rounded_rope_frequencies_share_nothing(model, attach, sidecar):
    other = build()
    other.model.rotary_emb.bfloat16().float()
    assert loaded(attach(other, sidecar), PROMPT) == 0


CHANGES = {
    "one weight": lambda model: model.model.norm.weight.detach()[5].add_(1),
    "through data": lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(2),
    "only a buffer": lambda model: model.model.rotary_emb.bfloat16(),
    "dtype": lambda model: model.to(torch.float64),
    "configuration": lambda model: setattr(model.config, "rms_norm_eps", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_uncached_until_it_is_attached_again(
    model, attach, sidecar, messages, change
):
    CHANGES[change](model)
    assert_uncached(model, messages, "attach it again", PROMPT)
    attach(model, sidecar)
    assert [loaded(model, PROMPT) for _ in range(2)] == [0, 96]


def test_each_state_of_the_adapters_has_its_own_blocks(attach, sidecar):
    model = build()
    attention = model.model.layers[0].self_attn
    attention.v_proj = layer = AdaptedLayer(attention.v_proj).eval()
    attach(model, sidecar)
    hits = []
    for name in ("a", "b", "a"):
        layer._active_adapter = [name]
        hits.append(loaded(model, PROMPT))
    assert hits == [0, 0, 96]


@pytest.mark.parametrize("trained", ["v_proj.gain", "k_proj.bias"])
def test_a_name_for_the_weights_does_not_cover_an_adapter(attach, sidecar, trained):
    def adapted(value):
        model = build(attention_bias=True)
        attention = model.model.layers[0].self_attn
        attention.v_proj = AdaptedLayer(attention.v_proj).eval()
        attention.get_parameter(trained).data[1] = value  # between the values that are sampled
        return attach(model, sidecar, weights_id="base")

    assert [loaded(adapted(value), PROMPT) for value in (1, 2, 1)] == [0, 0, 96]


def test_a_merged_adapter_shares_nothing_with_a_base_of_the_same_name(attach, sidecar):
    merged = build()
    merged.model.layers[0].self_attn.v_proj.weight.data += torch.ones(1, 128) / 100
    models = [attach(made, sidecar, weights_id="base") for made in (build(), merged, build())]
    assert [loaded(model, PROMPT) for model in models] == [0, 0, 96]


def test_a_copy_of_the_model_is_not_attached(model):
    other = copy.deepcopy(model)
    other.load_state_dict(build(seed=1).state_dict())
    assert_same(run(other.generate, PROMPT), run(build(seed=1).generate, PROMPT))
    assert loaded(model, PROMPT) == 96


# ---- What is not cached ----

HOLED = torch.ones_like(PROMPT).index_fill(1, torch.tensor([7]), 0)
CALLS = {
    "inputs_embeds": {"inputs_embeds": torch.linspace(-1, 1, 12800).view(1, 100, 128)},
    "position_ids": {"position_ids": 2 * torch.arange(100)[None]},
    "attention_mask": {"attention_mask": HOLED},
    "output_hidden_states": {"output_hidden_states": True},
    "StaticCache": {"cache_implementation": "static"},
    "use_cache": {"use_cache": False},
    "prefill_chunk_size": {"prefill_chunk_size": 40},
}


@pytest.mark.parametrize("cause", CALLS)
def test_a_call_that_cannot_be_cached_says_why_once(model, messages, cause):
    assert_uncached(model, messages, cause, PROMPT, **CALLS[cause])
    assert loaded(model, PROMPT) == 96


def test_a_callers_own_cache_is_left_to_it(model, messages):
    output = run(model.generate, PROMPT, past_key_values=transformers.DynamicCache())
    assert_same(output, run(type(model).generate, model, PROMPT))
    assert (hit_tokens(model.generate), "past_key_values" in messages()[0]) == (0, True)


def test_training_mode_is_uncached(model, messages):
    assert_uncached(model.train(), messages, "model.eval()", PROMPT)


def test_autocast_is_uncached(model, messages):
    with torch.autocast("cpu"):
        assert_uncached(model, messages, "autocast", PROMPT)


def test_a_steering_hook_is_uncached(model, messages):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1)
    assert_uncached(model, messages, "LlamaMLP has a hook", PROMPT)


T5 = {"kind": "t5", "num_decoder_layers": 4, "d_ff": 128, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("recurrent state", {"kind": "qwen3_next"}),
        ("attend to later", {"is_causal": False}),
        ("encoder-decoder", T5 | {"auto": transformers.AutoModelForSeq2SeqLM}),
    ],
)
def test_a_model_that_cannot_be_cached_says_why_once(attach, sidecar, messages, cause, options):
    assert_uncached(attach(build(**options), sidecar), messages, cause, PROMPT[:, :40])


def test_a_model_of_images_caches_only_calls_without_one(attach, sidecar, messages):
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, num_attention_heads=1, num_hidden_layers=2, image_size=8, patch_size=8
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=build().config, image_token_index=2, image_seq_length=1
    )
    model = attach(transformers.LlavaForConditionalGeneration(config).eval(), sidecar)
    assert [loaded(model, PROMPT) for _ in range(2)] == [0, 96]
    prompt = PROMPT.index_fill(1, torch.tensor([50]), 2)
    assert_uncached(model, messages, "it was given", prompt, pixel_values=torch.ones(1, 3, 8, 8))


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "ministral"},
        {"max_position_embeddings": 150, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_scaling": LONG_ROPE | {"original_max_position_embeddings": 150, "factor": 4.0}},
    ],
    ids=["sliding window", "dynamic RoPE", "LongRoPE"],
)
def test_kv_that_depends_on_the_length_is_cached_below_the_limit(
    attach, sidecar, messages, options
):
    model, prompt = attach(build(**options), sidecar), text(145)
    answer = model.generate(prompt, **GREEDY | {"max_new_tokens": 20})
    assert loaded(model, prompt) == 128
    # Dynamic RoPE remembers the longest sequence, so plain `generate` needs a model of its own.
    assert_same(run(model.generate, answer), run(build(**options).generate, answer))
    (message,) = messages()
    assert ("150 tokens or more" in message, hit_tokens(model.generate)) == (True, 128)


def test_wrong_arguments_are_named(model):
    with pytest.raises(ValueError, match="did you mean 'socket'"):
        kvring.transformers.attach(model, sockt="x")
    with pytest.raises(ValueError, match="a model of transformers that can generate, not str"):
        kvring.transformers.attach("gpt2")
    with pytest.raises(ValueError, match="cache_salt must be text"):
        model.generate(PROMPT, cache_salt=7)


# ---- The sidecar ----


def test_without_a_sidecar_it_says_so_once(attach, folder, messages):
    assert_uncached(attach(build(), str(folder / "none")), messages, str(folder / "none"), PROMPT)


def test_it_outlives_a_killed_sidecar_and_uses_the_next(model, sidecar):
    sidecar.kill()
    assert loaded(model, PROMPT) == 0
    sidecar.start()
    assert eventually(lambda: loaded(model, PROMPT), timeout=60) == 96


def test_a_frozen_sidecar_costs_only_hits(model, attach, sidecar):
    attach(model, sidecar, always_load=False, lookup_timeout=None)
    with sidecar.frozen():
        assert [loaded(model, PROMPT) for _ in range(3)] == [0, 0, 0]
    assert loaded(attach(model, sidecar), PROMPT) == 96


def test_a_failed_load_is_computed(model, sidecar, messages, monkeypatch):
    load = kvring.Cache.load

    def load_after_a_kill(*args, **options):
        sidecar.kill()
        return load(*args, **options)

    monkeypatch.setattr(kvring.Cache, "load", load_after_a_kill)
    assert loaded(model, PROMPT) == 0
    assert (model.generate.stats["failed_loads:ram"], "load failed" in messages()[0]) == (1, True)


def test_a_pool_smaller_than_the_prompt_gives_its_start(attach, sidecars):
    model = attach(build(head_dim=512), sidecars("--pool-size", "16MiB"))  # 1 MiB a block
    assert loaded(model, text(600)) == 0
    assert 0 < loaded(model, text(600)) < 576


def test_blocks_come_back_from_the_ssd(attach, ssd):
    model = attach(build(), ssd)
    assert loaded(model, PROMPT) == 0
    ssd.ctl("evict")
    assert (loaded(model, PROMPT), model.generate.stats["hit_tokens:ssd"]) == (96, 96)
