"""Every public method of vLLM's workers, and what it does to the weights or the KV memory."""

from __future__ import annotations

import enum

from kvring.vllm.coverage.rules import table


class Effect(enum.Enum):
    NONE = enum.auto()
    NEW_WEIGHTS = enum.auto()
    SLEEP = enum.auto()  # frees the KV memory, and from level 2 the weights
    DISCARD = enum.auto()  # frees what its tags name
    WAKE_UP = enum.auto()


def _methods(effect: Effect, reason: str, names: str) -> dict[str, tuple[Effect, str]]:
    return dict.fromkeys(names.split(), (effect, reason))


METHODS = table(
    _methods(Effect.SLEEP, "it frees memory", "sleep"),
    _methods(Effect.DISCARD, "it frees memory", "discard"),
    _methods(Effect.WAKE_UP, "it maps memory again", "wake_up"),
    _methods(
        Effect.NEW_WEIGHTS,
        "it writes the weights",
        "reload_weights reset_weights update_weights finish_weight_update",
    ),
    _methods(
        Effect.NEW_WEIGHTS,
        "it takes the layers apart for an update",
        "start_weight_update start_draft_weight_update",
    ),
    _methods(Effect.NEW_WEIGHTS, "it hands the model to any function", "apply_model"),
    _methods(
        Effect.NONE,
        "it runs before the KV tensors are registered, or registers them",
        """init_device load_model determine_available_memory set_kv_cache_layout
        update_max_model_len initialize_from_config""",
    ),
    _methods(
        Effect.NONE,
        "it writes only the blocks that the scheduler gave it, or the null block",
        """execute_model sample_tokens execute_dummy_batch compile_or_warm_up_model
        randomize_dummy_inputs""",
    ),
    _methods(
        Effect.NONE,
        "it only reads",
        """get_kv_cache_spec get_supported_kv_cache_layouts get_cache_block_size_bytes get_model
        get_draft_model get_model_inspection get_supported_tasks get_compilation_match_table
        get_encoder_timing_stats get_kv_connector_handshake_metadata supports_draft_weight_updates
        compute_weight_checksums take_draft_token_ids check_health list_loras vocab_size
        sleep_mode_backend save_sharded_state save_tensorized_model profile annotate_profile
        synchronize_device""",
    ),
    _methods(
        Effect.NONE,
        "an adapter is in its requests' keys, and reading one is noticed",
        "add_lora remove_lora pin_lora",
    ),
    _methods(
        Effect.NONE,
        "it empties another cache",
        "reset_mm_cache reset_encoder_cache release_late_interaction_query_cache",
    ),
    _methods(
        Effect.NONE,
        "it sets up or ends communication",
        """init_weight_transfer_engine shutdown_weight_transfer_engine checkpoint_prepare
        checkpoint_restore handle_ft_command shutdown""",
    ),
    _methods(Effect.NONE, "the model is as it was until a reload", "update_config"),
    _methods(Effect.NONE, "experts move between ranks and compute the same", "elastic_ep_execute"),
)

# Trainers and worker extensions call these past the worker: module, class and method.
WEIGHT_WRITERS = (
    ("vllm.model_executor.models.utils", "AutoWeightsLoader", "load_weights"),
    ("vllm.v1.worker.gpu_model_runner", "GPUModelRunner", "reload_weights"),
    ("vllm.v1.worker.gpu.model_runner", "GPUModelRunner", "reload_weights"),
)

_WEIGHT_WORDS = {"weight", "weights", "param", "params", "parameter", "parameters"}
_READING_VERBS = {"get", "is", "has", "supports", "check", "compute", "list", "report", "save"}


def effect_of(name: str) -> Effect:
    """A method of a newer vLLM or a worker extension is judged by its name. Counting them all as
    new weights would end caching if one of them ran in every step."""
    if name in METHODS:
        return METHODS[name][0]
    words = name.split("_")
    writes = words[0] and words[0] not in _READING_VERBS and _WEIGHT_WORDS.intersection(words)
    return Effect.NEW_WEIGHTS if writes else Effect.NONE
