"""Every field of vLLM's configuration, by the name of its class.

`factors.py` has the factors that every namespace has. The others are added from these lists, and
only where a field is not at its default, so that ordinary namespaces stay the same across upgrades.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kvring.vllm.coverage import config_without_kv
from kvring.vllm.coverage.config_without_kv import ROUNDING
from kvring.vllm.coverage.rules import (
    Rule,
    Verdict,
    content_or_text,
    harmless,
    rules,
    table,
    unknown_values,
)

# These guess from the tokens alone. Any other method, known or not, may keep KV of its own.
DRAFTERS_WITHOUT_KV = {"ngram", "ngram_gpu", "suffix"}
_FITTED = -1  # as max_model_len: vLLM builds the model for the most, and lowers the number later
_LLAMA4_TUNING_TOKENS = 32768


def _in_factor(factor: str, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(Verdict.NAMESPACE, "it is a factor", factor))


def _adds(factor: str, pick: Callable[[Any], Any], reason: str, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(Verdict.NAMESPACE, reason, factor, pick))


def _splits(reason: str, name: str, *defaults: Any) -> dict[str, Rule]:
    """An empty value is a default too."""

    def pick(holder: Any) -> Any:
        value = getattr(holder, name, None)
        return value if value and value not in defaults else None

    return _adds(name, pick, reason, name)


def _parts(**classes: str) -> dict[str, Rule]:
    return {
        name: Rule(Verdict.HARMLESS, "it has a list of its own", part=part)
        for name, part in classes.items()
    }


def _built_for_length(model: Any) -> Any:
    """Two kinds of model compute otherwise when the engine allows long prompts."""
    text = model.hf_text_config
    is_fitted = getattr(model, "original_max_model_len", None) == _FITTED
    # With a vision tower, Llama 4 notes its choice only in a copy of its configuration.
    if getattr(text, "model_type", None) == "llama4_text" and text is not model.hf_config:
        generation = model.try_get_generation_config() | model.override_generation_config
        by_length = is_fitted or model.max_model_len > _LLAMA4_TUNING_TOKENS
        return {"attn_temperature_tuning": generation.get("attn_temperature_tuning", by_length)}
    if is_fitted and "longrope" in str(getattr(text, "rope_parameters", None)):
        return "the most"  # and not the length that the factor `rope` has
    return None


def _fp8_format(config: Any) -> str | None:
    platform = getattr(sys.modules.get("vllm.platforms"), "current_platform", None)
    is_fp8 = config.cache_config.cache_dtype.startswith("fp8")
    return "fnuz" if is_fp8 and platform and platform.is_fp8_fnuz() else None


def _platform_settings(config: Any) -> Any:
    """vLLM itself reads only the choice of some kernels there."""
    settings = getattr(config, "additional_config", None)
    if not isinstance(settings, dict):
        return settings and settings.compute_hash()
    return {k: v for k, v in settings.items() if not k.startswith(("gdn_", "kda_"))} or None


def _other_worker(parallel: Any) -> str | None:
    name = str(getattr(parallel, "worker_cls", "auto"))
    return None if name == "auto" or name.startswith("vllm.") else name


def _encoder_scales(media: Any) -> str | None:
    path = getattr(media, "mm_encoder_fp8_scale_path", None)
    return content_or_text(path) if path else None


_ENGINE = table(
    _parts(
        model_config="ModelConfig",
        cache_config="CacheConfig",
        parallel_config="ParallelConfig",
        scheduler_config="SchedulerConfig",
        load_config="LoadConfig",
        offload_config="OffloadConfig",
        attention_config="AttentionConfig",
        aux_output_config="AuxOutputConfig",
        engram_config="EngramConfig",
        mamba_config="MambaConfig",
        kernel_config="KernelConfig",
        lora_config="LoRAConfig",
        speculative_config="SpeculativeConfig",
        watermark_config="WatermarkConfig",
        diffusion_config="DiffusionConfig",
        structured_outputs_config="StructuredOutputsConfig",
        observability_config="ObservabilityConfig",
        logging_config="LoggingConfig",
        compilation_config="CompilationConfig",
        profiler_config="ProfilerConfig",
        kv_transfer_config="KVTransferConfig",
        kv_events_config="KVEventsConfig",
        ec_transfer_config="ECTransferConfig",
        ec_manager_config="EncoderCacheManagerConfig",
        reasoning_config="ReasoningConfig",
        weight_transfer_config="WeightTransferConfig",
    ),
    {
        "device_config": Rule(
            Verdict.NAMESPACE,
            "some AMD GPUs read the bits of an fp8 as half of what all others do",
            "fp8_format",
            _fp8_format,
            "DeviceConfig",
        )
    },
    _adds("additional_config", _platform_settings, "it may mean anything", "additional_config"),
    rules(Verdict.WEIGHTS, "it follows from `quantization` and the checkpoint", "quant_config"),
    harmless(ROUNDING, "optimization_level performance_mode"),
    harmless("it is about the process", "instance_id shutdown_timeout"),
)

_MODEL = table(
    _parts(multimodal_config="MultiModalConfig", pooler_config="PoolerConfig"),
    rules(
        Verdict.WEIGHTS,
        "it decides which weights arrive",
        "model model_weights revision seed word_embeddings_untied_by_checkpoint",
    ),
    _in_factor("model_config", "hf_config"),
    _in_factor("rope", "hf_text_config"),
    _in_factor("dtype", "dtype"),
    _in_factor("quantization", "quantization quantization_config"),
    _in_factor("sliding_window_off", "disable_sliding_window"),
    _adds(
        "built_for_length",
        _built_for_length,
        "LongRoPE and Llama 4 depend on it",
        "max_model_len override_generation_config",
    ),
    _splits("other code computes the KV", "model_impl", "auto", "vllm"),
    _splits("other code computes the KV", "model_class_overrides"),
    _splits("other code computes the KV", "code_revision"),
    rules(Verdict.NO_LOAD, "a loaded block has no routed experts", "enable_return_routed_experts"),
    harmless(
        "it decides only what `hf_config` holds",
        "hf_config_path hf_overrides config_format trust_remote_code is_submodel_config",
    ),
    harmless("it changes only what follows the last layer", "runner convert"),
    harmless(
        "it acts before there are tokens, and those are in the key",
        """tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init io_processor_plugin
        renderer_num_workers allowed_local_media_path allowed_media_domains enable_prompt_embeds""",
    ),
    harmless(
        "it steers only sampling and the answer",
        """generation_config logits_processors max_logprobs logprobs_mode return_sampling_mask
        use_fp64_gumbel enable_trace_replay spec_target_max_model_len""",
    ),
    harmless(
        "it is about sleep, whose calls are noticed",
        """enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend
        sleep_mode_offload_cudagraph enable_nccl_comm_suspend enable_cumem_allocator""",
    ),
    harmless(ROUNDING, "enforce_eager disable_cascade_attn"),
    harmless(
        "it is a name or a permission", "served_model_name hf_token allow_deprecated_quantization"
    ),
)

_MEDIA = table(
    _in_factor(
        "multimodal",
        """mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
        mm_encoder_attn_dtype""",
    ),
    _adds("encoder_scales", _encoder_scales, "it quantizes", "mm_encoder_fp8_scale_path"),
    rules(Verdict.KEY, "another algorithm gives other hashes", "mm_hasher_algorithm"),
    rules(Verdict.BYPASS, "without it, media may have no hash", "mm_processor_cache_gb"),
    harmless(
        "it decides which requests are taken, or their tokens",
        """language_model_only limit_per_prompt enable_mm_embeds allow_missing_mm_embeddings
        interleave_mm_strings mm_encoder_only""",
    ),
    harmless(ROUNDING, "mm_device_do_normalize mm_encoder_tp_mode mm_encoder_attn_backend"),
    harmless(
        "it moves or stores data without changing it",
        """mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_tensor_ipc
        mm_ipc_gpu_memory_gb skip_mm_profiling mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin""",
    ),
)

_CACHE = table(
    _in_factor("block_size", "block_size"),
    _in_factor("kv_dtype", "cache_dtype kv_cache_dtype_skip_layers"),
    _in_factor("hash", "prefix_caching_hash_algo"),
    _in_factor("hash_tokens", "prefix_match_unit"),
    _splits("a state is then a checkpoint and the inputs since", "use_replayssm"),
    rules(
        Verdict.GEOMETRY,
        "it shows in the groups or their tensors",
        """kv_cache_layout sliding_window is_attention_free mamba_block_size mamba_cache_dtype
        mamba_ssm_cache_dtype replayssm_buffer_len use_kda_recoverssm swa_bounded_replay
        effective_attention_block_size hash_block_size""",
    ),
    rules(Verdict.BYPASS, "Mamba layers may keep no state to save", "mamba_cache_mode"),
    harmless(
        "it decides only which blocks vLLM keeps",
        """enable_prefix_caching prefix_cache_retention_interval cache_hit_alignment_tokens
        enable_mamba_shared_prefix_checkpoint enable_mamba_fine_grained_prefix_cache
        kv_offloading_size kv_offloading_backend""",
    ),
    harmless(
        "it sizes or pads memory",
        """gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override num_gpu_blocks
        num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency mamba_page_size_padded
        skip_page_size_padded""",
    ),
    harmless("it skips only layers that write no KV", "kv_sharing_fast_prefill"),
    harmless(
        "it notes where a size came from",
        "user_specified_block_size user_specified_mamba_block_size _block_size_resolved",
    ),
)

_PARALLEL = table(
    _parts(eplb_config="EPLBConfig", fault_tolerance_config="FaultToleranceConfig"),
    _in_factor("tp", "tensor_parallel_size"),
    _in_factor("pp", "pipeline_parallel_size"),
    _in_factor("dcp", "decode_context_parallel_size"),
    _in_factor("pcp", "prefill_context_parallel_size"),
    _in_factor("cp_interleave", "cp_kv_cache_interleave_size"),
    _adds("worker_cls", _other_worker, "other code computes the KV", "worker_cls"),
    rules(Verdict.GEOMETRY, "it decides the shard", "rank world_size nnodes node_rank"),
    rules(Verdict.BYPASS, "not every executor works", "distributed_executor_backend"),
    harmless(
        "it decides only `cp_kv_cache_interleave_size`",
        "dcp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size",
    ),
    harmless("its methods are watched as a worker's are", "worker_extension_cls"),
    harmless(
        "it spreads the same computation otherwise, which changes only rounding",
        """is_moe_model enable_hc_sp enable_expert_parallel enable_batch_sharded_sampling
        enable_ep_weight_filter enable_eplb expert_placement_strategy all2all_backend
        disable_custom_all_reduce enable_elastic_ep elastic_ep_max_dp_size enable_dbo ubatch_size
        dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend dcp_q_replicate""",
    ),
    harmless(
        "each data-parallel engine has KV of its own",
        """data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_rank_local
        data_parallel_index data_parallel_master_ip data_parallel_master_port data_parallel_rpc_port
        _data_parallel_master_port_list data_parallel_backend data_parallel_external_lb
        data_parallel_hybrid_lb dp_sync_interval disable_nccl_for_dp_synchronization""",
    ),
    harmless(
        "it is about processes, connections and waiting",
        """max_parallel_loading_workers enable_shm_tensor_arena ray_workers_use_nsight
        ray_runtime_env placement_group master_addr master_port numa_bind numa_bind_nodes
        numa_bind_cpus assigned_physical_gpu_ids distributed_timeout_seconds
        cpu_distributed_timeout_seconds _coord_store_port _api_process_count _api_process_rank
        enable_fault_tolerance sd_worker_cls""",
    ),
)

_SCHEDULER = table(
    _in_factor("hybrid_manager", "disable_hybrid_kv_cache_manager"),
    rules(
        Verdict.BYPASS,
        "some models cannot go on from a prefix, or from the middle of an image",
        "enable_chunked_prefill disable_chunked_mm_input",
    ),
    harmless("it follows from the model", "runner_type is_multimodal_model"),
    harmless(
        "it decides what runs together, which changes only rounding",
        """max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
        long_prefill_token_threshold long_prefill_token_threshold_adaptive max_num_queued_reqs
        max_num_queued_tokens max_num_encoder_input_tokens encoder_cache_size policy scheduler_cls
        scheduler_reserve_full_isl watermark prefill_schedule_interval async_scheduling
        stream_interval""",
    ),
)

_ATTENTION = table(
    rules(
        Verdict.GEOMETRY,
        "it chooses back ends, and each layer's is in its group's description",
        "backend backend_per_kind use_non_causal",
    ),
    _splits("it decides what is quantized", "indexer_kv_dtype", "auto"),
    _splits("it decides what is quantized", "use_prefill_query_quantization"),
    _splits("it decides what is quantized", "disable_flashinfer_q_quantization"),
    rules(Verdict.BYPASS, "part of the KV is in a host pool", "hisparse_config"),
    harmless(
        ROUNDING,
        """minimax_m3_msa_decode_backend flash_attn_version flash_attn_max_num_splits_for_cuda_graph
        tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph use_trtllm_attention
        mla_prefill_backend indexer_sparse_logits sparse_mla_force_mqa
        sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n
        flex_attn_q_block_size flex_attn_kv_block_size""",
    ),
)

_DRAFTER = table(
    _in_factor("drafter", "method"),
    {
        "draft_model_config": Rule(
            Verdict.NAMESPACE, "it is a factor", "drafter", part="ModelConfig"
        )
    },
    _splits("all kinds of fp8 are stored as bytes", "kv_cache_dtype", "auto"),
    _splits("the drafter sees other tokens", "use_heterogeneous_vocab"),
    rules(Verdict.KEY, "it may decide how far ahead a block is named", "num_speculative_tokens"),
    rules(Verdict.WEIGHTS, "it decides which weights arrive", "model revision draft_load_config"),
    rules(
        Verdict.GEOMETRY,
        "it shows in the drafter's layers",
        "attention_backend draft_tensor_parallel_size tensor_parallel_size draft_parallel_config",
    ),
    harmless(
        "it decides only what `draft_model_config` holds",
        "quantization code_revision max_model_len index_share_for_mtp_iteration",
    ),
    harmless("it is the engine's own", "target_model_config target_parallel_config"),
    harmless(ROUNDING, "enforce_eager moe_backend disable_padded_drafter_batch"),
    harmless(
        "it steers only which drafts are made and taken",
        """use_local_argmax_reduction prompt_lookup_max prompt_lookup_min parallel_drafting
        num_speculative_tokens_per_batch_size suffix_decoding_max_tree_depth
        suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
        suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates
        synthetic_acceptance_length enable_adaptive_verification draft_sample_method
        dspark_draft_topk disable_eagle_block_drop""",
    ),
)

FIELDS: dict[str, dict[str, Rule]] = config_without_kv.FIELDS | {
    "VllmConfig": _ENGINE,
    "ModelConfig": _MODEL,
    "MultiModalConfig": _MEDIA,
    "CacheConfig": _CACHE,
    "ParallelConfig": _PARALLEL,
    "SchedulerConfig": _SCHEDULER,
    "AttentionConfig": _ATTENTION,
    "SpeculativeConfig": _DRAFTER,
    "LoRAConfig": table(
        rules(
            Verdict.KEY,
            "it decides an adapter's effect",
            """lora_dtype target_modules enable_tower_connector_lora enable_mixed_moe_lora_format
            enable_moe_shared_loras""",
        ),
        harmless("it gives a request an adapter, which is then in the key", "default_mm_loras"),
        harmless("it sizes memory", "max_lora_rank max_loras max_cpu_loras max_lora_cls_labels"),
        harmless(ROUNDING, "fully_sharded_loras specialize_active_lora"),
    ),
    "LoadConfig": rules(
        Verdict.WEIGHTS,
        "it decides which weights arrive, and how",
        """load_format download_dir safetensors_load_strategy safetensors_prefetch_num_threads
        safetensors_prefetch_block_size model_loader_extra_config device ignore_patterns
        use_tqdm_on_load pt_load_map_location""",
    ),
    "PoolerConfig": table(
        rules(Verdict.NO_LOAD, "all but LAST need earlier hidden states", "seq_pooling_type"),
        harmless(
            "it acts after the last layer, and tasks by token load nothing",
            """task pooling_type tok_pooling_type use_activation enable_flash_late_interaction
            dimensions logit_mean logit_sigma step_tag_id returned_token_ids""",
        ),
        harmless("it cuts a text into requests", "enable_chunked_processing max_embed_len"),
    ),
    "AuxOutputConfig": table(
        rules(Verdict.NO_LOAD, "a loaded block has none", "enable_return_routed_experts"),
        harmless("it sizes memory", "max_bytes"),
    ),
    "DiffusionConfig": harmless(
        "only such a model's prompts are cached", "canvas_length max_denoising_steps"
    ),
    "BaseDummyOptions": harmless("it limits a request's media", "count"),
    "DeviceConfig": harmless(ROUNDING, "device device_type"),
    "HiSparseConfig": rules(
        Verdict.BYPASS, "part of the KV is in a host pool", "device_buffer_size eager_host_mirror"
    ),
    "QuantizationConfigArgs": _in_factor("quantization", "linear moe ignore targets"),
    "QuantSpec": _in_factor("quantization", "weight activation"),
}

_KNOWN = {kind: frozenset(fields) for kind, fields in FIELDS.items()}


def _walk(holder: Any, kind: str, prefix: str = "") -> Iterator[tuple[Any, str, str]]:
    """Yields each part, the name of its list, and what its factors' names begin with."""
    if kind == "SpeculativeConfig":
        if holder.method in DRAFTERS_WITHOUT_KV:
            return
        prefix = "drafter_"
    yield holder, kind, prefix
    for name, rule in FIELDS[kind].items():
        if rule.part and (part := getattr(holder, name, None)) is not None:
            yield from _walk(part, rule.part, prefix)


def added_factors(config: Any) -> dict[str, Any]:
    picked = {
        prefix + rule.factor: rule.pick(holder)
        for holder, kind, prefix in _walk(config, "VllmConfig")
        for rule in FIELDS[kind].values()
        if rule.pick
    }
    return {factor: value for factor, value in picked.items() if value is not None}


def unknown_settings(config: Any) -> dict[str, str]:
    return {
        f"{prefix}{kind}.{name}": value
        for holder, kind, prefix in _walk(config, "VllmConfig")
        if dataclasses.is_dataclass(holder)
        for name, value in unknown_values(holder, _KNOWN[kind]).items()
    }
