"""The host's blocks as vLLM's KV events, through the scheduler's own publisher."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from kvring.connector.descriptions import Passage, token_ids
from kvring.connector.router_view import Changes, Run
from kvring.connector.subscribers import Subscribers
from kvring.vllm import hooks
from kvring.vllm.groups import Geometry

_MEDIA = {"ram": "CPU", "ssd": "STORAGE"}


def announced_group(geometry: Geometry) -> int:
    """Routers count only full attention."""
    return next((number for number, group in enumerate(geometry.groups) if not group.window), 0)


class Passages:
    """One request's blocks of the announced group, as vLLM's own events name them. That is not by
    their keys, which differ for an adapter or a drafter. Any thread may use it."""

    def __init__(self, request: Any, geometry: Geometry) -> None:
        self._request, self._hashes = request, request.block_hashes
        self.span = geometry.groups[announced_group(geometry)].span
        self._tokens = self.span * geometry.key_tokens
        self._stride = self.span * geometry.hashes_per_key

    def between(self, first: int, end: int) -> Passage:
        request, stride, lora = self._request, self._stride, self._request.lora_request
        return Passage(
            self._hashes[(first + 1) * stride - 1 : end * stride : stride],
            self._hashes[first * stride - 1] if first else None,
            Passage.pack(request.all_token_ids[first * self._tokens : end * self._tokens]),
            lora and (lora.adapter_id, lora.name),
            self._extra_keys(first, end),
        )

    def _extra_keys(self, first: int, end: int) -> list[Any]:
        request, found, item = self._request, [], 0
        if not (request.lora_request or request.mm_features or request.prompt_embeds is not None):
            end = min(end, 1)  # only the first block has the salt
        for block in range(first, end):
            tokens = block * self._tokens, (block + 1) * self._tokens
            keys, item = kv_cache_utils.generate_block_hash_extra_keys(request, *tokens, item)
            found.append(keys)
        return getattr(kv_cache_utils, "to_event_extra_keys", list)(found) or []


class Publisher:
    """Make it before vLLM has published anything."""

    def __init__(self, publisher: Any, manager: Any, geometry: Geometry) -> None:
        self._manager = manager
        group = geometry.groups[announced_group(geometry)]
        self._group, self._block_tokens = group.index, group.span * geometry.key_tokens
        self._subscribers = Subscribers(publisher)
        self._publish = hooks.after_publishing(publisher, self._vllm_published)
        self._send([kv_events.AllBlocksCleared()])

    def _vllm_published(self, events: list[Any]) -> None:
        self._subscribers.engine_published(
            any(isinstance(event, kv_events.AllBlocksCleared) for event in events)
        )

    def _send(self, events: list[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # vLLM shuts its publisher down first
            self._publish(kv_events.KVEventBatch(time.time(), events))

    def flush(self) -> None:
        """vLLM would publish a reset only in its next step. For the scheduler's thread."""
        if events := self._manager.take_events():
            self._send(events)
            self._vllm_published(events)

    def needs_all(self) -> bool:
        return self._subscribers.need_all(self._send, kv_events.AllBlocksCleared)

    def publish(self, changes: Changes) -> None:
        stored = [self._stored(run) for run in changes.stored]
        self._send([*self._removed(changes.repeated), *stored, *self._removed(changes.removed)])

    def _stored(self, run: Run) -> Any:
        convert, first = kv_cache_utils.maybe_convert_block_hash, run.blocks[0]
        lora_id, lora_name = first.common or (None, None)
        kind, window = self._manager.kv_cache_event_metadata[self._group]
        return kv_events.BlockStored(
            block_hashes=[convert(block.hash) for block in run.blocks],
            parent_block_hash=first.parent_hash and convert(first.parent_hash),
            token_ids=token_ids(run.blocks),
            block_size=self._block_tokens,
            lora_id=lora_id,
            medium=_MEDIA[run.tier],
            lora_name=lora_name,
            extra_keys=[block.own for block in run.blocks],
            group_idx=self._group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
        )

    def _removed(self, hashes: dict[str, list[bytes]]) -> list[Any]:
        convert = kv_cache_utils.maybe_convert_block_hash
        return [
            kv_events.BlockRemoved([*map(convert, listed)], _MEDIA[tier], group_idx=self._group)
            for tier, listed in hashes.items()
        ]

    def close(self) -> None:
        self._subscribers.close()
