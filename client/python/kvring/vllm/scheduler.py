"""The scheduler's half: follows each request, and issues its loads and saves."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from typing import Any

import kvring
from kvring.connector.costs import Costs, Step
from kvring.connector.hosts import Hosts
from kvring.connector.lookups import Lookups
from kvring.connector.retention import Arrival, Retention, read_retention
from kvring.connector.search import Search
from kvring.connector.stats import Recorder
from kvring.vllm import hooks
from kvring.vllm.adapters import KnownAdapters
from kvring.vllm.coverage.requests import RequestRules
from kvring.vllm.groups import Geometry
from kvring.vllm.hinting import Hinter
from kvring.vllm.hints import Warnings, discard_unreadable_params, given_params, hints_of
from kvring.vllm.keys import Keys, Naming, complete_hashes, describe_lora, hashes_media
from kvring.vllm.loading import Loader
from kvring.vllm.messages import Commands, Report
from kvring.vllm.params import SAVED_TOKENS, transfer_params
from kvring.vllm.placement import may_span_hosts, this_host
from kvring.vllm.prefetching import Prefetcher
from kvring.vllm.routing import Routing
from kvring.vllm.saving import Saver
from kvring.vllm.settings import Settings
from kvring.vllm.tracked import Phase, Tracked

logger = logging.getLogger("vllm.kvring")


def say_caching_is_off(reason: object) -> None:
    logger.warning("kvring: caching is off for this engine: %s", reason)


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
            config.cache_config.prefix_caching_hash_algo,
            settings.share_across_tp,
        )
        self._costs = Costs(self._steps_at_once)
        self._loader = Loader(config, settings, geometry, manager, self._costs, recorder)
        self._prefetcher = Prefetcher(geometry, len(manager.block_pool.blocks))
        self._routing = Routing(config, settings, geometry, manager)
        self._saver = Saver(geometry, manager, config.parallel_config.world_size, self._routing)
        self._warnings = Warnings()
        self._hinter = Hinter(config, geometry, self._warnings)
        self._adapters = KnownAdapters(config)
        self._tracked: dict[str, Tracked] = {}
        self._arrivals: dict[str, Arrival] = {}
        self._running: set[str] = set()
        self._held_back: Any = None  # the request at which this step's admissions end
        self._steps = 0
        self._vllm_has_stale_blocks = False
        self._parallel = config.parallel_config
        self._other_hosts: set[str] | None = None  # until the workers have said where they are
        self._cache: kvring.Cache | None = None
        self._hosts: Hosts | None = None
        self._lookups: Lookups | None = None
        self._nonce = ""
        self._enter_namespace("")
        hooks.around_prefix_cache_reset(manager, self._reset_prefix_cache)
        hooks.guard_admission(manager, lambda request: request is self._held_back, self._pin)

    # ---- Namespaces ----

    def _enter_namespace(self, nonce: str) -> None:
        """Requests that are under way have KV of the last one, so they are followed no further."""
        self._leave_namespace()
        self._nonce = nonce
        try:
            self._cache = self._attach(nonce)
        except kvring.Error as error:
            say_caching_is_off(error)
            return
        self._routing.follow(self._cache)
        if may_span_hosts(self._parallel):
            own, has_window = this_host(self._parallel), self._geometry.has_window
            self._hosts = Hosts(self._cache, own, self._other_hosts, has_window, logger)
        self._lookups = Lookups(
            self._hosts or self._cache,
            self._settings,
            self._geometry,
            self._costs,
            self._recorder,
            logger,
        )
        self._count_relay_steps()

    def _count_relay_steps(self) -> None:
        if self._hosts and self._lookups:
            self._hosts.others = self._other_hosts
            self._lookups.relay_steps = 0 if self._other_hosts == set() else self._steps_at_once

    def _place_workers(self, hosts: set[tuple[str, int]]) -> set[str]:
        """Returns the problems."""
        own, names = this_host(self._parallel), {name for name, _ in hosts}
        if own not in names:
            return {"no worker runs on the scheduler's host"}
        if sum(ranks for _, ranks in hosts) != self._parallel.world_size:
            return {"its workers run on several hosts, and cannot learn which of them share one"}
        self._other_hosts = names - {own}
        self._count_relay_steps()
        return set()

    def reset(self) -> None:
        if self._cache:
            logger.info("kvring: this engine moves to a fresh namespace")
            self._cache.retire()  # that has no effect while another engine uses it
            self._enter_namespace(secrets.token_hex(16))

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        """vLLM refuses a reset, and fails a sleep, while any block is held, as a save's are."""
        with self._saver.letting_go():
            succeeded = reset()
        self._routing.prefix_cache_was_reset()
        if succeeded and self._vllm_has_stale_blocks:  # they may have been saved since the update
            self._vllm_has_stale_blocks = False
            self.reset()
        return succeeded

    def close(self) -> None:
        self._routing.close()
        self._leave_namespace()

    def _leave_namespace(self) -> None:
        """What the workers have been sent ends as usual."""
        self._tracked.clear()
        self._saver.withdraw_commands()
        self._hinter.clear()
        self._routing.follow(None)
        if self._cache:
            if self._nonce:  # no engine can draw it again
                self._cache.retire()
            self._cache.close()
        self._cache = self._hosts = self._lookups = None

    # ---- Lookups and loads ----

    def arrived(self, request: Any) -> None:
        discard_unreadable_params(request, self._warnings)
        complete_hashes(request, self._naming)
        if self._cache:
            self._arrivals[request.request_id] = Arrival(self._cache.status().era, self._steps + 1)
        if self._transfer.is_kv_consumer:
            self._prefetcher.add(request)

    def _search_ahead(self, request: Any) -> Search | None:
        if request.lora_request and not self._adapters.was_described(request.lora_request):
            return None
        tracked = self._track(request)
        return self._loader.search_ahead(tracked) if tracked else None

    def _track(self, request: Any) -> Tracked | None:
        """None until the workers have said what its adapter is."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.request is not request:
            lora = request.lora_request
            if lora and not self._adapters.is_described(lora):
                return None
            adapter = self._adapters.identify(lora) if lora else None
            keys = Keys(request, self._naming, adapter)
            given = given_params(request, self._warnings)
            hints = hints_of(given, self._warnings)
            may_load = self._transfer.is_kv_consumer and keys.may_load
            arrival = self._arrivals.get(request.request_id, Arrival())
            retention = read_retention(given, request.cache_salt, arrival, logger)
            may_save = self._transfer.is_kv_producer and retention is not None
            tracked = Tracked(request, keys, may_load, may_save, retention or Retention(), hints)
            self._tracked[request.request_id] = tracked
        return tracked

    def _untrack(self, request: Any) -> Tracked | None:
        tracked = self._tracked.pop(request.request_id, None)
        if tracked and tracked.search and self._lookups:
            self._lookups.drop(tracked.search)
        return tracked

    def match(self, request: Any, local_tokens: int) -> tuple[int | None, bool]:
        if (lookups := self._lookups) is None:
            return 0, False
        self._running.discard(request.request_id)
        lookups.is_busy = bool(self._running)
        tracked = self._track(request)
        if tracked:
            tracked.ask(local_tokens)
        if lookups.is_full() or self._loader.has_no_room(request, len(self._running)):
            self._held_back = request
            return 0, False
        if tracked is None:
            self._loader.pass_over(request)
            return None, False
        tokens = self._loader.tokens_to_load(tracked, lookups)
        if tracked.search:
            self._prefetcher.add(request)  # one that was preempted is in the queue again
        return tokens, bool(tokens) and not self._settings.layer_by_layer

    def _pin(self, request_id: str, tokens: int) -> bool:
        """Under MultiConnector the tokens may be another's."""
        tracked, key_tokens = self._tracked.get(request_id), self._geometry.key_tokens
        if not (self._lookups and tracked and tracked.search):
            return True
        if tokens > tracked.matched_keys * key_tokens:
            return True
        end = tracked.cached_tokens // key_tokens + tracked.matched_keys
        return self._lookups.pin(tracked.search, end)

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        self._prefetcher.remove(request, tracked.search if tracked else None)
        if tracked is None or tracked.phase is not Phase.ASKING or self._lookups is None:
            return
        # vLLM keeps its blocks, and the embeddings of media, under the adapter's name.
        if request.lora_request and (tracked.cached_tokens or request.mm_features):
            tracked.may_save &= not self._adapters.has_changed(request.lora_request)
        if external_tokens:
            self._loader.issue(tracked, blocks.blocks, external_tokens, self._lookups)
        if search := tracked.search:
            # What the engine had itself may not be in the sidecar. A second save copies nothing.
            # What was not read is saved too, which is how a declined hit gets back into RAM.
            # A loaded block may lack its token ids, as one from a peer does.
            is_whole = search.first == 0 and not self._settings.store_tokens
            tracked.stored = search.hit_end if is_whole else 0
            self._routing.saw(tracked, search.first, search.first + search.found)
            local_keys = tracked.cached_tokens // self._geometry.key_tokens
            self._lookups.settle(search, local_keys + tracked.matched_keys, bool(external_tokens))
        tracked.admit(external_tokens, in_background=not self._settings.layer_by_layer)
        if not external_tokens or self._settings.layer_by_layer:
            self._running.add(request.request_id)

    def sources_of(self, request: Any) -> kvring.Sources | None:
        tracked = self._tracked.get(request.request_id)
        return tracked.sources if tracked else None

    # ---- Each step ----

    def take_commands(self, output: Any) -> Commands:
        scheduled = output.num_scheduled_tokens
        step = Step(is_typical=not (output.scheduled_encoder_inputs or output.has_sync_kv_loads))
        for request_id, tokens in scheduled.items():
            if (tracked := self._tracked.get(request_id)) is None:
                step.is_typical = False
                continue
            request = tracked.request
            first = request.num_computed_tokens
            if first < max(request.num_prompt_tokens, request.num_tokens - 1):
                step.add_prefill(first, first + tokens)
            else:
                step.decodes = True
            tracked.schedule(self._steps_at_once if output.has_sync_kv_loads else 0)
            if tracked.can_be_saved:
                self._saver.save_up_to(tracked, first + tokens)
            if (
                not (tracked.was_kept or tracked.unproven_steps)
                and first + tokens >= request.num_prompt_tokens
            ):
                self._hinter.keep(tracked)
        for request_id, states in output.kv_connector_block_state.boundary_state_offloads.items():
            tracked = self._tracked.get(request_id)
            if tracked and tracked.can_be_saved:
                tokens = tracked.request.num_computed_tokens + scheduled.get(request_id, 0)
                self._saver.save_states(tracked, states, tokens)
        self._running.difference_update(set(output.preempted_req_ids or ()).difference(scheduled))
        self._held_back = None
        if self._lookups:
            self._lookups.is_busy = bool(scheduled or self._running)
            self._prefetcher.end_step(self._lookups, self._search_ahead)
            self._lookups.end_step()
            self._hinter.send(self._lookups.cache)
        self._steps += 1
        self._costs.step_began(self._steps, step)
        loads, wait_seconds = self._loader.take_commands(is_busy=bool(scheduled or self._running))
        saves, adapters = self._saver.take_commands(), self._adapters.take_questions(self._steps)
        return Commands(
            self._steps,
            self._nonce,
            loads,
            saves,
            adapters,
            wait_seconds,
            bool(scheduled),
            self._hosts.take_questions() if self._hosts else None,
        )

    def receive(self, report: Report | None, loaded: set[str] | None) -> None:
        if report:
            self._receive_report(report)
        self._loader.receive(report, loaded or set())
        for request_id in loaded or ():
            if (tracked := self._tracked.get(request_id)) and tracked.phase is Phase.LOADING:
                tracked.phase = Phase.ADMITTED
                self._running.add(request_id)

    def _receive_report(self, report: Report) -> None:
        self._costs.step_ended(report.step, report.waited_seconds)
        self._saver.receive(report.ended_saves)
        for request_id in report.failed_loads:
            if tracked := self._tracked.get(request_id):
                tracked.load_failed()
        changed = self._adapters.receive(report.step, report.adapters)
        for tracked in list(self._tracked.values()) if changed else ():
            if tracked.keys.adapter and tracked.keys.adapter.request.lora_int_id in changed:
                tracked.may_load = tracked.may_save = False
                if tracked.phase is Phase.NEW:  # it will get the keys of the new bytes
                    self._untrack(tracked.request)
        problems = report.problems | (self._place_workers(report.hosts) if report.hosts else set())
        if self._hosts:
            self._hosts.receive(report.answers)
        if problems and self._lookups:
            say_caching_is_off("; ".join(sorted(problems)))
            self._leave_namespace()
        elif self._nonce in report.outdated_nonces:
            self._vllm_has_stale_blocks = True
            self.reset()

    def other_load_failed(self) -> None:
        """The V2 model runner does not take back a step whose load failed. It computes wrong KV,
        which vLLM's own cache then hands to other requests."""
        if any(tracked.unproven_steps for tracked in self._tracked.values()):
            say_caching_is_off("another connector's load failed within a step")
            self._leave_namespace()

    def finished(self, request: Any) -> dict[str, int] | None:
        """Returns what an engine that decodes from these blocks should be told."""
        self._running.discard(request.request_id)
        self._arrivals.pop(request.request_id, None)
        self._loader.request_ended(request.request_id)
        self._prefetcher.remove(request, None)
        if (tracked := self._untrack(request)) is None:
            return None
        told = self._save_rest(tracked)
        self._hinter.request_ended(tracked)
        return told

    def _save_rest(self, tracked: Tracked) -> dict[str, int] | None:
        request = tracked.request
        if not tracked.may_save or tracked.phase is not Phase.COMPUTING:
            return None
        # Its last step may have accepted drafts, or have run before its tokens were hashed.
        if not (tracked.unproven_steps and request.num_in_flight_tokens):
            settled = request.num_computed_tokens - request.num_in_flight_tokens
            self._saver.save_up_to(tracked, min(settled, request.num_tokens - 1))
        if self._transfer.is_kv_consumer and not transfer_params(request).get("do_remote_decode"):
            return None
        saved = min(tracked.stored, tracked.keys.count_within(request.num_prompt_tokens - 1))
        return {SAVED_TOKENS: saved * self._geometry.key_tokens}

    def needs_more_steps(self) -> bool:
        """Only a step frees the blocks of a save or the pins of a declined hit, or sends a hint."""
        has_lookups = self._lookups is not None and self._lookups.needs_more_steps()
        has_questions = self._hosts is not None and self._hosts.has_questions()
        return (
            has_lookups or has_questions or self._saver.holds_blocks() or self._hinter.has_waiting()
        )

    def frees_blocks_soon(self) -> bool:
        return self._saver.frees_blocks_soon()
