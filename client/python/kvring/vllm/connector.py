"""vLLM's connector interface, passed on to the scheduler's half or to a worker's."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

import kvring
from kvring.connector.heads import Shards
from kvring.connector.host_memory import share_host_tensors
from kvring.connector.stats import Recorder, share_out
from kvring.vllm import (
    callers,
    checks,
    groups,
    heads,
    hooks,
    layout,
    memory,
    placement,
    register,
    stats,
)
from kvring.vllm.adapters import HeldAdapters
from kvring.vllm.identity import identify_engine, models_of
from kvring.vllm.messages import Commands, Report
from kvring.vllm.scheduler import SchedulerSide, say_caching_is_off
from kvring.vllm.settings import Settings
from kvring.vllm.worker import WorkerSide

logger = logging.getLogger("vllm.kvring")

_VLLM_TIERS = {"ram": "host", "ssd": "disk", "peer_ram": "p2p", "peer_ssd": "p2p"}

register()  # MultiConnector's statistics find a connector by its name alone


class KvringConnector(KVConnectorBase_V1, SupportsHMA):
    """Where caching is off it has neither half, and does nothing."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = Settings.read(transfer.kv_connector_extra_config)
        self._instance = f"vllm-{transfer.engine_id}-{vllm_config.instance_id}"
        self._instance += placement.instance_suffix(vllm_config.parallel_config)
        outer = callers.outermost_transfer_config(transfer)
        self._is_alone = outer is transfer
        self._recorder = Recorder()
        self._scheduler: SchedulerSide | None = None
        self._worker: WorkerSide | None = None
        self._geometry: groups.Geometry | None = None
        try:
            self._geometry = groups.describe(vllm_config, kv_cache_config)
        except groups.UnsupportedError as reason:
            if role == KVConnectorRole.SCHEDULER:
                say_caching_is_off(reason)
            return
        if role == KVConnectorRole.SCHEDULER:
            checks.check_failure_policy(transfer, outer)
            self._check_layer_by_layer(self._geometry)
        else:
            self._make_worker(self._geometry)

    def shutdown(self) -> None:
        if side := self._scheduler or self._worker:
            side.close()

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a save that is dropped is only a later miss

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return Settings.read(extra_config).layer_by_layer

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return layout.wanted_layout(vllm_config)

    def _instance_in(self, nonce: str) -> str:
        return f"{self._instance}-{nonce[:8]}" if nonce else self._instance

    # ---- Statistics ----

    def get_kv_connector_stats(self) -> stats.Stats | None:
        data = self._recorder.take()
        return stats.Stats(data) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> stats.Stats:
        return stats.Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> stats.PromMetrics:
        return stats.PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        sources = self._scheduler and self._scheduler.sources_of(request)
        tokens: dict[Any, int] = {}
        for tier, share in share_out(num_external_tokens, sources or kvring.Sources()).items():
            source = CacheHitSource(_VLLM_TIERS[tier])
            tokens[source] = tokens.get(source, 0) + share
        return tokens

    # ---- The scheduler ----

    def _check_layer_by_layer(self, geometry: groups.Geometry) -> None:
        if self._settings.layer_by_layer and (
            reason := checks.why_not_layer_by_layer(
                self._vllm_config, self._kv_cache_config, geometry
            )
        ):
            logger.warning(
                "kvring: loading in the background, since layer_by_layer %s; remove the setting, "
                "which still turns full CUDA graphs off",
                reason,
            )
            self._settings = dataclasses.replace(self._settings, layer_by_layer=False)

    def _attach_scheduler(self, nonce: str) -> kvring.Cache:
        return kvring.attach(socket=self._settings.socket, instance=self._instance_in(nonce))

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        if self._geometry:
            self._scheduler = SchedulerSide(
                self._vllm_config,
                self._settings,
                self._geometry,
                kv_cache_manager,
                self._attach_scheduler,
                self._recorder,
            )

    def on_new_request(self, request: Any) -> None:
        if self._scheduler:
            self._scheduler.arrived(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return (
            self._scheduler.match(request, num_computed_tokens) if self._scheduler else (0, False)
        )

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Commands:
        return self._scheduler.take_commands(scheduler_output) if self._scheduler else Commands()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            report = connector_output.kv_connector_worker_meta
            self._scheduler.receive(report, connector_output.finished_recving)
            if connector_output.invalid_block_ids and self._vllm_config.use_v2_model_runner:
                self._scheduler.other_load_failed()

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, int] | None]:
        return False, self._scheduler.finished(request) if self._scheduler else None

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler and self._scheduler.frees_blocks_soon())

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping while it has saves, lookups or unsent hints."""
        return bool(self._scheduler and self._scheduler.needs_more_steps())

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset()
        return True

    # ---- A worker ----

    def _make_worker(self, geometry: groups.Geometry) -> None:
        parallel = self._vllm_config.parallel_config
        rank = parallel.rank % parallel.world_size
        stage_ranks = parallel.world_size // parallel.pipeline_parallel_size
        self._is_last_stage = rank >= parallel.world_size - stage_ranks
        worker = callers.worker()
        self._identity = identify_engine(self._vllm_config, self._settings, worker, self._instance)
        replicas = groups.replicas(self._vllm_config, self._kv_cache_config, geometry)
        self._heads = None
        if self._settings.share_across_tp:
            self._heads = heads.Heads(self._vllm_config, geometry, models_of(worker))
        self._placement = placement.Placement.of(
            parallel,
            placement.ranks_on_this_host(self._vllm_config),
            self._heads.shards_of if self._heads else lambda other: [other // replicas],
        )
        adapters = HeldAdapters(
            getattr(getattr(worker, "model_runner", None), "lora_manager", None),
            # Each rank then reads only its own experts, and some ranks are another engine's.
            not (parallel.enable_expert_parallel and parallel.data_parallel_size > 1),
        )
        self._worker = WorkerSide(
            self._attach_worker, self._attach_scheduler, self._placement, adapters, self._recorder
        )
        hooks.listen(self._worker)

    def _attach_worker(self, described: memory.Memory, nonce: str) -> Shards:
        factors = self._identity.factors(described.backends) | self._placement.factors()
        factors |= {"nonce": nonce} if nonce else {}
        on_host = self._placement.host_shards

        def attach(shard: int, timeout: float | None) -> kvring.Cache:
            return kvring.attach(
                described.shards[shard],
                factors,
                socket=self._settings.socket,
                instance=self._instance_in(nonce),
                shard=on_host.index(shard),
                shards=len(on_host),
                timeout=timeout,
            )

        return Shards(self._placement.own_shards, attach)

    def _describe(self, geometry: groups.Geometry, kv_caches: dict[str, Any]) -> memory.Memory:
        if self._heads:
            heads.check(self._vllm_config, geometry)
        return memory.describe(
            self._vllm_config,
            geometry,
            kv_caches,
            self._kv_cache_config.num_blocks,
            self._placement.own_shards,
            self._heads.cut if self._heads else memory.whole,
        )

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._worker and (geometry := self._geometry):
            if self._is_alone:  # another connector may have noted their addresses
                share_host_tensors(kv_caches.values())
            self._worker.register(lambda: self._describe(geometry, kv_caches))

    def bind_connector_metadata(self, connector_metadata: Commands) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker:
            self._worker.wait_for_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, *args: Any, **kwargs: Any) -> None:
        """Whole blocks are saved after the forward pass."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """With a drafter, vLLM may call wait_for_save() after this, and only on the last stage.
        Version 0.30 never calls it in a step with no forward pass."""
        if self._worker is None:
            return KVConnectorTransferResults()
        self._worker.finish_step_loads()
        if not (self._is_last_stage and self._get_connector_metadata().has_forward_pass):
            self._worker.start_saves()
        self._worker.end_step()
        self._worker.collect_saves()
        ended, failed = self._worker.take_ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks() if self._worker else set()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report() if self._worker else None
