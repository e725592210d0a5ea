"""The installed vLLM has nothing without a verdict, and each verdict "splits" holds."""

import copy
import dataclasses
import inspect
import json
import shutil
import typing
from dataclasses import dataclass

import pydantic
import pytest
import torch
from vllm import EngineArgs, PoolingParams, SamplingParams, envs
from vllm.config import CacheConfig, MultiModalConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request
from vllm.v1.worker.cpu_worker import CPUWorker

from harness.tiny_models import COMMON
from harness.vllm_rig import ATTENTION, BLOCK, FULL, base_config, layers, prompt
from kvring.vllm import coverage
from kvring.vllm.coverage import config, environment, requests, specs, workers
from kvring.vllm.coverage.rules import Verdict, fields_of, say_unknown
from kvring.vllm.factors import derive_factors

TEXT = prompt("a", 5 * BLOCK + 9)
HIT = 5 * BLOCK
LLAMA = COMMON | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
VISION = {"hidden_size": 32, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
LLAVA = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "text_config": LLAMA,
    "vision_config": VISION | {"model_type": "clip_vision_model"},
}


@pytest.fixture(autouse=True)
def nothing_has_been_said():
    say_unknown.cache_clear()


# ---- Nothing is left out ----


def assert_listed(names):
    assert not names, f"give these a verdict in {coverage.__name__}: {', '.join(sorted(names))}"


def unlisted_fields(kinds, lists):
    return {
        f"{kind.__name__}.{name}"
        for kind in kinds
        for name in fields_of(kind)
        if name not in lists.get(kind.__name__, ())
    }


def parts_of(kind):
    """vLLM's classes of settings, as far as the fields' types lead."""
    if dataclasses.is_dataclass(kind) and kind.__module__.startswith("vllm.config"):
        yield kind
        inner = [field.type for field in dataclasses.fields(kind)]
    else:
        inner = typing.get_args(kind)
    for each in inner:
        yield from parts_of(each)


def unlisted_settings(root):
    return unlisted_fields(set(parts_of(root)), config.FIELDS)


def unlisted_methods(worker):
    return {name for name in dir(worker) if name[0] != "_" and name not in workers.METHODS}


def test_every_field_of_a_request_has_a_verdict():
    kinds = [Request, EngineCoreRequest, SamplingParams, PoolingParams, LoRARequest]
    assert_listed(
        unlisted_fields([*kinds, MultiModalFeatureSpec, PlaceholderRange], requests.FIELDS)
    )


def test_every_field_of_the_configuration_has_a_verdict():
    assert_listed(unlisted_settings(VllmConfig))


def test_every_environment_variable_has_a_verdict():
    names = {name.removeprefix("VLLM_") for name in envs.environment_variables}
    assert_listed(names - environment.VARIABLES.keys())


def test_every_kind_of_layer_and_each_of_its_fields_has_a_verdict():
    classes = [kind for _, kind in inspect.getmembers(kv, inspect.isclass)]
    kinds = {kind.__name__: kind for kind in classes if issubclass(kind, kv.KVCacheSpec)}
    assert_listed(kinds.keys() - specs.CACHED_KINDS.keys() - specs.OTHER_KINDS.keys())
    assert_listed(unlisted_fields(kinds.values(), dict.fromkeys(kinds, specs.SPEC_FIELDS)))
    holders = [kv.KVCacheConfig, kv.KVCacheGroupSpec, kv.KVCacheTensor]
    assert_listed(unlisted_fields(holders, specs.FIELDS))


def test_every_method_of_a_worker_has_a_verdict():
    assert_listed(unlisted_methods(CPUWorker))  # it inherits from the GPU's


def test_a_new_field_or_method_fails_these_checks_by_name(monkeypatch):
    class NewRequest(SamplingParams):
        steering_vector: int = 0

    NewRequest.__name__ = "SamplingParams"
    field = copy.copy(MultiModalConfig.__dataclass_fields__["video_pruning_rate"])
    field.name = "blur"
    monkeypatch.setitem(MultiModalConfig.__dataclass_fields__, "blur", field)
    monkeypatch.setattr(CPUWorker, "prune_heads", lambda self: None, raising=False)
    for names, expected in [
        (unlisted_fields([NewRequest], requests.FIELDS), "SamplingParams.steering_vector"),
        (unlisted_settings(VllmConfig), "MultiModalConfig.blur"),
        (unlisted_methods(CPUWorker), "prune_heads"),
    ]:
        with pytest.raises(AssertionError, match=f": {expected}"):
            assert_listed(names)


# ---- What is listed as in the namespace is there ----


def write_model(folder, description):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(description))
    return folder


def engine_config(model, **options):
    defaults = {"skip_tokenizer_init": True, "load_format": "dummy", "enforce_eager": True}
    return EngineArgs(str(model), **defaults | options).create_engine_config()


def factors(engine):
    return derive_factors(engine, ["CPU_ATTN"], "weights", "drafter's weights")


def eagle(model):
    return {"method": "eagle", "model": str(model), "num_speculative_tokens": 2}


