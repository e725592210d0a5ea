"""Everything in vLLM's configuration that decides the bytes under a block hash.

vLLM's hashes cover tokens and nothing of the model, so a factor that is missing here can return
another model's KV. A change to any value empties users' caches; a golden test pins them.
`coverage` gives the verdict on each setting, and the factors that only some engines have.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from typing import Any

from kvring.connector.factors import factor_text
from kvring.vllm.coverage import environment
from kvring.vllm.coverage.config import DRAFTERS_WITHOUT_KV, added_factors, unknown_settings
from kvring.vllm.coverage.rules import say_unknown

_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)


def _unusual_factors(config: Any) -> dict[str, str]:
    factors = added_factors(config) | environment.added_factors()
    if unknown := unknown_settings(config) | environment.unknown_variables():
        # A digest, since one may be a secret.
        factors["unknown_settings"] = hashlib.sha256(factor_text(unknown).encode()).hexdigest()
        if config.parallel_config.rank % config.parallel_config.world_size == 0:
            say_unknown(", ".join(unknown), "it shares blocks only where those are equal")
    return {name: factor_text(value) for name, value in factors.items()}


def _rope(model: Any) -> dict[str, Any]:
    config = model.hf_text_config
    names = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
    rope = {name: getattr(config, name) for name in names if getattr(config, name, None)}
    if "longrope" in str(rope):  # its factors are chosen by the length that the engine allows
        rope["max_model_len"] = model.max_model_len
    return rope


def separate_drafter(config: Any) -> Any:
    """The ModelConfig of a drafter that has weights of its own, or None."""
    speculative = config.speculative_config
    if speculative is None or speculative.method in DRAFTERS_WITHOUT_KV:
        return None
    draft = getattr(speculative, "draft_model_config", None)
    return None if draft is config.model_config else draft


def _drafter(config: Any, weights: str | None) -> str:
    speculative = config.speculative_config
    if speculative is None or speculative.method in DRAFTERS_WITHOUT_KV:
        return "none"
    if (draft := separate_drafter(config)) is None:
        return f"method {speculative.method}"
    details = [draft.hf_config, draft.dtype, draft.quantization]
    return f"method {speculative.method}, {weights}, {factor_text(details)}"


def derive_factors(
    config: Any, backends: Iterable[str], weights: str, drafter_weights: str | None = None
) -> dict[str, str]:
    """`config` is a VllmConfig. The weights are named by their identities."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    multimodal = getattr(model, "multimodal_config", None)
    return {
        "engine": "vllm",
        "model": weights,
        "model_config": factor_text(model.hf_config),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_dtype": factor_text(
            [cache.cache_dtype, getattr(cache, "kv_cache_dtype_skip_layers", [])]
        ),
        "quantization": factor_text(
            [model.quantization, getattr(model, "quantization_config", None)]
        ),
        "rope": factor_text(_rope(model)),
        "sliding_window_off": factor_text(getattr(model, "disable_sliding_window", False)),
        "multimodal": factor_text(
            multimodal and [getattr(multimodal, name, None) for name in _MEDIA_SETTINGS]
        ),
        # Stages may use different back ends; each shard's geometry covers its own.
        "attention": ",".join(sorted(set(backends)))
        if parallel.pipeline_parallel_size == 1
        else "by stage",
        "state_layout": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT") or "default",
        "tp": str(parallel.tensor_parallel_size),
        "pp": str(parallel.pipeline_parallel_size),
        "dcp": str(getattr(parallel, "decode_context_parallel_size", 1)),
        "pcp": str(getattr(parallel, "prefill_context_parallel_size", 1)),
        "cp_interleave": str(getattr(parallel, "cp_kv_cache_interleave_size", 1)),
        "hybrid_manager": "off"
        if config.scheduler_config.disable_hybrid_kv_cache_manager
        else "on",
        "hash": factor_text([cache.prefix_caching_hash_algo, os.environ.get("PYTHONHASHSEED")]),
        "block_size": str(cache.block_size),
        "hash_tokens": factor_text(getattr(cache, "prefix_match_unit", None)),
        "drafter": _drafter(config, drafter_weights),
        **_unusual_factors(config),
    }
