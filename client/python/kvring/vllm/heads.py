"""For `share_across_tp`: which KV heads of each layer a rank holds, and where in its tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from vllm.v1 import kv_cache_interface as specs

from kvring.connector import heads
from kvring.vllm.groups import Geometry, UnsupportedError

_PLAIN_QUANTIZATION = {"NONE", "FP8_PER_TENSOR"}


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"share_across_tp is set, but {reason}; remove that setting")


def _is_latent(spec: Any) -> bool:
    """Every rank holds all of it."""
    return isinstance(spec, specs.MLAAttentionSpec) or type(spec).__name__ == "SlidingWindowMLASpec"


def check(config: Any, geometry: Geometry) -> None:
    """Raises UnsupportedError."""
    parallel = config.parallel_config
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name, 1) > 1:
            raise _refusal(f"--{name.replace('_', '-')} spreads KV by token and not by head")
    for name, spec in geometry.layers.items():
        if isinstance(spec, specs.MambaSpec):
            raise _refusal(f"the Mamba state of {name} has no axis of heads")
        if _is_latent(spec):
            continue
        if (mode := spec.kv_quant_mode.name) not in _PLAIN_QUANTIZATION:
            raise _refusal(f"the KV quantization {mode.lower()} packs scales among the heads")
        if getattr(spec, "num_head_slots", None) or getattr(spec, "state_content_bytes", None):
            raise _refusal(f"the attention back end packs {name} so that its heads are not apart")


def _stated_heads(models: Iterable[Any]) -> dict[str, int]:
    """By layer, as the module around it or one of its projections says."""
    stated = {}
    for module in (module for model in models for module in model.modules()):
        family = [module, *module.children()]
        totals = {one.total_num_kv_heads for one in family if hasattr(one, "total_num_kv_heads")}
        for child in module.children() if len(totals) == 1 else ():
            if hasattr(child, "get_attn_backend") and hasattr(child, "layer_name"):
                stated[child.layer_name] = next(iter(totals))
    return stated


class Heads:
    def __init__(self, config: Any, geometry: Geometry, models: Iterable[Any]) -> None:
        parallel = config.parallel_config
        self._config, self._layers = config, geometry.layers
        self._ranks = parallel.tensor_parallel_size
        self._rank = parallel.rank % self._ranks
        self._stated = _stated_heads(models)
        is_latent = any(map(_is_latent, self._layers.values()))
        total = 1 if is_latent else config.model_config.get_total_num_kv_heads()
        self._shards = heads.shard_count(total, parallel.pipeline_parallel_size)

    def shards_of(self, rank: int) -> list[int]:
        stage, within = divmod(rank, self._ranks)
        return [stage * self._shards + n for n in heads.part_of(self._shards, within, self._ranks)]

    def _total(self, name: str) -> int:
        """Ranks count as replicas of each other only if the model says that they are."""
        spec = self._layers[name]
        if _is_latent(spec):
            return 1
        total = int(self._stated.get(name, spec.num_kv_heads * self._ranks))
        if spec.num_kv_heads != len(heads.part_of(total, self._rank, self._ranks)):
            raise _refusal(f"{name} does not spread its {total} KV heads evenly over the ranks")
        if reason := heads.why_not(total, self._shards, self._ranks):
            raise _refusal(f"in {name}, {reason}")
        return total

    def cut(self, name: str, tensor: Any, shard: int) -> tuple[Any, object]:
        """The shard's part of a layer's tensor, and what else decides its bytes.
        Raises UnsupportedError."""
        spec, total = self._layers[name], self._total(name)
        if _is_latent(spec):
            return tensor, total
        if tensor.ndim != 4 or tensor.shape[1] != spec.num_kv_heads:
            raise _refusal(f"{name} has the shape {tuple(tensor.shape)}, with no axis of heads")
        part = heads.heads_in_shard(
            total, shard % self._shards, self._shards, self._rank, self._ranks
        )
        layer = self._config.compilation_config.static_forward_context.get(name)
        scales = [
            getattr(layer, scale).expand(spec.num_kv_heads)[part].tolist()
            for scale in ("_k_scale", "_v_scale")
            if hasattr(layer, scale) and spec.kv_quant_mode.name != "NONE"
        ]
        return tensor[:, part], (total, scales)
