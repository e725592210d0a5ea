"""SGLang's interface. It loads only in `prefetch` mode, the one that recomputes after a failure."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

import kvring
from kvring.connector.search import Search
from kvring.sglang import identity
from kvring.sglang.copies import Copier, Copy
from kvring.sglang.engine import Engine
from kvring.sglang.keys import Keys, packed
from kvring.sglang.queue import Queue
from kvring.sglang.saves import Saves
from kvring.sglang.searches import Finding, Loading, QueueLookups, Searching
from kvring.sglang.settings import Settings, UnsupportedError, logger


class KvringLinker(UnifiedCacheLinker):
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    layer_done_counter = None  # no layer waits, so a forward pass and its CUDA graph are unchanged

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: dict[str, Any],
        forward_stream: Any = None,
    ) -> None:
        self._settings = Settings.read(extra_config)
        self.forward_stream = forward_stream
        self.pools: dict[Any, Any] = {}
        self._is_on = False
        ensure_native_hash()  # or SGLang would compile it, and might fail, under its first request
        try:
            engine = self._engine = Engine.of_caller(server_args, params, self._settings)
        except UnsupportedError as error:
            if identity.world()[0] == 0:
                logger.warning("kvring: caching is off for this engine: %s", error)
            return
        self._memory = engine.namespace.memory
        # Mamba's is left out, since SGLang would prepare it for loads by layer.
        self.pools = {PoolName(it.name): it for it in self._memory.tables if it.name != "mamba"}
        self._recorder = engine.reporter.recorder
        self._keys = Keys(params.page_size, params.is_eagle, engine.trusts_media_hashes)
        self._copier = Copier(self._memory, self.record_transfer_ready)
        self.saves = Saves(engine.tree, self._keys, self._copier, engine.routing, self._recorder)
        self.queue = Queue(engine.scheduler, engine.tree, self._look_again)
        self._lookups: QueueLookups | None = None
        self._new_loads: list[Loading] = []
        self._has_agreed_on_a_load = False
        self._attaches_of_empty_tree = 1
        self._closings_seen = -1
        self._is_on, engine.linker = True, self

    @property
    def prefetch_async_lookup(self) -> bool:
        return True

    @prefetch_async_lookup.setter
    def prefetch_async_lookup(self, value: bool) -> None:
        if not value:
            raise ValueError("kvring: prefetch_async_lookup must be true, or left out")

    def _attached(self) -> QueueLookups | None:
        """After new weights or released memory, it attaches again."""
        engine = self._engine
        cache = engine.namespace.cache
        if cache is None and not engine.is_memory_released:
            try:
                cache = engine.namespace.attach()
                self._attaches_of_empty_tree = 1 if engine.tree.evictable_size() == 0 else 0
            except kvring.Error as error:
                logger.warning("kvring: serving without the cache for now: %s", error)
        if cache is None:
            self._lookups = None
        elif self._lookups is None or self._lookups.cache is not cache:
            self._lookups = QueueLookups(
                cache, self._settings, self._memory, engine.costs, self._recorder, logger
            )
        return self._lookups

    # ---- What `engine` adds to the interface ----

    def arrives(self, request: Any, adapter: str | None) -> None:
        lookups = self._attached()
        self._keys.track(request, adapter, lookups.cache.status().era if lookups else 0)

    def step(self, check_events: Callable[[], None]) -> None:
        namespace = self._engine.namespace
        # Without waiting for a request, since routers send none until they hear of the blocks.
        if self._closings_seen != namespace.closings and not self._engine.is_memory_released:
            self._closings_seen = namespace.closings
            self._attached()
        lookups = self._lookups if namespace.cache else None
        if lookups:
            lookups.is_busy = self._engine.is_busy
        if self._engine.tree.linker.pending_offloads and self.queue.is_short_of_room():
            self.saves.cancel_overdue()
        self.queue.look_for_due_requests()
        check_events()
        if self._has_agreed_on_a_load:
            for load in self._new_loads:
                load.wait_briefly()
            self._new_loads, self._has_agreed_on_a_load = [], False
            self._engine.tree.linker.check_prefetch_events()
        if lookups and lookups.cache is namespace.cache:
            self.queue.read_ahead(lookups)
            lookups.end_step()
        self._engine.reporter.report()

    def _look_again(self, request: Any) -> None:
        prefetch = functools.partial(self._engine.tree.linker.prefetch, request)
        self._engine.on_behalf_of(request, prefetch)

    def end_operations(self) -> None:
        """A request whose lookup or load is cut short looks again at its turn."""
        self.saves.drain()
        wrapper = self._engine.tree.linker
        for handle, state in list(wrapper.prefetches.items()):
            if not state.discard:
                self.queue.defer(state.req, None, state.hashes[0])
            wrapper.release_request(handle)
            if state.load_future:
                state.load_future.drain()

    # ---- Lookups and loads ----

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Future[Any] | None:
        request = self._engine.request if self._is_on else None
        if request is None or not (tracked := self._keys.tracked(request)):
            return None
        hashes, first = transfers[0].keys, request.prefix_len // self._memory.key_tokens
        keys = packed(self._keys.of(request, first, hashes))
        search = Search(keys, first, first + len(hashes), self._settings.always_load)
        has_turn = self.queue.has_turn(len(hashes))
        if has_turn and self.queue.is_searched(hashes[0]):
            self.queue.defer(request, search, hashes[0])
            return None
        lookups = self._attached()
        if lookups is None or (request.lora_id is not None and tracked.adapter is None):
            return None
        return Searching(lookups, Finding(request, search, hashes[0]), has_turn)

    def select_prefetch_path(
        self, result: Any, num_pages: int, prefetch_size: Any, reduce: Any
    ) -> tuple[int, Any]:
        """A rank whose lookup was cancelled or failed has [] for a result, and still takes part."""
        finding = result if isinstance(result, Finding) else None
        votes = [finding.pages, 1, -finding.is_for_later] if finding else [0, 0, 0]
        agreed = torch.tensor(votes, dtype=torch.int)
        reduce(agreed, torch.distributed.ReduceOp.MIN)
        pages, all_answered, is_for_later = agreed.tolist()
        if finding and all_answered and is_for_later:
            self.queue.defer(finding.request, finding.search, finding.first_hash)
        elif finding and finding.pages and not pages:
            finding.search.unpin()
        self._has_agreed_on_a_load |= pages > 0
        return pages, functools.partial(self._load, finding, pages) if finding else None

    def _load(self, finding: Finding, pages: int, transfers: list[Any]) -> Future[bool] | None:
        lookups, search = self._lookups, finding.search
        if lookups is None or search.hit is None:
            return None
        # A window is pinned only where a hit ends.
        is_misplaced = self._memory.has_window and pages < finding.pages
        if is_misplaced and not lookups.pin_shorter(search, pages):
            return None
        cache, hit = lookups.cache, search.hit
        self._engine.routing.saw(finding.request, search.first, search.table[:pages])
        if tracked := self._keys.tracked(finding.request):
            tracked.has_loaded = True
        slots = {str(transfer.name): transfer.device_indices for transfer in transfers}
        copy = Copy(
            self._copier, slots, pages, lambda blocks, on: cache.load(hit, blocks, stream=on)
        )
        costs, page = self._engine.costs, self._memory.key_tokens
        self._new_loads.append(Loading(copy, finding, lookups, costs, self._recorder, page))
        return self._new_loads[-1]

    # ---- Saves ----

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        """Whether it is queued must be the same on all ranks. Its result need not be."""
        request = self._engine.request if self._is_on else None
        if request is None or not (tracked := self._keys.tracked(request)):
            return False  # what has just been loaded comes without a request
        if not transfers or transfers[0].name != PoolName.KV:
            return False
        lookups = self._attached()
        if lookups is None:
            self.saves.skip(counts_as_stored=False)
            return True
        # SGLang offers a node once. A sidecar that has restarted since may lack the prompt's head.
        has_restarted = lookups.cache.status().attaches > self._attaches_of_empty_tree
        cache = lookups.cache if self._engine.namespace.saves_for(tracked.number) else None
        # Nor does it offer what was loaded, which may have been stored without its tokens.
        from_root = has_restarted or (self._settings.store_tokens and tracked.has_loaded)
        self.saves.add(cache, request, self._engine.node, transfers, from_root)
        return True

    def num_completed_offloads(self) -> int:
        return self.saves.collect() if self._is_on else 0

    def pop_completed_offload(self) -> bool:
        return self.saves.take()

    # ---- Ends ----

    def reset(self) -> None:
        if self._is_on:
            self.end_operations()
            self.saves.clear()
            if cache := self._engine.namespace.cache:
                self._attaches_of_empty_tree = max(cache.status().attaches, 1)

    def close(self) -> None:
        if self._is_on:
            if self._engine.tree.linker is not None:
                self.reset()
            self.queue.clear()
            self._engine.namespace.close(retire=self._engine.namespace.is_private)
            self._is_on, self._engine.linker = False, None

    # ---- Loads by layer, and lookups that hold up the scheduler, which are not offered ----

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        return []

    def load(self, rid: str, transfers: list[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return False

    def cancel_queued_load(self, rid: str) -> bool:
        return False
