"""The parts of vLLM's configuration in which no field changes KV, or only by rounding."""

from __future__ import annotations

from kvring.vllm.coverage.rules import Rule, harmless

ROUNDING = "it chooses among ways to compute the same thing, which differ only in rounding"
_WATCHES = "it only watches the engine"
_SAMPLES = "it steers only which tokens are sampled, and those are in the key"
_MOVES = "it moves or stores data without changing it"

FIELDS: dict[str, dict[str, Rule]] = {
    "CompilationConfig": harmless(
        ROUNDING,
        """mode debug_dump_path cache_dir compile_cache_save_format backend custom_ops
        ir_enable_torch_wrap splitting_ops compile_mm_encoder cudagraph_mm_encoder
        encoder_cudagraph_token_budgets encoder_cudagraph_max_vision_items_per_batch
        encoder_cudagraph_max_frames_per_batch cudagraph_decoder_replay
        decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold compile_sizes
        compile_ranges_endpoints inductor_compile_config inductor_passes cudagraph_mode
        cudagraph_num_of_warmups cudagraph_capture_sizes cudagraph_copy_inputs
        cudagraph_specialize_lora use_inductor_graph_partition pass_config
        max_cudagraph_capture_size dynamic_shapes_config local_cache_dir fast_moe_cold_start
        enabled_custom_ops disabled_custom_ops traced_files compilation_time
        encoder_compilation_time static_forward_context static_all_moe_layers""",
    ),
    "PassConfig": harmless(
        ROUNDING,
        """fuse_norm_quant fuse_act_quant fuse_attn_quant eliminate_noops fuse_allreduce_rms
        enable_qk_norm_rope_fusion fuse_rope_kvcache_cat_mla fuse_act_padding
        fuse_mla_dual_rms_norm fuse_rope_kvcache fuse_qk_norm_rope_kvcache
        rope_kvcache_fusion_max_token_num fi_allreduce_fusion_max_size_mb enable_sp fuse_gemm_comms
        sp_min_token_num""",
    ),
    "DynamicShapesConfig": harmless(
        ROUNDING,
        "type evaluate_guards assume_32_bit_indexing",
    ),
    "KernelConfig": harmless(
        ROUNDING,
        """ir_op_priority enable_flashinfer_autotune enable_rocm_segmented_attn_autotune
        enable_cutedsl_warmup enable_jit_warmup moe_backend sparse_indexer_topk_backend
        linear_backend linear_backend_per_quant""",
    ),
    "IrOpPriorityConfig": harmless(
        ROUNDING,
        "rms_norm fused_add_rms_norm gelu_and_mul_sparse",
    ),
    "MambaConfig": harmless(
        ROUNDING,
        "backend enable_stochastic_rounding stochastic_rounding_philox_rounds ssu_algorithm",
    ),
    "ObservabilityConfig": harmless(
        _WATCHES,
        """show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
        per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample
        custom_histogram_buckets cudagraph_metrics enable_layerwise_nvtx_tracing enable_mfu_metrics
        enable_mm_processor_stats enable_logging_iteration_details jit_monitor_mode
        jit_monitor_verbose""",
    ),
    "LoggingConfig": harmless(
        _WATCHES,
        "log_level formatter configure_logging pylogging_config_file",
    ),
    "ProfilerConfig": harmless(
        _WATCHES,
        """profiler torch_profiler_dir torch_profiler_activities proton_profiler_dir proton_context
        proton_data proton_backend proton_mode proton_hook proton_output_format
        proton_graph_attribution torch_profiler_with_stack torch_profiler_with_flops
        torch_profiler_use_gzip torch_profiler_dump_cuda_time_total torch_profiler_record_shapes
        torch_profiler_with_memory capture_torch_profiler detailed_trace_annotation ignore_frontend
        delay_iterations max_iterations warmup_iterations active_iterations wait_iterations""",
    ),
    "KVEventsConfig": harmless(
        _WATCHES,
        """enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm
        max_queue_size topic""",
    ),
    "FaultToleranceConfig": harmless(
        _WATCHES,
        "engine_recovery_timeout_sec",
    ),
    "StructuredOutputsConfig": harmless(
        _SAMPLES,
        """backend disable_any_whitespace disable_additional_properties reasoning_parser
        reasoning_parser_plugin enable_in_reasoning""",
    ),
    "ReasoningConfig": harmless(
        _SAMPLES,
        """reasoning_parser reasoning_start_str reasoning_end_str _reasoning_start_token_ids
        _reasoning_end_token_ids _natural_reasoning_end_token_ids _enabled""",
    ),
    "WatermarkConfig": harmless(
        _SAMPLES,
        """key algorithm alpha context_width deduplicate_contexts deduplicate_contexts_max_history
        prf allow_target_only_watermarking""",
    ),
    "KVTransferConfig": harmless(
        _MOVES,
        """kv_connector engine_id kv_buffer_device kv_role kv_port kv_connector_extra_config
        kv_connector_module_path enable_permute_local_kv kv_load_failure_policy kv_buffer_size
        kv_rank kv_parallel_size kv_ip""",
    ),
    "ECTransferConfig": harmless(
        _MOVES,
        """ec_connector engine_id ec_buffer_device ec_buffer_size ec_role ec_ip ec_port
        ec_connector_extra_config ec_connector_module_path mm_encoder_output_widths ec_rank
        ec_parallel_size""",
    ),
    "EncoderCacheManagerConfig": harmless(
        _MOVES,
        "encoder_cache_manager_cls manager_config",
    ),
    "WeightTransferConfig": harmless(
        _MOVES,
        "backend",
    ),
    "OffloadConfig": harmless(
        _MOVES,
        "offload_backend uva prefetch",
    ),
    "UVAOffloadConfig": harmless(
        _MOVES,
        "cpu_offload_gb cpu_offload_params",
    ),
    "PrefetchOffloadConfig": harmless(
        _MOVES,
        "offload_group_size offload_num_in_group offload_prefetch_step offload_params",
    ),
    "EngramConfig": harmless(
        _MOVES,
        "cpu_offload embedding_across_dp dp_shared_memory use_thp",
    ),
    "EPLBConfig": harmless(
        _MOVES,
        """window_size step_interval num_redundant_experts log_balancedness
        log_balancedness_interval use_async policy communicator enable_migration_batching""",
    ),
}