@pytest.fixture(scope="module")
def with_every_part(tmp_path_factory):
    """Its language model is Llama 4's, which is the one to depend on some settings."""
    model = write_model(tmp_path_factory.mktemp("every") / "model", LLAMA)
    engine = engine_config(model, speculative_config=eagle(model))
    engine.model_config.multimodal_config = MultiModalConfig()
    engine.model_config.hf_text_config = copy.copy(engine.model_config.hf_config)
    engine.model_config.hf_text_config.model_type = "llama4_text"
    return engine


PATHS = {
    "VllmConfig": lambda engine: engine,
    "ModelConfig": lambda engine: engine.model_config,
    "MultiModalConfig": lambda engine: engine.model_config.multimodal_config,
    "CacheConfig": lambda engine: engine.cache_config,
    "ParallelConfig": lambda engine: engine.parallel_config,
    "SchedulerConfig": lambda engine: engine.scheduler_config,
    "AttentionConfig": lambda engine: engine.attention_config,
    "SpeculativeConfig": lambda engine: engine.speculative_config,
}
OTHER_VALUES = {
    "additional_config": {"any": 1},
    "max_model_len": 65536,
    "override_generation_config": {"attn_temperature_tuning": True},
    "method": "mtp",
}
# Each has a test of its own below.
APART = {"device_config", "draft_model_config", "QuantizationConfigArgs", "QuantSpec"}
IN_NAMESPACE = [
    (kind, name)
    for kind, fields in config.FIELDS.items()
    for name, rule in fields.items()
    if rule.verdict is Verdict.NAMESPACE and not APART & {kind, name}
]


@pytest.mark.parametrize(("kind", "name"), IN_NAMESPACE)
def test_a_setting_that_is_listed_as_in_the_namespace_changes_its_factor(
    with_every_part, kind, name
):
    engine = copy.deepcopy(with_every_part)
    before, holder = factors(engine), PATHS[kind](engine)
    setattr(holder, name, OTHER_VALUES.get(name, "other"))
    factor = config.FIELDS[kind][name].factor
    if kind == "SpeculativeConfig" and factor != "drafter":
        factor = f"drafter_{factor}"
    assert factors(engine)[factor] != before.get(factor)


@pytest.mark.parametrize(("name", "value"), [("dtype", torch.half), ("code_revision", "other")])
def test_the_drafters_model_counts_as_the_engines_does(with_every_part, name, value):
    engine = copy.deepcopy(with_every_part)
    setattr(engine.speculative_config.draft_model_config, name, value)
    assert factors(engine) != factors(with_every_part)


def test_each_part_of_an_online_quantization_splits():
    from vllm.config.quantization import QUANT_KEY_NAMES, QuantizationConfigArgs, QuantSpec

    engine, key, seen = copy.deepcopy(base_config(())), next(iter(QUANT_KEY_NAMES)), set()
    choices = [{}, {"linear": QuantSpec(weight=key)}, {"linear": QuantSpec(activation=key)}]
    choices += [{"moe": QuantSpec(weight=key)}, {"ignore": ["a"]}]
    choices += [{"targets": {"a": "fp8_per_tensor"}}]
    for choice in choices:
        engine.model_config.quantization_config = QuantizationConfigArgs(**choice)
        seen.add(factors(engine)["quantization"])
    assert len(seen) == len(choices)


def test_fp8_kv_is_not_shared_with_gpus_that_read_its_bits_otherwise(monkeypatch):
    plain, fp8 = base_config(()), copy.deepcopy(base_config(()))
    fp8.cache_config.cache_dtype = "fp8"
    before = factors(plain), factors(fp8)
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", lambda self: True)
    assert (factors(plain) == before[0], factors(fp8) == before[1]) == (True, False)


def test_a_length_that_was_fitted_to_memory_is_not_the_length_that_longrope_was_built_for():
    given = copy.deepcopy(base_config(()))
    given.model_config.hf_text_config.rope_parameters = {"rope_type": "longrope"}
    fitted = copy.deepcopy(given)
    fitted.model_config.original_max_model_len = -1
    assert factors(fitted) != factors(given)


@pytest.mark.parametrize(
    "name", [name for name, rule in environment.VARIABLES.items() if rule.factor]
)
def test_a_variable_that_is_listed_as_in_the_namespace_changes_its_factor(monkeypatch, name):
    before, factor = factors(base_config(())), environment.VARIABLES[name].factor
    monkeypatch.setenv(f"VLLM_{name}", "other")
    assert factors(base_config(()))[factor] != before.get(factor)


@pytest.mark.parametrize(
    "name", [name for name, rule in specs.SPEC_FIELDS.items() if rule.verdict is Verdict.NAMESPACE]
)
def test_a_layers_field_that_is_listed_as_in_the_namespace_changes_its_description(name):
    other = copy.copy(FULL)
    object.__setattr__(other, name, "other")
    assert specs.packing(other) != specs.packing(FULL)


