"""What is said at start-up about settings of vLLM's that would hurt."""

from __future__ import annotations

import logging
from typing import Any

from kvring.vllm.groups import Geometry

logger = logging.getLogger("vllm.kvring")

_FIX = 'add "kv_load_failure_policy": "recompute" to'


def check_failure_policy(own: Any, outer: Any) -> None:
    """The scheduler reads the policy after it has made the connector."""
    if outer.kv_load_failure_policy == "recompute" or not own.is_kv_consumer:
        return
    if outer is own:
        own.kv_load_failure_policy = "recompute"
        outcome = f"so 'recompute' is used; {_FIX} --kv-transfer-config"
    else:  # its other connectors may want that
        outcome = (
            f"and is left as it is; {_FIX} the outer MultiConnector's part of --kv-transfer-config"
        )
    logger.warning(
        "kvring: kv_load_failure_policy 'fail' would fail users' requests when the sidecar "
        "stops, %s",
        outcome,
    )


def why_not_layer_by_layer(config: Any, kv_cache_config: Any, geometry: Geometry) -> str | None:
    """A load within a step can fail, and vLLM takes such a step back only in the plainest case."""
    if config.use_v2_model_runner:  # it would go on from the tokens that failed to load
        return "needs the older model runner, VLLM_USE_V2_MODEL_RUNNER=0"
    if config.max_concurrent_batches > 1:
        return "needs --no-async-scheduling and no pipeline parallelism"
    if len(kv_cache_config.kv_cache_groups) > 1 or geometry.groups[0].window:
        return "needs a model with only full attention"
    if kv_cache_config.needs_kv_cache_zeroing:
        return "needs one KV dtype in all layers"
    return None
