"""One rank's attachment to its sidecar, through new weights and released memory.

The ranks at one sidecar are the shards of its blocks, so they are evicted together. Ranks with
equal bytes are all the one shard.
"""

from __future__ import annotations

import contextlib

import kvring
from kvring.sglang.identity import Identity
from kvring.sglang.pools import Memory
from kvring.sglang.routing import Routing
from kvring.sglang.settings import Settings

_REATTACH_SECONDS = 0.1  # the library goes on trying by itself


class Namespace:
    def __init__(
        self, identity: Identity, memory: Memory, settings: Settings, routing: Routing
    ) -> None:
        self.identity, self.memory, self._settings = identity, memory, settings
        self._routing = routing
        self.cache: kvring.Cache | None = None
        self._generation = 0  # of the weights
        self._may_hold_stale_kv = False
        self.closings = 0

    def attach(self) -> kvring.Cache:
        identity, is_replicated = self.identity, self.memory.is_replicated
        factors = identity.factors | {"ranks": "any" if is_replicated else str(identity.neighbours)}
        if self._generation:
            factors["new_weights"] = f"{identity.instance} {self._generation}"
        self.cache = kvring.attach(
            self.memory.groups(),
            factors,
            socket=self._settings.socket,
            instance=f"sglang-{identity.instance}-{self.closings}",
            shard=0 if is_replicated else identity.neighbours.index(identity.rank),
            shards=1 if is_replicated else len(identity.neighbours),
            timeout=_REATTACH_SECONDS if self.closings else None,
        )
        self._routing.follow(self.cache)
        return self.cache

    def saves_for(self, request_number: int) -> bool:
        """Ranks with equal bytes take turns."""
        ranks = self.identity.neighbours
        turn = ranks[request_number % len(ranks)]
        return not self.memory.is_replicated or turn == self.identity.rank

    @property
    def is_private(self) -> bool:
        return self.identity.is_private or self._generation > 0

    def close(self, retire: bool = False) -> None:
        """Returns once the sidecar has let go of the memory. All ranks call it equally often."""
        cache, self.cache = self.cache, None
        self._routing.follow(None)
        self.closings += 1
        if cache:
            if retire:
                with contextlib.suppress(kvring.Error):
                    cache.retire()
            cache.close()

    def weights_change(self) -> None:
        self.close(retire=True)
        self._generation += 1
        self._may_hold_stale_kv = True

    def tree_is_emptied(self) -> None:
        """Until now, the old weights' KV may have been saved from SGLang's own cache."""
        if self._may_hold_stale_kv:
            self.weights_change()
            self._may_hold_stale_kv = False
