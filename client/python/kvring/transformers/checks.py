"""What cannot be cached. Each check names what it knows to be safe, and refuses the rest."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from transformers import DynamicCache

_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_KNOWN_INPUTS = {"input_ids", "attention_mask", "position_ids", "cache_position"}
_KNOWN_INPUTS |= {"past_key_values", "use_cache", "return_dict", "logits_to_keep"}
_MAX_ROUNDING = 0.05  # of a tensor's norm


class UncachedError(Exception):
    """Says why `generate` runs without the cache."""


def kv_of(past: Any) -> list[Any]:
    """The tensors of transformers' own cache. Older releases have no `layers`."""
    if hasattr(past, "layers"):
        return [part for layer in past.layers for part in (layer.keys, layer.values)]
    return [part for pair in zip(past.key_cache, past.value_cache, strict=True) for part in pair]


def _check_past(past: Any) -> None:
    if past is None:
        raise UncachedError("the model keeps no past_key_values, or use_cache is off")
    if getattr(past, "offloading", False):
        raise UncachedError("its cache is offloaded")
    kinds = {type(layer).__name__ for layer in getattr(past, "layers", ())} - _PLAIN_LAYERS
    if type(past) is not DynamicCache or kinds:
        kind = type(past).__name__ if type(past) is not DynamicCache else min(kinds)
        raise UncachedError(f"its cache is a {kind}, and only plain dynamic KV can be loaded")


def try_model(model: Any) -> tuple[list[Any], float]:
    """Runs a few tokens. Returns their KV, and the length that cached sequences stay under."""
    if model.config.is_encoder_decoder:
        raise UncachedError("it is an encoder-decoder model")
    if getattr(model, "_is_stateful", False):
        raise UncachedError("the model has a recurrent state beside its KV")
    for tensor in model.parameters():
        if tensor.is_meta:
            raise UncachedError("some weights are offloaded, so they cannot be identified")
        if hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id"):
            raise UncachedError("its weights are split over processes")
    if getattr(model, "_tp_size", None) or getattr(model, "_is_fsdp_managed_module", False):
        raise UncachedError("its weights are split over processes")

    tokens = torch.tensor([[3, 4, 5, 6], [3, 7, 8, 9]], device=model.device)
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            past = getattr(model(input_ids=tokens, use_cache=True), "past_key_values", None)
    finally:
        for module in training:
            module.training = True
    _check_past(past)
    kv = kv_of(past)
    if not all(torch.is_tensor(part) and part.ndim == 4 and part.shape[2] == 4 for part in kv):
        raise UncachedError("its layers do not all keep one key and one value for each token")
    one, other = kv[-1][:, :, 0].float()
    if (one - other).norm() > _MAX_ROUNDING * one.norm():
        raise UncachedError("its tokens attend to later ones, so a prefix has no KV of its own")
    return kv, _length_limit(model.config.get_text_config(), past)


def _length_limit(config: Any, past: Any) -> float:
    """A sliding window drops earlier KV, and some RoPEs change it once a sequence is long."""
    limits = [getattr(layer, "sliding_window", None) for layer in getattr(past, "layers", ())]
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    if re.search("dynamic|longrope|long_factor", rope):
        limits += map(int, re.findall(r"original_max_position_embeddings': (\d+)", rope))
        limits += [getattr(config, "original_max_position_embeddings", None)]
        limits += [config.max_position_embeddings]
    return min(filter(None, limits), default=math.inf)


def check_mode(model: Any) -> None:
    if torch.is_autocast_enabled(model.device.type):
        raise UncachedError("autocast is on; load the model in that dtype instead")
    for module in model.modules():
        if module.training:
            raise UncachedError("the model is in training mode; call model.eval()")
        for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
            if not getattr(hook, "__module__", "").startswith(("transformers.", "kvring.")):
                raise UncachedError(f"a {type(module).__name__} has a hook that may change its KV")


def check_inputs(inputs: dict[str, Any], prompt_length: int, length_limit: float) -> list[int]:
    """Of a call's first forward pass. Returns each row's number of padding tokens."""
    for name, value in inputs.items():
        is_absent = value is None or (isinstance(value, bool | dict) and not value)
        if name not in _KNOWN_INPUTS and not is_absent:
            raise UncachedError(f"it was given {name}")
    past: Any = inputs.get("past_key_values")
    _check_past(past)
    tokens, mask, positions = map(inputs.get, ("input_ids", "attention_mask", "position_ids"))
    if past.get_seq_length() or tokens is None or not 0 < prompt_length <= tokens.shape[1]:
        raise UncachedError("its first step is not the whole prompt, as with prefill_chunk_size")
    if tokens.shape[1] >= length_limit:
        raise UncachedError(
            f"the prompt has {length_limit} tokens or more, where the model's sliding window "
            "ends or its RoPE changes"
        )
    mask = torch.ones_like(tokens) if mask is None else mask
    if not torch.is_tensor(mask) or mask.shape != tokens.shape:
        raise UncachedError("its attention_mask does not have the shape of input_ids")
    pads = (mask == 0).sum(dim=1, keepdim=True)
    counted = torch.arange(tokens.shape[1], device=pads.device) - pads
    if (mask != (counted >= 0)).any():
        raise UncachedError("its attention_mask hides more than padding on the left")
    if positions is None and pads.any():
        raise UncachedError("the batch is padded, and the model takes no position_ids")
    if positions is not None and (positions.ndim != 2 or ((positions != counted) * mask).any()):
        raise UncachedError("its position_ids do not count the tokens from 0")
    return list(pads.flatten().tolist())
