"""The scheduler's half: follows each request, and orders its loads and saves."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kvring
from kvring.vllm import hooks
from kvring.vllm.asking import PROMISE, Asker
from kvring.vllm.coverage.requests import RequestRules
from kvring.vllm.groups import SEVERAL_HOSTS, Geometry
from kvring.vllm.keys import Adapter, Keys, Naming, complete_hashes, describe_lora, hashes_media
from kvring.vllm.messages import LoadOrder, Orders, Report, this_host
from kvring.vllm.saving import Saver, block_ids
from kvring.vllm.settings import Settings
from kvring.vllm.stats import Recorder
from kvring.vllm.tracked import Phase, Tracked

logger = logging.getLogger("vllm.kvring")


def say_caching_is_off(reason: object) -> None:
    logger.warning("kvring: caching is off for this engine: %s", reason)


@dataclass
class _StepLoad:
    """A load within a step. vLLM offers its blocks to other requests before they are filled."""

    hit: kvring.Hit
    hashes: list[bytes]
    first_hash: int
    block_ids: set[int]  # its own, and those that are computed from them


class SchedulerSide:
    def __init__(
        self,
        config: Any,
        settings: Settings,
        geometry: Geometry,
        manager: Any,
        attach: Callable[[str], kvring.Cache],
        recorder: Recorder,
    ) -> None:
        self._settings, self._geometry, self._manager = settings, geometry, manager
        self._attach, self._recorder = attach, recorder
        self._transfer = config.kv_transfer_config
        self._steps_at_once = config.max_concurrent_batches
        self._naming = Naming(
            geometry,
            settings.cache_media and hashes_media(config),
            describe_lora(config),
            RequestRules.of(config, geometry.keys_ahead),
        )
        self._saver = Saver(geometry, manager, config.parallel_config.world_size)
        self._tracked: dict[str, Tracked] = {}
        self._load_orders: list[LoadOrder] = []
        self._loading: dict[str, kvring.Hit] = {}
        self._step_loads: dict[str, _StepLoad] = {}
        # vLLM's own cache knows an adapter by name, and keeps its blocks when the files change.
        self._adapters: dict[str, Adapter] = {}
        self._changed_adapters: set[str] = set()
        self._vllm_has_stale_blocks = False
        self._asker: Asker | None = None
        self._begin_era("")
        hooks.around_prefix_cache_reset(manager, self._reset_prefix_cache)

    # ---- Namespaces ----

    def _begin_era(self, era: str) -> None:
        """Requests that are under way have KV of the last one, so they are followed no further."""
        self.close()
        self._era = era
        try:
            self._asker = Asker(self._attach(era), self._settings.lookup_timeout, self._recorder)
        except kvring.Error as error:
            say_caching_is_off(error)

    def reset(self) -> None:
        if self._asker:
            logger.info("kvring: this engine moves to a fresh namespace")
            self._begin_era(secrets.token_hex(16))

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        """vLLM refuses a reset, and fails a sleep, while any block is held, as a save's are."""
        with self._saver.letting_go():
            succeeded = reset()
        if succeeded and self._vllm_has_stale_blocks:  # they may have been saved since the update
            self._vllm_has_stale_blocks = False
            self.reset()
        return succeeded

    def close(self) -> None:
        """What the workers have been sent ends as usual."""
        self._tracked.clear()
        self._saver.withdraw_orders()
        if self._asker:
            self._asker.cache.close()
        self._asker = None

    # ---- Lookups and loads ----

    def arrived(self, request: Any) -> None:
        complete_hashes(request, self._naming)

    def _track(self, request: Any) -> Tracked:
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.request is not request:
            keys = Keys(request, self._naming)
            may_load = self._transfer.is_kv_consumer and keys.may_load
            tracked = Tracked(request, keys, may_load, self._transfer.is_kv_producer)
            self._tracked[request.request_id] = tracked
            if (
                keys.adapter
                and self._adapters.setdefault(request.lora_request.lora_name, keys.adapter)
                != keys.adapter
            ):
                self._changed_adapters.add(request.lora_request.lora_name)
        return tracked

    def _builds_on_step_load(self, request: Any, local_tokens: int) -> bool:
        last = local_tokens // self._geometry.key_tokens - 1
        return any(
            last >= load.first_hash
            and load.hashes[load.first_hash] == request.block_hashes[load.first_hash]
            for load in self._step_loads.values()
        )

    def match(self, request: Any, local_tokens: int) -> tuple[int | None, bool]:
        if self._asker is None:
            return 0, False
        tracked, key_tokens = self._track(request), self._geometry.key_tokens
        tracked.ask(local_tokens)
        if self._builds_on_step_load(request, local_tokens):
            return None, False
        # One token is always left to compute, since the next is sampled from it.
        first, end = local_tokens // key_tokens, tracked.keys.count_within(request.num_tokens - 1)
        if not tracked.may_load or first >= end:
            tracked.question = None
            return 0, False
        hit_end = self._asker.hit_end(tracked, first, end, key_tokens)
        if hit_end is None:
            return None, False
        tokens = max(hit_end - first, 0) * key_tokens
        return tokens, tokens > 0 and not self._settings.layer_by_layer

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.phase is not Phase.ASKING:
            return
        if tracked.cached_tokens and request.lora_request:
            tracked.may_save &= request.lora_request.lora_name not in self._changed_adapters
        if external_tokens:
            self._order_load(tracked, blocks.blocks, external_tokens)
        tracked.admit(external_tokens, in_background=not self._settings.layer_by_layer)

    def _order_load(self, tracked: Tracked, tables: Any, tokens: int) -> None:
        question, geometry, request = tracked.question, self._geometry, tracked.request
        assert question is not None
        assert question.hit is not None
        first = tracked.cached_tokens // geometry.key_tokens
        end = first + tokens // geometry.key_tokens
        # What the engine had itself may not be in the sidecar. Saving a block again copies nothing.
        tracked.stored = end if question.first == 0 else 0
        tracked.sources = question.hit.sources
        self._recorder.add_by_tier("hit_tokens", tokens, question.hit.sources)
        order = LoadOrder(
            request_id=request.request_id,
            token=question.hit.token,
            first=first - question.first,
            blocks=[
                block_ids(tables[group.index][first // group.span : end // group.span])
                for group in geometry.groups
            ],
            sources=question.hit.sources,
            adapter=tracked.keys.adapter,
            in_this_step=self._settings.layer_by_layer,
        )
        self._load_orders.append(order)
        if order.in_this_step:
            ids = {block.block_id for block in tables[0][first:]}
            self._step_loads[order.request_id] = _StepLoad(
                question.hit, request.block_hashes, first, ids
            )
        else:
            self._loading[order.request_id] = question.hit

    def sources_of(self, request: Any) -> kvring.Sources | None:
        tracked = self._tracked.get(request.request_id)
        return tracked.sources if tracked else None

    # ---- Each step ----

    def take_orders(self, output: Any) -> Orders:
        scheduled = output.num_scheduled_tokens
        for request_id, tokens in scheduled.items():
            if tracked := self._tracked.get(request_id):
                tracked.schedule(self._steps_at_once if output.has_sync_kv_loads else 0)
                if tracked.can_be_saved:
                    self._saver.save_up_to(tracked, tracked.request.num_computed_tokens + tokens)
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            tracked = self._tracked.get(request_id)
            if tracked and tracked.can_be_saved:
                tokens = tracked.request.num_computed_tokens + scheduled.get(request_id, 0)
                self._saver.save_states(tracked, offers, tokens)
        if self._asker:
            self._asker.end_step()
        loads, self._load_orders = self._load_orders, []
        return Orders(self._era, loads, self._saver.take_orders())

    def hear(self, report: Report | None, loaded: set[str] | None) -> None:
        if report:
            self._hear_report(report)
        for load in self._step_loads.values():
            load.hit.release()
        self._step_loads.clear()
        for request_id in loaded or ():
            if (hit := self._loading.pop(request_id, None)) is not None:
                hit.release()
            if tracked := self._tracked.get(request_id):
                tracked.load_ended()

    def _hear_report(self, report: Report) -> None:
        self._saver.hear(report.ended_saves)
        for request_id in report.failed_loads:
            if tracked := self._tracked.get(request_id):
                tracked.load_failed()
            if load := self._step_loads.get(request_id):
                self._manager.evict_blocks(load.block_ids)
        if report.other_adapters:
            self._distrust_adapters(report.other_adapters)
        problems = report.problems | (
            {SEVERAL_HOSTS} if report.hosts and report.hosts != {this_host()} else set()
        )
        if problems and self._asker:
            say_caching_is_off("; ".join(sorted(problems)))
            self.close()
        elif self._era in report.outdated_eras:
            self._vllm_has_stale_blocks = True
            self.reset()

    def _distrust_adapters(self, numbers: set[int]) -> None:
        self._changed_adapters.update(
            name for name, known in self._adapters.items() if known.number in numbers
        )
        for tracked in self._tracked.values():
            if tracked.keys.adapter and tracked.keys.adapter.number in numbers:
                tracked.may_save = False

    def finished(self, request: Any) -> dict[str, int] | None:
        """Returns what an engine that decodes from these blocks should be told."""
        tracked = self._tracked.pop(request.request_id, None)
        if tracked is None or not tracked.may_save or tracked.phase is not Phase.COMPUTING:
            return None
        # Its last step may have accepted drafts, or have run before its tokens were hashed.
        if not (tracked.unproven_steps and request.num_in_flight_tokens):
            settled = request.num_computed_tokens - request.num_in_flight_tokens
            self._saver.save_up_to(tracked, min(settled, request.num_tokens - 1))
        if self._transfer.is_kv_consumer and not (request.kv_transfer_params or {}).get(
            "do_remote_decode"
        ):
            return None
        promised = min(tracked.stored, tracked.keys.count_within(request.num_prompt_tokens - 1))
        return {PROMISE: promised * self._geometry.key_tokens}

    def holds_blocks(self) -> bool:
        return self._saver.holds_blocks()

    def frees_blocks_soon(self) -> bool:
        return self._saver.frees_blocks_soon()
