"""Asks vLLM to keep each block's layers side by side, so that a GPU copies a block in one piece."""

from __future__ import annotations

import logging
from typing import Any

from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs

from kvring.vllm import callers
from kvring.vllm.settings import Settings

logger = logging.getLogger("vllm.kvring")

# The order within a layer's block stays the back end's choice. So its kernels run as before, and
# the stored bytes and the namespace are the same either way.
_BLOCK_MAJOR = {"LBNHC": "BLNHC", "LBHNC": "BLHNC"}
_HEAD_MAJOR = "LBHNC"
# Every GPU back end takes these whole. It may split others into smaller kernel blocks, and vLLM
# refuses to start if those are not side by side.
_UNSPLIT_BLOCK_TOKENS = {16, 32, 64}


def _is_alone(config: Any) -> bool:
    transfer = config.kv_transfer_config
    return callers.outermost_transfer_config(transfer) is transfer


def _why_not(settings: Settings, config: Any, layers: Any) -> str | None:
    if not _is_alone(config):
        return "the other connectors in the MultiConnector may not expect it"
    if any(not isinstance(spec, specs.AttentionSpec) for spec in layers):
        return "the model has Mamba state"
    if len({spec.page_size_bytes for spec in layers}) > 1:
        return "vLLM would group layers of unlike sizes in another way"
    if settings.block_major:
        return None
    if settings.layer_by_layer:
        return "layer_by_layer copies each layer by itself anyway"
    if any(isinstance(spec, specs.MLAAttentionSpec) for spec in layers):
        return 'for MLA it takes the setting "block_major": true'
    if not {spec.block_size for spec in layers} <= _UNSPLIT_BLOCK_TOKENS:
        return 'the back end may split blocks of this size; if it does not, set "block_major": true'
    return None


def wanted_layout(config: Any) -> str | None:
    """None leaves the choice to vLLM."""
    settings = Settings.read(config.kv_transfer_config.kv_connector_extra_config)
    candidates = callers.supported_layouts()
    if settings.block_major is False or not current_platform.is_cuda() or candidates is None:
        return None
    supported, layers = candidates
    if not layers or supported[0].startswith("B"):
        return None
    # A head is copied by itself then, so its tokens should lie side by side.
    by_head = _HEAD_MAJOR if settings.share_across_tp and _HEAD_MAJOR in supported else None
    wanted = _BLOCK_MAJOR.get(by_head or supported[0])
    reason = _why_not(settings, config, layers)
    if reason is None and wanted not in supported:
        reason = "the attention back end has none"
    if reason:
        logger.info("kvring: no block-major KV layout is asked for, since %s", reason)
    return (by_head if _is_alone(config) else None) if reason else wanted
