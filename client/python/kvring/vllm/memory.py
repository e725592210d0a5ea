"""vLLM's KV tensors as views that kvring can attach."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass
from typing import Any

import torch

import kvring
from kvring.vllm.coverage.specs import packing
from kvring.vllm.groups import Geometry
from kvring.vllm.messages import BlockLists


@dataclass(frozen=True)
class Memory:
    groups: list[kvring.Group]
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


def _move_to_shared_memory(storage: Any) -> None:
    """Swaps what the storage points to, so every view that the engine holds comes along."""
    shared = torch.frombuffer(kvring.alloc(storage.nbytes()), dtype=torch.uint8)
    shared.untyped_storage().copy_(storage)
    storage._swap_data_ptr_(shared.untyped_storage())


def share_host_tensors(tensors: list[Any]) -> None:
    """CPU tensors are private memory. Where torch cannot move them, they are staged instead."""
    storages = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage()
        for tensor in tensors
        if tensor.device.type == "cpu"
    }
    for storage in storages.values():
        if hasattr(storage, "_swap_data_ptr_"):
            with contextlib.suppress(kvring.Error):
                _move_to_shared_memory(storage)


def _block_view(name: str, tensor: Any, spec: Any, block_count: int) -> Any:
    """One scheduler block for each index of axis 0, which may hold several kernel blocks."""
    expected = block_count * spec.real_page_size_bytes
    if tensor.shape[0] % block_count != 0 or tensor.numel() * tensor.element_size() != expected:
        raise kvring.UsageError(
            f"layer {name} has shape {tuple(tensor.shape)}, which is not {block_count} blocks of "
            f"{spec.real_page_size_bytes} bytes along axis 0"
        )
    return tensor.unflatten(0, (block_count, -1))


def _backend_of(config: Any, name: str) -> str:
    layer = config.compilation_config.static_forward_context.get(name)
    return str(layer.get_attn_backend().get_name()) if layer is not None else "unknown"


def describe(
    config: Any, geometry: Geometry, kv_caches: dict[str, Any], block_count: int
) -> Memory:
    """Raises UsageError for a tensor that is not what its spec says."""
    names = [name for group in geometry.groups for name in group.layers]
    if missing := [name for name in names if name not in kv_caches]:
        raise kvring.UsageError(f"vLLM registered no KV tensor for the layer {missing[0]}")
    layers = {name: number for number, name in enumerate(names)}
    backends = {name: _backend_of(config, name) for name in names}
    groups, block_bytes = [], []
    for group in geometry.groups:
        views = [
            _block_view(name, kv_caches[name], spec, block_count)
            for name, spec in group.layers.items()
        ]
        # These differ between pipeline stages, so they cannot be factors, which all ranks share.
        meaning = [(name, backends[name], packing(spec)) for name, spec in group.layers.items()]
        note = hashlib.sha256(repr(meaning).encode()).hexdigest()[:32]
        groups.append(
            kvring.Group(views, group.span, group.window, [layers[n] for n in group.layers], note)
        )
        block_bytes.append(sum(spec.real_page_size_bytes for spec in group.layers.values()))
    gpus = [kv_caches[name].device for name in names if kv_caches[name].is_cuda]
    side_stream = torch.cuda.Stream(gpus[0]) if gpus else None
    return Memory(groups, layers, block_bytes, set(backends.values()), side_stream)