def test_a_layers_description_is_pinned():
    """Changing it empties every user's cache."""
    assert specs.packing(FULL) == [
        *("FullAttentionSpec", "torch.float16", "None", "None"),
        *("<KVQuantMode.NONE: 0>", "None", "1"),
    ]


def test_engines_whose_blocks_are_shuffled_otherwise_share_nothing(sidecar, rigs, monkeypatch):
    def ask(shuffled):
        monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", shuffled)
        return rigs(sidecar).ask(TEXT)

    assert [rigs(sidecar).ask(TEXT), ask("1"), ask("False"), ask("1")] == [0, 0, HIT, HIT]


# ---- Ordinary engines and copies ----


def with_a_drafter(model):
    return engine_config(model, speculative_config=eagle(model))


def with_nested_configurations(model):
    engine = copy.deepcopy(base_config(()))
    engine.model_config.hf_config = get_config(str(model), trust_remote_code=False)
    engine.model_config.multimodal_config = MultiModalConfig()
    return engine


@pytest.mark.parametrize(
    ("start", "description"),
    [(engine_config, LLAMA), (with_a_drafter, LLAMA), (with_nested_configurations, LLAVA)],
)
def test_an_ordinary_engine_has_no_added_factor_and_equals_its_copy(folder, start, description):
    original = write_model(folder / "here/original", description)
    first = factors(start(original))
    assert first == factors(start(shutil.copytree(original, folder / "there/copy")))
    assert list(first)[-1] == "drafter"


def test_a_file_of_scales_counts_by_its_content(with_every_part, folder):
    def factors_with(name, content):
        (folder / name).write_text(content)
        engine = copy.deepcopy(with_every_part)
        engine.model_config.multimodal_config.mm_encoder_fp8_scale_path = str(folder / name)
        return factors(engine)

    assert factors_with("a", "1") == factors_with("b", "1") != factors_with("a", "2")


# ---- A newer vLLM ----


@dataclass
class NewerCacheConfig:
    rotation: int = 0
    codebooks: list = pydantic.Field(default_factory=list)  # noqa: RUF009
    resolved_address: int = dataclasses.field(default=0, init=False)


def test_an_unknown_setting_splits_unless_it_is_at_its_default(sidecar, rigs, said):
    def ask(**values):
        def adjust(engine):
            engine.cache_config.__class__ = newer
            vars(engine.cache_config).update({"rotation": 0, "codebooks": []} | values)

        return rigs(sidecar, adjust=adjust, tensor_parallel_size=2).ask(TEXT)

    fields = CacheConfig.__dataclass_fields__ | NewerCacheConfig.__dataclass_fields__
    newer = type("CacheConfig", (CacheConfig,), {"__dataclass_fields__": fields})
    assert [rigs(sidecar, tensor_parallel_size=2).ask(TEXT), ask(resolved_address=7)] == [0, HIT]
    assert said == []
    assert [ask(rotation=1), ask(rotation=2), ask(rotation=1)] == [0, 0, HIT]
    assert (len(said), "CacheConfig.rotation" in said[0]) == (1, True)
    assert ask(codebooks=[1]) == 0


def test_an_unknown_variable_splits_and_its_value_is_not_shown(monkeypatch, said):
    monkeypatch.setitem(envs.environment_variables, "VLLM_NEW", lambda: None)
    before = factors(base_config(()))
    monkeypatch.setenv("VLLM_NEW", "secret")
    after = factors(base_config(()))
    assert (after != before, "secret" in str([after, said])) == (True, False)
    assert "VLLM_NEW" in said[0]


def test_an_unknown_field_of_a_layer_splits(sidecar, rigs, said):
    @dataclass(frozen=True, kw_only=True)
    class FullAttentionSpec(kv.FullAttentionSpec):
        rotation: int = 0

    plain, rotated = (FullAttentionSpec(**ATTENTION, rotation=value) for value in (0, 1))
    assert (specs.packing(plain), said) == (specs.packing(FULL), [])
    assert specs.packing(rotated) != specs.packing(FULL)
    assert "FullAttentionSpec.rotation" in said[0]


def test_an_unknown_kind_of_full_attention_is_not_cached(sidecar, rigs, said):
    class SummarizingSpec(kv.FullAttentionSpec):
        pass

    rig = rigs(sidecar, layers(SummarizingSpec(**ATTENTION)))
    assert [rig.ask(TEXT), rig.ask(TEXT), len(said)] == [0, 0, 1]
    assert "SummarizingSpec" in said[0]


def test_a_request_that_sets_an_unknown_field_passes_the_cache_by(sidecar, rigs, said):
    class Newer(SamplingParams):
        steering: int = 0

    def hit(steering):
        before, request = rig.computed_tokens, rig.add(TEXT, count=1)
        request.sampling_params = Newer(max_tokens=1, steering=steering)
        rig.run()
        return len(TEXT) - (rig.computed_tokens - before)

    rig = rigs(sidecar)
    assert [hit(1), hit(0), hit(0), hit(1), len(said)] == [0, 0, HIT, 0, 1]
    assert "SamplingParams.steering" in said[0]
