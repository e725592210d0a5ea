"""Every field of vLLM's description of its KV cache, and every kind of layer in it."""

from __future__ import annotations

from typing import Any

from kvring.vllm.coverage.rules import Verdict, harmless, rules, say_unknown, table, unknown_values

CACHED_KINDS = rules(
    Verdict.GEOMETRY,
    "a block depends only on the tokens up to its end",
    """FullAttentionSpec MLAAttentionSpec SinkFullAttentionSpec SlidingWindowSpec
    SlidingWindowMLASpec ChunkedLocalAttentionSpec MambaSpec""",
)
OTHER_KINDS = table(
    rules(Verdict.BYPASS, "what it holds depends on where the prompt ended", "RSWASpec"),
    rules(Verdict.BYPASS, "it is an output, and no KV", "HiddenStateCacheSpec"),
    rules(Verdict.BYPASS, "it is not causal", "EncoderOnlyAttentionSpec CrossAttentionSpec"),
    rules(Verdict.BYPASS, "it has a host pool", "HiSparseHotSpec HiSparseResidentSpec"),
    harmless("vLLM rebuilds it after any hit", "CircularBufferSpec KpoolTailSpec"),
    harmless("no layer has it", "KVCacheSpec AttentionSpec UniformTypeKVCacheSpecs"),
)

# Their order is part of every namespace.
_PACKING = "dtype dtypes shapes kv_quant_mode cache_dtype_str tokens_per_state"

SPEC_FIELDS = table(
    rules(Verdict.NAMESPACE, "equal shapes can hold differently packed bytes", _PACKING),
    rules(
        Verdict.GEOMETRY,
        "it shows in a block's shape, its group or its shard",
        """block_size storage_block_size num_kv_heads num_heads num_head_slots head_size head_size_v
        state_content_bytes page_size kv_cache_specs bounded_replay dcp_sharded max_tp_shards
        tp_replicated""",
    ),
    rules(
        Verdict.GEOMETRY,
        "it follows from the model's configuration and the layer's name and back end",
        """sliding_window attention_chunk_size extra_retained_tokens rswa_window sink_len
        model_version cache_role is_index_group_leader mamba_type""",
    ),
    rules(
        Verdict.BYPASS, "its KV may be of no use to a longer prompt", "non_causal mamba_cache_mode"
    ),
    harmless("it pads or aligns blocks", "page_size_padded alignment block_stride_alignment"),
    harmless(
        "it is about working blocks and drafts, which are never saved",
        """num_speculative_blocks num_prefill_checkpoint_blocks prefill_checkpoint_alignment
        blocks_per_request non_causal_multi_token_decode""",
    ),
)

FIELDS = {
    "KVCacheConfig": table(
        rules(
            Verdict.GEOMETRY,
            "it shows in the groups, their tensors or the shards",
            "kv_cache_groups kv_cache_tensors kv_cache_layout kv_tp_replicas",
        ),
        rules(Verdict.KEY, "another size gives other hashes", "hash_block_size"),
        rules(
            Verdict.BYPASS,
            "part of the KV is in a host pool",
            "hisparse_host_num_blocks hisparse_host_block_stride hisparse_shared_host_pool",
        ),
        harmless(
            "it decides only which blocks vLLM keeps",
            "num_blocks prefix_cache_retention_interval cache_hit_alignment_tokens",
        ),
    ),
    "KVCacheGroupSpec": table(
        rules(Verdict.GEOMETRY, "each group's description has it", "layer_names kv_cache_spec"),
        rules(Verdict.BYPASS, "only a host pool sets it", "host_resident enable_kv_transfer role"),
        harmless("with such a drafter, all groups are named by later tokens", "is_eagle_group"),
    ),
    "KVCacheTensor": table(
        harmless(
            "it says where blocks lie, which the tensors show",
            "size layers layer_stride block_stride offset",
        ),
        rules(Verdict.BYPASS, "part of the KV is in a host pool", "host_resident"),
    ),
}

_KNOWN = frozenset(SPEC_FIELDS)


def packing(spec: Any) -> list[str]:
    """What a layer's bytes mean, beyond their shape."""
    kind = type(spec).__name__
    facts = [kind, *(repr(getattr(spec, name, None)) for name in _PACKING.split())]
    for name, value in unknown_values(spec, _KNOWN).items():
        say_unknown(f"{kind}.{name}", "it shares blocks only where that is equal")
        facts.append(f"{name}={value}")
    return facts
