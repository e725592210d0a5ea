"""The scheduler's part in letting routers see the cache. `events` has vLLM's formats."""

from __future__ import annotations

import logging
from typing import Any

import kvring
from kvring.connector import subscribers
from kvring.connector.announcer import Announcer, Sighting
from kvring.connector.descriptions import Passage
from kvring.vllm import callers
from kvring.vllm.events import Passages, Publisher, announced_group
from kvring.vllm.groups import Geometry
from kvring.vllm.settings import Settings
from kvring.vllm.tracked import Tracked

logger = logging.getLogger("vllm.kvring")


class Routing:
    """Without vLLM's KV events and without `store_tokens`, it does nothing."""

    def __init__(self, config: Any, settings: Settings, geometry: Geometry, manager: Any) -> None:
        self._geometry, self._stores_tokens = geometry, settings.store_tokens
        self._publisher: Publisher | None = None
        self._announcer: Announcer | None = None
        is_asked_for = getattr(config.kv_events_config, "enable_kv_cache_events", False)
        # An engine that never loads gains nothing from the host's blocks.
        if not (is_asked_for and settings.kv_events and config.kv_transfer_config.is_kv_consumer):
            return
        if not subscribers.is_known(publisher := callers.event_publisher()):
            logger.warning("kvring: routers are told nothing, since the publisher is not 'zmq'")
            return
        self._publisher = Publisher(publisher, manager, geometry)
        group = announced_group(geometry)
        self._announcer = Announcer(self._publisher, group, settings.announce_rate, logger)

    def follow(self, cache: kvring.Cache | None) -> None:
        if self._announcer:
            self._announcer.follow(cache)

    def saw(self, tracked: Tracked, first: int, end: int) -> None:
        """These keys are stored, or are being saved."""
        if self._announcer and first < end:
            passages = Passages(tracked.request, self._geometry)
            span = passages.span
            at = first // span
            keys = tracked.keys.between(first, end)[span - 1 :: span]
            self._announcer.saw(Sighting(keys, lambda a, b: passages.between(at + a, at + b)))

    def saving(self, tracked: Tracked, first: int, end: int) -> Passage | None:
        """Returns what is to be stored beside these keys' blocks."""
        self.saw(tracked, first, end)
        if not self._stores_tokens:
            return None
        passages = Passages(tracked.request, self._geometry)
        return passages.between(first // passages.span, end // passages.span)

    def prefix_cache_was_reset(self) -> None:
        if self._publisher:
            self._publisher.flush()

    def close(self) -> None:
        if self._announcer:
            self._announcer.close()
