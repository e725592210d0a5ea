"""The scheduler's loads: whether a request gets one, and those that are under way."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import kvring
from kvring.connector import clock
from kvring.connector.costs import Costs
from kvring.connector.lookups import Lookups
from kvring.connector.search import Search
from kvring.connector.stats import Recorder
from kvring.vllm import hooks
from kvring.vllm.fairness import Reservations
from kvring.vllm.groups import Geometry
from kvring.vllm.messages import LoadCommand, Report
from kvring.vllm.params import SAVED_TOKENS, transfer_params
from kvring.vllm.saving import block_ids
from kvring.vllm.settings import Settings
from kvring.vllm.tracked import Tracked

_IDLE_WAIT_SECONDS = 0.02  # a request that arrives meanwhile waits for as long
_OVERDUE_SHARE = 0.25  # of the time that a load saves


def _saved_tokens(request: Any) -> int:
    tokens = transfer_params(request).get(SAVED_TOKENS)
    return tokens if isinstance(tokens, int) else 0


@dataclass
class _Load:
    hit: kvring.Hit
    hashes: list[bytes]  # vLLM's, of the whole request
    first: int
    end: int
    is_due_at: float
    matters_until: float  # then it counts as stuck, and nothing waits for it but its own request
    # Within a step, vLLM shares the blocks with other requests before they are filled. These are
    # the load's own, and those that are computed from them.
    step_blocks: set[int] | None
    seconds: float = 0  # on the slowest rank so far


class Loader:
    def __init__(
        self,
        config: Any,
        settings: Settings,
        geometry: Geometry,
        manager: Any,
        costs: Costs,
        recorder: Recorder,
    ) -> None:
        self._settings, self._geometry, self._manager = settings, geometry, manager
        self._costs, self._recorder = costs, recorder
        self._steps_at_once = config.max_concurrent_batches
        self._is_pipeline = config.parallel_config.pipeline_parallel_size > 1
        self._shares_blocks = config.cache_config.enable_prefix_caching
        batch = config.scheduler_config
        places = getattr(batch, "max_num_active_seqs", None) or batch.max_num_seqs
        self._reservations = Reservations(places)
        self._loads: dict[str, _Load] = {}
        self._commands: list[LoadCommand] = []

    # ---- Before a request has blocks ----

    def has_no_room(self, request: Any, running: int) -> bool:
        """Whether it would take the blocks or the place of a request that is ahead of it."""
        free = self._manager.block_pool.get_num_free_blocks()
        return self._reservations.leave_no_room(request, self._blocks_for(request), free, running)

    def pass_over(self, request: Any, slack_seconds: float = math.inf) -> None:
        self._reservations.pass_over(self._blocks_for(request), slack_seconds)

    def _blocks_for(self, request: Any) -> int:
        geometry = self._geometry
        return geometry.blocks_of(request.num_tokens // geometry.key_tokens) + len(geometry.groups)

    def tokens_to_load(self, tracked: Tracked, lookups: Lookups) -> int | None:
        """None means to ask again in the next step."""
        request, key_tokens = tracked.request, self._geometry.key_tokens
        first = tracked.cached_tokens // key_tokens
        end = tracked.loadable_end(first)
        if (load := self._load_to_wait_for(request, first, end, lookups)) is not None:
            self.pass_over(request, max(load.is_due_at - clock.now(), 0))
            return None
        keys = self._keys_to_load(tracked, first, end, lookups)
        if keys is None:
            # Only a lookup that is not weighed can take longer than computing would.
            saving = lookups.saving(first, end) or lookups.blind_timeout
            if clock.now() - tracked.first_asked_at < saving:
                self.pass_over(request, saving / 2)
            return None
        tracked.matched_keys = keys
        if not keys and (slack := self._reservations.ahead_of(request).slack_seconds) < math.inf:
            prefill = self._costs.prefill(tracked.cached_tokens, request.num_tokens)
            if prefill and prefill > slack:
                self.pass_over(request, slack)
                return None
        return keys * key_tokens

    def search_ahead(self, tracked: Tracked) -> Search | None:
        """For a request in the queue. What the engine has itself must not be read."""
        if not (tracked.search or tracked.is_searched) and tracked.may_load:
            first = hooks.cached_tokens(self._manager, tracked.request) // self._geometry.key_tokens
            end = tracked.loadable_end(first)
            tracked.search = self._new_search(tracked, first, end) if first < end else None
        tracked.is_searched = True
        return tracked.search

    def _new_search(self, tracked: Tracked, first: int, end: int) -> Search:
        is_forced = self._settings.always_load or _saved_tokens(tracked.request) > 0
        return Search(tracked.keys.table(first, end), first, end, is_forced)

    def _keys_to_load(self, tracked: Tracked, first: int, end: int, lookups: Lookups) -> int | None:
        if tracked.search and not (first < end and tracked.search.serves(first, end)):
            lookups.drop(tracked.search)
            tracked.search = None
        if first >= end:
            return 0
        search = tracked.search = tracked.search or self._new_search(tracked, first, end)
        keys = lookups.keys_to_load(search, first)
        # The answer of an engine that prefills can overtake its saves.
        if (
            keys is not None
            and first + keys < min(end, _saved_tokens(tracked.request) / self._geometry.key_tokens)
            and lookups.is_connected
            and clock.now() - tracked.first_asked_at < lookups.blind_timeout
        ):
            lookups.drop(search)
            tracked.search, keys = Search(search.table, search.first, end, search.is_forced), None
        return keys

    def _shared_end(self, load: _Load, hashes: list[bytes], end: int) -> int:
        """The keys up to here are the same as the load's. Hashes are chained, so it can bisect."""
        low, high, stride = 0, min(end, load.end), self._geometry.hashes_per_key
        while low < high:
            middle = (low + high + 1) // 2
            is_same = hashes[middle * stride - 1] == load.hashes[middle * stride - 1]
            low, high = (middle, high) if is_same else (low, middle - 1)
        return low

    def _load_to_wait_for(
        self, request: Any, first: int, end: int, lookups: Lookups
    ) -> _Load | None:
        """vLLM's own cache gets a load's blocks when it ends, so one load serves all that share
        them. Those of a load within a step are there already, and may still turn out wrong."""
        hashes, stride = request.block_hashes, self._geometry.hashes_per_key
        for load in self._loads.values() if self._shares_blocks else ():
            if load.step_blocks is not None:
                if self._shared_end(load, hashes, min(first, load.first + 1)) > load.first:
                    return load
                continue
            at = (first + 1) * stride - 1
            if first >= min(end, load.end) or hashes[at] != load.hashes[at]:
                continue
            shared, now = self._shared_end(load, hashes, end), clock.now()
            if shared < load.end and self._geometry.has_window:
                continue  # it brings no window that ends there
            if now < load.matters_until and lookups.gain(first, shared) > load.is_due_at - now:
                return load
        return None

    # ---- Once it has them ----

    def issue(self, tracked: Tracked, tables: Any, tokens: int, lookups: Lookups) -> None:
        search, geometry, request = tracked.search, self._geometry, tracked.request
        assert search is not None
        assert search.hit is not None
        first = tracked.cached_tokens // geometry.key_tokens
        end = first + tokens // geometry.key_tokens
        in_this_step = self._settings.layer_by_layer
        tracked.sources = search.hit.sources
        self._recorder.add_by_tier("hit_tokens", tokens, search.hit.sources)
        blocks = [
            block_ids(tables[group.index][first // group.span : end // group.span])
            for group in geometry.groups
        ]
        self._commands.append(
            LoadCommand(
                request_id=request.request_id,
                token=search.hit.token,
                other_tokens=getattr(search.hit, "tokens", {}),
                first=first - search.first,
                blocks=blocks,
                sources=search.hit.sources,
                adapter=tracked.keys.adapter,
                in_this_step=in_this_step,
            )
        )
        now, wait = clock.now(), lookups.load_seconds(first, end)
        saving = lookups.saving(first, end)
        until = (
            now + wait + (max(wait, _OVERDUE_SHARE * saving) if saving else lookups.blind_timeout)
        )
        step_blocks = {block.block_id for block in tables[0][first:]} if in_this_step else None
        self._loads[request.request_id] = _Load(
            search.hit, request.block_hashes, first, end, now + wait, until, step_blocks
        )
        if not in_this_step:
            blocks_left = self._blocks_for(request) - geometry.blocks_of(end)
            self._reservations.load_began(request, blocks_left, wait, until)

    def take_commands(self, is_busy: bool) -> tuple[list[LoadCommand], float]:
        """And how long the workers may wait for loads, so as to report them a step sooner."""
        self._reservations.end_step()
        commands, self._commands = self._commands, []
        if not self._loads:
            return commands, 0
        if not is_busy:
            now = clock.now()
            matters = any(now < load.matters_until for load in self._loads.values())
            return commands, _IDLE_WAIT_SECONDS if matters else 0
        # The batch waits too, so only for short copies. With asynchronous scheduling a worker is
        # a step ahead of its GPU, and a copy cannot start before the GPU has caught up.
        blocks = sum(len(ids) - ids.count(None) for command in commands for ids in command.blocks)
        step = self._costs.step(is_busy=True)
        is_short = blocks and not self._is_pipeline and self._costs.copy(blocks) < step / 2
        return commands, (self._steps_at_once - 0.5) * step if is_short else 0

    def receive(self, report: Report | None, ended: set[str]) -> None:
        for request_id, seconds in report.load_seconds.items() if report else ():
            if load := self._loads.get(request_id):
                load.seconds = max(load.seconds, seconds)
        for request_id, load in list(self._loads.items()):
            if load.step_blocks is None and request_id not in ended:
                continue
            if load.step_blocks and report and request_id in report.failed_loads:
                self._manager.evict_blocks(load.step_blocks)
            self._costs.loaded(self._geometry.blocks_of(load.end - load.first), load.seconds)
            self._reservations.release(request_id)
            self._loads.pop(request_id).hit.release()

    def request_ended(self, request_id: str) -> None:
        """Its load runs on, and vLLM will not keep the blocks."""
        self._reservations.release(request_id)
        if load := self._loads.get(request_id):
            load.matters_until = 0
