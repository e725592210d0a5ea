"""A rank's part in letting routers see the cache. `events` has SGLang's formats.

Only the rank that has SGLang's publisher announces. Any rank may store the tokens.
"""

from __future__ import annotations

from typing import Any

from sglang.srt.disaggregation.kv_events import uses_dynamo_format
from sglang.srt.mem_cache.radix_cache import RadixKey

import kvring
from kvring.connector import subscribers
from kvring.connector.announcer import Announcer, Sighting
from kvring.sglang.events import Passages, Publisher
from kvring.sglang.settings import Settings, logger

_FULL_ATTENTION = 0  # the group that routers count


class Routing:
    """Without SGLang's KV events and without `store_tokens`, it does nothing."""

    def __init__(self, scheduler: Any, params: Any, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._page, self._is_bigram = params.page_size, params.is_eagle
        self._announcer: Announcer | None = None

    def start(self, cache: kvring.Cache | None) -> None:
        """Once SGLang has made its publisher, which is after the linker."""
        events = self._scheduler.kv_events_publisher
        if not (events.enable_kv_cache_events and self._settings.kv_events):
            return
        if not subscribers.is_known(events.kv_event_publisher):
            logger.warning("kvring: routers are told nothing, since the publisher is not 'zmq'")
            return
        is_dynamo = uses_dynamo_format(events.kv_events_config)
        outlet = Publisher(events.kv_event_publisher, self._page, is_dynamo)
        self._announcer = Announcer(outlet, _FULL_ATTENTION, self._settings.announce_rate, logger)
        self.follow(cache)

    def follow(self, cache: kvring.Cache | None) -> None:
        if self._announcer:
            self._announcer.follow(cache)

    def _passages(self, request: Any, end: int, hashes: list[str]) -> Passages:
        key = RadixKey.from_req(
            request, request.full_untruncated_fill_ids, is_bigram=self._is_bigram
        )
        name = request.lora_id and self._scheduler.kv_event_lora_names.resolve(key.extra_key)
        return Passages(key[: end * self._page], self._page, name, hashes)  # a slice is a copy

    def saw(self, request: Any, first: int, keys: memoryview) -> None:
        """These keys, from page `first` on, are stored or being saved."""
        if self._announcer:
            passages = self._passages(request, first + len(keys), [])
            listed = [keys[at : at + 1].tobytes() for at in range(len(keys))]
            sighting = Sighting(listed, lambda a, b: passages.between(first + a, first + b))
            self._announcer.saw(sighting)

    def annexes(self, request: Any, first: int, hashes: list[str]) -> list[bytes | None] | None:
        """What is stored beside the pages from `first` on. SGLang's `hashes` begin at page 0."""
        if not self._settings.store_tokens:
            return None
        return self._passages(request, len(hashes), hashes).between(first, len(hashes)).annexes()

    def close(self) -> None:
        if self._announcer:
            self._announcer.close()
