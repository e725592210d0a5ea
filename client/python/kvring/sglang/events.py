"""The host's blocks as SGLang's KV events, through the scheduler's own publisher.

SGLang has two event formats, whose hashes differ. A description serves both, since the engine that
reads it may have another format than the one that stored it, or none.
"""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import struct
import threading
import time
from typing import Any

import msgspec
from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.events import event_namespace_seed, mm_routing_spans
from sglang.srt.mem_cache.utils import get_event_hash_str, hash_str_to_int64

from kvring.connector.descriptions import Passage
from kvring.connector.router_view import Changes, Run
from kvring.connector.subscribers import Subscribers

_MEDIA = {"ram": kv_events.StorageMedium.CPU, "ssd": kv_events.StorageMedium.DISK}
_TOKEN = "q"  # as in SGLang's keys, where an image's tokens can have 63 bits
_HASH = struct.Struct(">q")


class Passages:
    """The pages of a RadixKey, as SGLang's own events name them. Any thread may use it.

    A description's hash is that of the format "dynamo", and then the default format's. It lacks the
    second where that ignores an `extra_key`, and so would claim the page for every request.
    """

    def __init__(self, key: Any, page: int, lora_name: str | None, hashes: list[str]) -> None:
        """`hashes` are those by which SGLang stores the pages, or may be left empty."""
        self._key, self._page, self._lora_name, self._stored_as = key, page, lora_name, hashes

    @functools.cached_property
    def _hashes(self) -> list[str]:
        key = self._key
        if self._stored_as and key.extra_key is None and key.cache_salt is None:
            return self._stored_as
        return list(get_event_hash_str(key, page_size=self._page))

    def between(self, first: int, end: int) -> Passage:
        key, page = self._key, self._page
        names = {key.extra_key: self._lora_name}
        seeds = [
            event_namespace_seed(key.extra_key, key.cache_salt, is_dynamo, names)
            for is_dynamo in (True, False)
        ]
        if key.extra_key is not None and seeds[1] is None:
            del seeds[1]
        hashes = [
            b"".join(
                _HASH.pack(kv_events.namespaced_block_hash(plain, namespace_seed=seed))
                for seed in seeds
            )
            for plain in map(hash_str_to_int64, self._hashes[max(first - 1, 0) : end])
        ]
        parent = hashes.pop(0) if first else None
        # A page of bigrams ends with the first token of the next.
        starts, length = range(first * page, end * page, page), page + key.is_bigram
        tokens = b"".join(array.array(_TOKEN, key.token_ids[at : at + length]) for at in starts)
        common = key.cache_salt, key.request_cache_salt, self._lora_name
        return Passage(hashes, parent, tokens, common)


class Publisher:
    """Make it before SGLang has published anything."""

    def __init__(self, publisher: Any, page: int, is_dynamo: bool) -> None:
        self._page, self._is_dynamo = page, is_dynamo
        self._subscribers = Subscribers(publisher)
        self._order = threading.Lock()  # between SGLang's batches and the announcer's
        self._publish, publisher.publish = publisher.publish, self._publish_for_sglang

    def _publish_for_sglang(self, batch: Any) -> None:
        has_cleared = any(isinstance(event, kv_events.AllBlocksCleared) for event in batch.events)
        has_stored = any(isinstance(event, kv_events.BlockStored) for event in batch.events)
        with self._order:
            self._publish(batch)
            self._subscribers.engine_published(has_cleared, has_stored)

    def _send(self, events: list[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # SGLang shuts its publisher down first
            self._publish(kv_events.KVEventBatch(time.time(), events))

    def needs_all(self) -> bool:
        return self._subscribers.need_all(self._send, kv_events.AllBlocksCleared)

    def publish(self, changes: Changes) -> None:
        stored = [self._stored(run) for run in changes.stored]
        events = [*self._removed(changes.repeated), *stored, *self._removed(changes.removed)]
        events = [event for event in events if event.block_hashes]
        with self._order:
            # Routers that were cleared would miss the parents, and are about to be told all.
            if events and not self._subscribers.were_cleared:
                self._send(events)

    def _in_format(self, hashes: list[bytes]) -> list[int]:
        at = 0 if self._is_dynamo else _HASH.size
        return [_HASH.unpack_from(both, at)[0] for both in hashes if len(both) > at]

    def _stored(self, run: Run) -> Any:
        first, token_ids = run.blocks[0], list[Any]()
        for block in run.blocks:
            tokens = array.array(_TOKEN, block.tokens).tolist()
            token_ids += tokens if len(tokens) == self._page else itertools.pairwise(tokens)
        salt, request_salt, lora_name = first.common
        event = kv_events.BlockStored(
            block_hashes=self._in_format([block.hash for block in run.blocks]),
            parent_block_hash=next(iter(self._in_format([first.parent_hash or b""])), None),
            token_ids=token_ids,
            block_size=self._page,
            lora_id=None,
            medium=_MEDIA[run.tier],
            cache_salt=salt,
            lora_name=lora_name,
        )
        if self._is_dynamo:
            event.request_cache_salt = msgspec.UNSET if request_salt == salt else request_salt
            event.mm_routing_spans = mm_routing_spans(token_ids, self._page, len(run.blocks))
        return event

    def _removed(self, hashes: dict[str, list[bytes]]) -> list[Any]:
        return [
            kv_events.BlockRemoved(self._in_format(listed), _MEDIA[tier])
            for tier, listed in hashes.items()
        ]

    def close(self) -> None:
        self._subscribers.close()
