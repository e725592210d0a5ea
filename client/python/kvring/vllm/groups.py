"""vLLM's KV cache groups as kvring's. The scheduler and each worker work this out, and agree."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils

from kvring.vllm.coverage.specs import CACHED_KINDS


class UnsupportedError(Exception):
    """Says why this engine's KV cannot be cached."""


@dataclass(frozen=True)
class CachedGroup:
    index: int  # among vLLM's groups
    span: int
    window: int
    is_state: bool  # vLLM says which block holds a boundary's state; its place in the list does not
    layers: dict[str, Any]  # the spec of each layer on this rank


@dataclass(frozen=True)
class Geometry:
    groups: list[CachedGroup]
    key_tokens: int
    hashes_per_key: int
    step: int  # in keys: every hit and every save begins and ends at a multiple
    # A block is named by the hash so many keys later, as it depends on those tokens.
    keys_ahead: int

    @property
    def hash_tokens(self) -> int:
        return self.key_tokens // self.hashes_per_key

    @property
    def layers(self) -> dict[str, Any]:
        return {name: spec for group in self.groups for name, spec in group.layers.items()}

    @property
    def has_window(self) -> bool:
        return any(group.window for group in self.groups)

    def blocks_of(self, keys: int) -> int:
        """In all groups, what a hit of so many keys loads."""
        return sum(min(keys // group.span, group.window or keys) for group in self.groups)


def _window_tokens(spec: Any) -> int | None:
    """The tokens before a hit's end that this kind of layer still needs; None for all."""
    kind = type(spec).__name__
    if getattr(spec, "non_causal", False):
        raise UnsupportedError(
            "its attention is not causal, so a prefix's KV depends on what follows"
        )
    if kind not in CACHED_KINDS:  # a subclass may hold anything
        raise UnsupportedError(
            f"it has layers of the kind {kind}, which the connector does not know"
        )
    if isinstance(spec, specs.MambaSpec):
        if spec.mamba_cache_mode != "align":
            raise UnsupportedError(
                "its Mamba layers keep no state at block boundaries; start it with "
                "--enable-prefix-caching --mamba-cache-mode align"
            )
        return 1
    if isinstance(spec, specs.SlidingWindowSpec):
        return int(spec.sliding_window - 1 + getattr(spec, "extra_retained_tokens", 0))
    if isinstance(spec, specs.ChunkedLocalAttentionSpec):
        return int(spec.attention_chunk_size - 1)
    return None


def _check_engine(config: Any, kv_cache_config: Any) -> None:
    parallel = config.parallel_config
    if not kv_cache_config.prefix_cacheable_group_ids:
        raise UnsupportedError("the model has no KV cache that vLLM keeps by prefix")
    # This is how a model or a back end, such as the CPU's for MLA, says that it cannot.
    if not (
        config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    ):
        raise UnsupportedError(
            "with both chunked prefill and prefix caching off, it may be unable to go on from a "
            "computed prefix; turn one of them on"
        )
    if getattr(config.speculative_config, "method", None) == "extract_hidden_states":
        raise UnsupportedError("it extracts hidden states, which a loaded block does not have")
    if any(getattr(group, "host_resident", False) for group in kv_cache_config.kv_cache_groups):
        raise UnsupportedError("part of its KV cache lives in a host pool of vLLM's own")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UnsupportedError("under an external launcher each rank has a scheduler of its own")
    if (
        parallel.distributed_executor_backend == "ray"
        and parallel.pipeline_parallel_size > 1
        and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False)
    ):
        raise UnsupportedError(
            "Ray's compiled graph passes on only the last stage's reports; use "
            "--distributed-executor-backend mp"
        )


def _lookahead_tokens(config: Any) -> int:
    """An EAGLE or MTP drafter's KV at each position is made from the tokens after it."""
    drafter = config.speculative_config
    if drafter is None or not drafter.use_eagle():
        return 0
    return int(getattr(config, "num_prefill_lookahead_tokens", drafter.num_speculative_tokens))


def _describe_group(index: int, group: Any, block_tokens: int, key_tokens: int) -> CachedGroup:
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    every_spec = list(by_layer.values()) or [group.kv_cache_spec]
    # Each is checked, and all are equal.
    window_tokens = [_window_tokens(spec) for spec in every_spec].pop()
    return CachedGroup(
        index=index,
        span=block_tokens // key_tokens,
        window=0 if window_tokens is None else max(-(-window_tokens // block_tokens), 1),
        is_state=isinstance(every_spec[0], specs.MambaSpec),
        layers={name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names},
    )


def describe(config: Any, kv_cache_config: Any) -> Geometry:
    """Raises UnsupportedError. Groups that vLLM rebuilds after any hit are left out."""
    _check_engine(config, kv_cache_config)
    step_tokens, hash_tokens = kv_cache_utils.resolve_kv_cache_block_sizes(kv_cache_config, config)
    dcp = config.parallel_config.decode_context_parallel_size
    cached = {
        i: kv_cache_config.kv_cache_groups[i] for i in kv_cache_config.prefix_cacheable_group_ids
    }
    block_tokens = {
        i: kv_cache_utils.resolve_dcp_kv_block_size(group.kv_cache_spec, dcp)
        for i, group in cached.items()
    }
    key_tokens = math.gcd(*block_tokens.values())
    groups = [_describe_group(i, group, block_tokens[i], key_tokens) for i, group in cached.items()]
    if key_tokens % hash_tokens or math.lcm(*block_tokens.values()) != step_tokens:
        raise UnsupportedError(
            f"its blocks of {sorted(block_tokens.values())} tokens do not fit vLLM's hashes of "
            f"{hash_tokens} and its steps of {step_tokens}"
        )
    return Geometry(
        groups=groups,
        key_tokens=key_tokens,
        hashes_per_key=key_tokens // hash_tokens,
        step=step_tokens // key_tokens,
        keys_ahead=-(-_lookahead_tokens(config) // key_tokens),
    )


def replicas(config: Any, kv_cache_config: Any, geometry: Geometry) -> int:
    """How many consecutive ranks hold the very same bytes, as those of an MLA model do."""
    parallel = config.parallel_config
    has_unlike_layers = config.speculative_config or len(kv_cache_config.kv_cache_groups) > 1
    if parallel.pipeline_parallel_size > 1 and has_unlike_layers:
        return 1  # a stage sees only its own layers, and all must agree
    if hasattr(kv_cache_config, "kv_tp_replicas"):
        return int(kv_cache_config.kv_tp_replicas)
    latent = all(isinstance(spec, specs.MLAAttentionSpec) for spec in geometry.layers.values())
    return (
        parallel.tensor_parallel_size
        if latent and parallel.decode_context_parallel_size == 1
        else 1
    )
