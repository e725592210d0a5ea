"""What SGLang does not tell a linker: its scheduler, the request behind a call, and new weights.

SGLang can detach a linker and make another while it runs. What must outlive that is kept here,
once for each scheduler.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.arg_groups.overrides import resolution_result
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE, GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

import kvring
from kvring.connector.costs import Costs, Step
from kvring.sglang import identity
from kvring.sglang.keys import Adapters, has_unhashed_input
from kvring.sglang.namespace import Namespace
from kvring.sglang.reporting import Reporter
from kvring.sglang.routing import Routing
from kvring.sglang.settings import Settings, UnsupportedError, logger

if TYPE_CHECKING:
    from kvring.sglang.linker import KvringLinker

CHANGES_WEIGHTS = (
    "begin_weight_update",
    "end_weight_update",
    "plugin_weight_update",
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)
_WATCHED = (*CHANGES_WEIGHTS, "check_weights", "release_memory_occupation")
_READING_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")
_ATTRIBUTE = "_kvring_engine"


def _caller(class_name: str) -> Any:
    frame = inspect.currentframe()
    while frame:
        owner = frame.f_locals.get("self")
        if any(kind.__name__ == class_name for kind in type(owner).__mro__):
            return owner
        frame = frame.f_back
    raise UnsupportedError(f"the linker was not made by SGLang's {class_name}")


@functools.cache
def _watch_weight_updater() -> None:
    """On its class, since it is made after the linker and takes no new attributes."""

    def watch(name: str) -> None:
        original = getattr(SchedulerWeightUpdaterManager, name)

        @functools.wraps(original)
        def watched(updater: Any, message: Any) -> Any:
            if engine := getattr(updater.scheduler, _ATTRIBUTE, None):
                engine.before_update(name, message)
            return original(updater, message)

        setattr(SchedulerWeightUpdaterManager, name, watched)

    for name in _WATCHED:
        watch(name)


class Engine:
    @staticmethod
    def of_caller(server_args: Any, params: Any, settings: Settings) -> Engine:
        """Raises UnsupportedError on all ranks or on none."""
        scheduler = _caller("Scheduler")
        if not hasattr(scheduler, _ATTRIBUTE):
            tree = _caller("LinkerAttachment")._cache
            setattr(scheduler, _ATTRIBUTE, Engine(scheduler, tree, server_args, params, settings))
        engine: Engine = getattr(scheduler, _ATTRIBUTE)
        return engine

    def __init__(
        self, scheduler: Any, tree: Any, server_args: Any, params: Any, settings: Settings
    ) -> None:
        self.scheduler, self.tree = scheduler, tree
        # Each wrapper gets the original before its arguments.
        wrapped: list[tuple[Any, str, Callable[..., Any]]] = [
            (scheduler, "init_kv_events_publisher", self._init_publisher),
            (scheduler, "_prefetch_kvcache", self._enqueue),
            (scheduler, "run_batch", self._run_batch),
            (scheduler, "process_batch_result", self._process_batch_result),
            (scheduler, "flush_cache", self._flush),
            (tree, "reset", self._reset),
            (tree, "checkpoint_into_tree", self._checkpoint),
            (tree, "check_hicache_events", self._check_events),
            (tree, "check_prefetch_progress", self._check_progress),
            (tree, "_abandon_attempt", self._abandon),
            (tree.tree_core, "build_external_linker_offload_transfers", self._build_offload),
        ]
        needed = [(SchedulerWeightUpdaterManager, name) for name in _WATCHED]
        for owner, name in [entry[:2] for entry in wrapped] + needed:
            if not hasattr(owner, name):
                raise UnsupportedError(f"this SGLang has no {name}")
        workers = filter(None, (scheduler.tp_worker, scheduler.draft_worker))
        runners = [runner for worker in workers for _, runner in worker.weight_update_runners()]
        found, memory = identity.establish(server_args, params, tree, runners, settings)
        self.routing = Routing(scheduler, params, settings)
        self.namespace = Namespace(found, memory, settings, self.routing)
        self._attach_on_every_rank()
        self.adapters = Adapters(runners[0])
        # On a GPU a load first waits for its slots, which come after the pass that is under way.
        self.costs = Costs(steps_at_once=1 if memory.device.type == "cpu" else 2)
        self.reporter = Reporter(
            found.factors["kvring.name"], identity.world()[0], params.enable_metrics
        )
        self.trusts_media_hashes = bool(resolution_result(server_args, "trust_mm_content_hashes"))
        self.linker: KvringLinker | None = None
        # Those of the call that SGLang is in.
        self.request: Any = None
        self.node: Any = None
        self._steps_begun = self._steps_ended = 0

        _watch_weight_updater()
        for owner, name, wrapper in wrapped:
            setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def _attach_on_every_rank(self) -> None:
        problem = None
        try:
            status = self.namespace.attach().status()
        except kvring.Error as error:
            problem = str(error)
        try:
            identity.agree(problem)
        except UnsupportedError:
            self.namespace.close()
            raise
        logger.info(
            "kvring: %s memory%s; %s",
            status.route,
            f" because {status.staged_because}" if status.staged_because else "",
            "attached" if status.connected else f"waiting for the sidecar: {status.problem}",
        )

    def _init_publisher(self, original: Any) -> None:
        original()
        self.routing.start(self.namespace.cache)

    @property
    def is_busy(self) -> bool:
        return self.scheduler.last_batch is not None

    @property
    def is_memory_released(self) -> bool:
        return GPU_MEMORY_TYPE_KV_CACHE in self.scheduler.weight_updater.offload_tags

    # ---- Requests ----

    def _enqueue(self, original: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        # Also while detached: what enters SGLang's own cache may be saved with a later request.
        if has_unhashed_input(request):
            request.skip_radix_cache_insert = True
        adapter = None if request.lora_id is None else self.adapters.digest(request.lora_id)
        if self.linker:
            self.linker.arrives(request, adapter)
        return self.on_behalf_of(request, lambda: original(request, *arguments, **options))

    def on_behalf_of(self, request: Any, call: Callable[[], Any]) -> Any:
        outer, self.request = self.request, request
        try:
            return call()
        finally:
            self.request = outer

    def _checkpoint(self, original: Any, request: Any, **options: Any) -> Any:
        return self.on_behalf_of(request, lambda: original(request, **options))

    def _build_offload(self, original: Any, node: Any) -> Any:
        self.node = node
        return original(node)

    def _check_progress(self, original: Any, handle: Any) -> bool:
        return bool(original(handle)) and (not self.linker or self.linker.queue.may_start(handle))

    def _abandon(self, original: Any, handle: Any) -> Any:
        if self.linker:
            self.linker.queue.forget(handle)
        return original(handle)

    # ---- Steps ----

    def _check_events(self, original: Any) -> None:
        if self.linker:
            self.linker.step(original)
        else:
            original()

    def _run_batch(self, original: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        step = Step(decodes=batch.forward_mode.is_decode() or bool(batch.decoding_reqs))
        if batch.forward_mode.is_extend():
            decoding = set(batch.decoding_reqs or ())
            rows = zip(batch.reqs, batch.prefix_lens, batch.extend_lens, strict=False)
            for request, cached, tokens in (row for row in rows if row[0] not in decoding):
                step.add_prefill(cached, cached + tokens)
                step.is_typical &= request.multimodal_inputs is None
                if self.linker:
                    self.linker.queue.forget(request.cache_request_handle)
        self._steps_begun += 1
        self.costs.step_began(self._steps_begun, step)
        return original(batch, *arguments, **options)

    def _process_batch_result(self, original: Any, *arguments: Any, **options: Any) -> Any:
        """With overlap scheduling, one later step may have begun."""
        result = original(*arguments, **options)
        self._steps_ended = min(
            max(self._steps_ended + 1, self._steps_begun - 1), self._steps_begun
        )
        self.costs.step_ended(self._steps_ended, 0)
        return result

    # ---- Flushes, new weights and released memory ----

    def _end_operations(self) -> None:
        """SGLang refuses to flush until it has seen the end of each."""
        if self.linker:
            self.linker.end_operations()
            type(self.tree).check_hicache_events(self.tree)  # which begins no new one

    def _flush(self, original: Any, *arguments: Any, **options: Any) -> Any:
        self._end_operations()
        return original(*arguments, **options)

    def _reset(self, original: Any) -> None:
        original()
        self.namespace.tree_is_emptied()
        self.adapters.tree_is_emptied()

    def before_update(self, name: str, message: Any) -> None:
        if name == "check_weights" and message.action in _READING_CHECKS:
            return
        self._end_operations()
        tags = message.tags if name == "release_memory_occupation" else None
        if tags and GPU_MEMORY_TYPE_WEIGHTS not in tags:
            self.namespace.close()
            return
        if not self.namespace.is_private and self.namespace.identity.rank == 0:
            logger.warning("kvring: after %s, this engine shares blocks with no other", name)
        self.namespace.weights_change()
