"""vLLM's KV tensors as views that kvring can attach."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import kvring
from kvring.vllm.coverage.specs import packing
from kvring.vllm.groups import CachedGroup, Geometry
from kvring.vllm.messages import BlockLists


@dataclass(frozen=True)
class Memory:
    shards: dict[int, list[kvring.Group]]
    layers: dict[str, int]  # the number that `Load.wait_layers` knows each by
    block_bytes: list[int]  # of each group
    backends: set[str]
    side_stream: Any  # None for host memory

    def stream_at_this_point(self) -> Any:
        """A stream that waits for the engine's work so far, and for none that comes later."""
        if self.side_stream is not None:
            self.side_stream.wait_stream(torch.cuda.current_stream(self.side_stream.device))
        return self.side_stream

    def bytes_of(self, blocks: BlockLists) -> int:
        pairs = zip(self.block_bytes, blocks, strict=True)
        return sum(size * (len(listed) - listed.count(None)) for size, listed in pairs)


def _check_size(name: str, tensor: Any, spec: Any, block_count: int) -> None:
    expected = block_count * spec.real_page_size_bytes
    if tensor.shape[0] % block_count != 0 or tensor.numel() * tensor.element_size() != expected:
        raise kvring.UsageError(
            f"layer {name} has shape {tuple(tensor.shape)}, which is not {block_count} blocks of "
            f"{spec.real_page_size_bytes} bytes along axis 0"
        )


def _backend_of(config: Any, name: str) -> str:
    layer = config.compilation_config.static_forward_context.get(name)
    return str(layer.get_attn_backend().get_name()) if layer is not None else "unknown"


def whole(name: str, tensor: Any, shard: int) -> tuple[Any, object]:
    return tensor, None


def describe(
    config: Any,
    geometry: Geometry,
    kv_caches: dict[str, Any],
    block_count: int,
    shards: Sequence[int],
    cut: Callable[[str, Any, int], tuple[Any, object]] = whole,
) -> Memory:
    """`cut` gives a shard's part of a layer's tensor, and whatever more decides that part's bytes.
    Raises UsageError for a tensor that is not what its spec says."""
    specs = geometry.layers
    if missing := [name for name in specs if name not in kv_caches]:
        raise kvring.UsageError(f"vLLM registered no KV tensor for the layer {missing[0]}")
    for name, spec in specs.items():
        _check_size(name, kv_caches[name], spec, block_count)
    layers = {name: number for number, name in enumerate(specs)}
    backends = {name: _backend_of(config, name) for name in specs}

    def part_of(group: CachedGroup, shard: int) -> kvring.Group:
        parts = [cut(name, kv_caches[name], shard) for name in group.layers]
        # One scheduler block for each index of axis 0, which may hold several kernel blocks.
        views = [tensor.unflatten(0, (block_count, -1)) for tensor, _ in parts]
        # These differ between pipeline stages, so they cannot be factors, which all ranks share.
        meaning: list[object] = [(n, backends[n], packing(specs[n])) for n in group.layers]
        meaning += [more for _, more in parts if more is not None]
        note = hashlib.sha256(repr(meaning).encode()).hexdigest()[:32]
        return kvring.Group(
            views, group.span, group.window, [layers[n] for n in group.layers], note
        )

    gpus = [kv_caches[name].device for name in specs if kv_caches[name].is_cuda]
    return Memory(
        {shard: [part_of(group, shard) for group in geometry.groups] for shard in shards},
        layers,
        [sum(spec.real_page_size_bytes for spec in g.layers.values()) for g in geometry.groups],
        set(backends.values()),
        torch.cuda.Stream(gpus[0]) if gpus else None,
    )
