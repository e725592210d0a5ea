"""The verdict on each of SGLang's settings: it is refused, it is neutral, or it is a factor.

A setting is a factor unless this file says otherwise, so one that nobody has judged costs hits and
never returns another model's KV. Rounding is neutral, as in the vLLM connector.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.arg_groups.overrides import resolution_result
from sglang.version import __version__

from kvring.connector.digest import digest_of
from kvring.connector.factors import factor_text
from kvring.sglang.settings import UnsupportedError

_MOVES = "its pages move or are laid out anew while it runs"
_PER_SLOT = "it keeps more than KV for each token, which a loaded page would lack"
_SPREAD = "it spreads a sequence over ranks"
_REPLAYS = "it rebuilds part of its cache by replaying tokens"
_FOREIGN = "its KV comes from another engine, whose weights cannot be checked"
REFUSED = {
    "enable_unified_memory": _MOVES,
    "enable_page_major_kv_layout": _MOVES,
    "enable_hisparse": "part of its KV lives in a host pool of SGLang's own",
    "enable_return_routed_experts": _PER_SLOT,
    "enable_return_indexer_topk": _PER_SLOT,
    "enable_return_aux_hidden_states": _PER_SLOT,
    "enable_prefill_weight_versions": _PER_SLOT,
    "kv_canary": _PER_SLOT,
    "dcp_size": _SPREAD,
    "attn_cp_size": _SPREAD,
    "enable_prefill_cp": _SPREAD,
    "enable_kv_cache_sharding": _SPREAD,
    "enable_dsa_cache_layer_split": "it spreads a page's layers over ranks",
    "enable_encoder_swa_bounded_replay": _REPLAYS,
    "enable_decoder_swa_bounded_replay": _REPLAYS,
    "enable_linear_replayssm": _REPLAYS,
    "enable_linear_replayssm_spec": _REPLAYS,
    "enable_int8_mamba_checkpoint": "it keeps Mamba states in a pool of another format",
    "speculative_dflash_draft_kv_ring": "its drafter's KV is not kept by page",
    "enable_pd_role_switch": _FOREIGN,
    "elastic_ep_backend": "its ranks come and go",
    "dllm_algorithm": "its attention is not causal",
    "enable_mis": "its attention is not causal",
    "prefill_only_disable_kv_cache": "it writes no KV",
}

# SGLang's own groups of settings, and what in them is a factor all the same.
_NEUTRAL_GROUPS = re.compile(
    r"device|disagg|lora|memory|observability|schedule|serving|exec\.(graph|overlap|offload)"
)
_FACTORS_IN_THEM = re.compile(
    r"forward_hooks|debug_tensor_dump_input_file|engram_config|page_size|disable_hybrid_swa_memory"
    r"|experts_shared_outer_loras|lora_target_modules"
)
_NEUTRAL_NAMES = re.compile(
    "|".join(
        [
            r"_.*_explicitly_set",
            # Where the weights come from. What was loaded is digested.
            r"model_path|revision|load_format|download_dir|model_checksum|trust_remote_code",
            r"model_loader_extra_config|(remote_instance_)?weight_(loader|cache)_.*|modelexpress_.*",
            r"custom_weight_loader|startup_weight_load_mode|delete_ckpt_after_loading|decrypted_.*",
            r"engine_info_bootstrap_port|checkpoint_engine_.*|modelopt_.*_path",
            r"speculative_draft_(model_path|model_revision|load_format)",
            # Where the ranks run.
            r"nccl_port|dist_.*|gated_launch_port|nnodes|node_rank|dp_size|load_balance_method",
            r"enable_p2p_check|mooncake_ib_device|pp_.*|.*nccl.*|.*symm_mem|.*all_?reduce.*",
            r"enable_mscclpp|enable_layerwise_nvtx_marker|.*_autotune.*|expert_.*|deepep_config",
            # What comes after the KV.
            r".*watermark.*|sampling_.*|grammar_backend|enable_custom_logit_processor|.*lm_head.*",
            r".*return_hidden_states.*|disable_normalize_embedding|spec_trace_dir",
            r"speculative_(accept|ngram|use|adaptive).*|speculative_token_map",
            # Memory, and how media are fetched. An item's key covers its content.
            r"enable_memory_saver|.*weights_cpu_backup|mamba_max_states_per_path",
            r"mm_.*_(worker_num|size_mb)|mm_feature_transport|allow.*media.*|media_url_.*",
            r"limit_mm_data_per_request|triton_attention_.*",
        ]
    )
)
# SGLang has a thousand variables. One with any of these words in its name is a factor when set.
_VARIABLE_WORDS = re.compile(
    r"SGLANG_(?!TEST_|DEBUG_|DISAGG|HICACHE_|NIXL_).*"
    r"(KV|FP8|FP4|FP32|BF16|INT4|INT8|W4A|W8A|QUANT|ROPE|DTYPE|LAYOUT|SHUFFLE|SIMULATE|INDEX|TOPK"
    r"|ROUTER|SCALE|AITER|EXTERNAL_M|MODEL_ARCHS|VIT_|IMAGE|VIDEO|DSV4|DSA_)"
)


def verdict(name: str, group: str) -> str:
    if name in REFUSED:
        return "refused"
    if _FACTORS_IN_THEM.fullmatch(name):
        return "factor"
    is_neutral = _NEUTRAL_GROUPS.fullmatch(group) or _NEUTRAL_NAMES.fullmatch(name)
    return "neutral" if is_neutral else "factor"


def _changed(server_args: Any) -> Iterator[tuple[str, Any]]:
    """As SGLang has resolved them, where that is not the default."""
    for field in msgspec.structs.fields(type(server_args)):
        value = resolution_result(server_args, field.name)
        makes_default = field.default_factory is not msgspec.NODEFAULT
        if value != (field.default_factory() if makes_default else field.default):
            yield field.name, value


def check_settings(server_args: Any) -> None:
    for name, value in _changed(server_args):
        if name in REFUSED and value:
            raise UnsupportedError(f"with --{name.replace('_', '-')} {REFUSED[name]}")
    if resolution_result(server_args, "disaggregation_mode") == "decode":
        raise UnsupportedError(f"with --disaggregation-mode decode {_FOREIGN}")


def factors_of(server_args: Any, model_configs: list[Any]) -> dict[str, str]:
    """Of this rank. Digests, since a setting may be a secret and a namespace has few factors."""
    groups = namespace_of(type(server_args))
    settings = {
        name: value
        for name, value in _changed(server_args)
        if verdict(name, groups.get(name, "")) == "factor"
    }
    variables = {name: value for name, value in os.environ.items() if _VARIABLE_WORDS.match(name)}
    return {
        "engine": f"sglang {__version__}",
        "config": factor_text([[config.hf_config, config.dtype] for config in model_configs]),
        "settings": digest_of(factor_text(settings)),
        "environment": digest_of(factor_text(variables)),
    }
