"""Everything that decides a block's bytes is in its namespace or in its key."""

from __future__ import annotations

import hashlib
from array import array
from typing import Any

import torch
import transformers

from kvring.connector import digest, weights
from kvring.connector.factors import factor_text

BLOCK_TOKENS = 32
KEY_BYTES = hashlib.sha256().digest_size

_SAMPLES_A_TENSOR = 16
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def factors_of(model: Any, weights_id: str | None) -> dict[str, str]:
    """The namespace. kvring adds the shapes and types of the attached tensors by itself."""
    # No checkpoint holds RoPE's frequencies, but `model.to(dtype)` rounds them.
    derived = [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
    ]
    factors = {
        "engine": f"transformers {transformers.__version__}",
        "model": weights_id or weights.identity_of([weights.digest_model(model)]).value,
        "kvring.name": model.name_or_path or type(model).__name__,
        "class": type(model).__name__,
        "config": factor_text(model.config),
        "attention": str(model.config._attn_implementation),
        "derived_buffers": digest.digest_of(digest.digest_each(derived)),
    }
    if weights_id:  # a merged adapter leaves no layer of its own, and may keep its base's name
        samples = _samples_of(_stored_tensors(model))
        factors["samples"] = digest.digest_of(digest.digest_each(samples))
    if weights_id and (layers := tuple(f"{path}." for path in _adapted_layers(model))):
        factors["adapters"] = weights.digest_model(model, lambda name: _is_trained(name, layers))
    return factors


def _stored_tensors(model: Any) -> list[Any]:
    return [tensor for module in model.modules() for _, tensor in weights.stored_tensors(module)]


def _samples_of(tensors: list[Any]) -> list[Any]:
    """A few values of each plain tensor."""
    return [
        tensor.data.view(-1)[:: tensor.numel() // _SAMPLES_A_TENSOR | 1]
        for tensor in tensors
        if type(tensor.data) is torch.Tensor and tensor.is_contiguous()
    ]


def _adapted_layers(model: Any) -> dict[str, Any]:
    """PEFT's, by their paths."""
    return {path: one for path, one in model.named_modules() if "_active_adapter" in vars(one)}


def _is_trained(name: str, layers: tuple[str, ...]) -> bool:
    """Whether an adapter may have brought this tensor. Some replace the base model's biases."""
    is_base = ".base_layer." in name or ".original_module." in name
    return name.endswith(".bias") or (name.startswith(layers) and not is_base)


def fingerprint_of(model: Any) -> list[Any]:
    """Shows that the factors are out of date, and is cheap enough for every call.

    torch counts the writes to a tensor, but not those through `.data`. So a few of its values are
    read too.
    """
    marks: list[Any] = [factor_text(model.config), model.config._attn_implementation]
    marks.append({buffer.dtype for buffer in model.buffers()})  # RoPE replaces its own
    tensors = _stored_tensors(model)
    for tensor in tensors:
        marks.append((tensor.data_ptr(), tensor.shape, tensor.is_inference() or tensor._version))
    samples: dict[Any, list[Any]] = {}
    for sample in _samples_of(tensors):
        samples.setdefault((sample.device, sample.dtype), []).append(sample)
    return marks + [
        (kind, torch.cat(parts).view(torch.uint8).cpu().numpy().tobytes())
        for kind, parts in samples.items()
    ]


def root_key(model: Any, salt: str | None) -> bytes:
    """Where a call's chain of keys begins: what may differ between calls to the same weights."""
    adapters = [
        [vars(module).get(name) for name in _ADAPTER_STATE]
        for module in _adapted_layers(model).values()
    ]
    return hashlib.sha256(repr((salt, adapters)).encode()).digest()


def block_keys(root: bytes, tokens: list[int]) -> list[bytes]:
    """One for each whole block.

    Each key hashes the one before it, because a token's KV depends on all earlier tokens. A hash
    of the block's own tokens would find that passage's KV from another prompt, which is wrong.
    """
    keys = [root]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block = array("q", tokens[end - BLOCK_TOKENS : end])
        keys.append(hashlib.sha256(keys[-1] + block.tobytes()).digest())
    return keys[1:]
