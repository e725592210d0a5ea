"""The connector's namespace and settings, which need no vLLM. tests/engine uses the real one."""

from functools import reduce
from types import SimpleNamespace as Config

import pytest

from kvring.vllm.factors import derive_factors, separate_drafter
from kvring.vllm.settings import Settings

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def model(name="org/model"):
    return Config(
        model=name,
        revision=COMMIT,
        seed=0,
        dtype="torch.bfloat16",
        quantization=None,
        max_model_len=4096,
        hf_config={"layers": 32, "transformers_version": "5.0"},
        hf_text_config=Config(rope_parameters={"rope_theta": 500000.0}),
    )


def factors(changes=(), backend="FLASH_ATTN"):
    config = Config(
        model_config=model(),
        load_config=Config(load_format="auto", download_dir=None),
        cache_config=Config(cache_dtype="auto", block_size=16, prefix_caching_hash_algo="sha256"),
        parallel_config=Config(tensor_parallel_size=1, pipeline_parallel_size=1),
        scheduler_config=Config(disable_hybrid_kv_cache_manager=False),
        speculative_config=None,
    )
    for path, value in dict(changes).items():
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, config), name, value)
    draft = separate_drafter(config)
    identities = [one and f"{one.model}@{one.revision}" for one in (config.model_config, draft)]
    return derive_factors(config, [backend], *identities)


def drafter(method, draft=None):
    return {"speculative_config": Config(method=method, draft_model_config=draft)}


@pytest.fixture(autouse=True)
def no_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def test_the_factors_are_pinned():
    """Changing one empties every user's cache."""
    assert factors(drafter("eagle", model("org/eagle"))) == {
        "engine": "vllm",
        "model": f"org/model@{COMMIT}",
        "model_config": '{"layers":32}',
        "dtype": "bfloat16",
        "kv_dtype": '["auto",[]]',
        "quantization": "[null,null]",
        "rope": '{"rope_parameters":{"rope_theta":500000.0}}',
        "sliding_window_off": "false",
        "multimodal": "null",
        "attention": "FLASH_ATTN",
        "state_layout": "default",
        "tp": "1",
        "pp": "1",
        "dcp": "1",
        "pcp": "1",
        "cp_interleave": "1",
        "hybrid_manager": "on",
        "hash": '["sha256",null]',
        "block_size": "16",
        "hash_tokens": "null",
        "drafter": f'method eagle, org/eagle@{COMMIT}, [{{"layers":32}},"torch.bfloat16",null]',
    }


def test_whatever_changes_the_bytes_splits_the_namespace(monkeypatch):
    longrope = {"model_config.hf_text_config.rope_parameters": {"rope_type": "longrope"}}
    changes = [
        {},
        {"model_config.model": "org/other"},
        {"model_config.revision": COMMIT[::-1]},
        {"model_config.hf_config": {"layers": 33}},
        {"model_config.dtype": "torch.float16"},
        {"model_config.quantization": "fp8"},
        {"model_config.hf_text_config.rope_parameters": {"rope_theta": 1e6}},
        longrope,
        longrope | {"model_config.max_model_len": 131072},
        {"cache_config.cache_dtype": "fp8_e4m3"},
        {"cache_config.cache_dtype": "fp8_e5m2"},
        {"cache_config.block_size": 32},
        {"cache_config.prefix_caching_hash_algo": "xxhash"},
        {"parallel_config.tensor_parallel_size": 2},
        {"parallel_config.pipeline_parallel_size": 2},
        {"parallel_config.decode_context_parallel_size": 2},
        {"parallel_config.prefill_context_parallel_size": 2},
        {"scheduler_config.disable_hybrid_kv_cache_manager": True},
        drafter("mtp"),
        drafter("eagle", model("org/a")),
        drafter("eagle", model("org/b")),
        drafter("draft_model", model("org/a")),
        drafter("not_invented_yet"),
    ]
    seen = [*map(factors, changes), factors(backend="FLASHINFER")]
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    seen.append(factors())
    assert len({str(value) for value in seen}) == len(seen)


@pytest.mark.parametrize(
    "change",
    [*map(drafter, ("ngram", "ngram_gpu", "suffix")), {"model_config.max_model_len": 8192}],
)
def test_what_leaves_the_bytes_alone_shares_it(change):
    assert factors(change) == factors()


def test_a_misspelt_setting_is_refused_by_name():
    with pytest.raises(ValueError, match="unknown key 'sockt'; did you mean 'socket'"):
        Settings.read({"sockt": "/a"})
    with pytest.raises(ValueError, match="'socket' must be text"):
        Settings.read({"socket": 5})


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        *(("lookup_timeout", typed, 0.2) for typed in (0.2, "0.2", " 200ms", "200 ms", ".2s")),
        *(("layer_by_layer", typed, True) for typed in (True, "true", "On", 1)),
        *(("layer_by_layer", typed, False) for typed in (False, "false", "0", None)),
    ],
)
def test_a_setting_is_read_as_meant(key, typed, meant):
    assert getattr(Settings.read({key: typed}), key) == meant


@pytest.mark.parametrize(
    ("key", "typed"),
    [*(("lookup_timeout", typed) for typed in (0, -1, 500, "soon", True)), ("layer_by_layer", "2")],
)
def test_a_wrong_value_is_refused_by_its_key(key, typed):
    with pytest.raises(ValueError, match=f"'{key}' must be"):
        Settings.read({key: typed})
