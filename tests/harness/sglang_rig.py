"""SGLang's real prefix tree, linker wrapper, requests and pools, around a made-up model.

The model's KV is a hash of its weights, the adapter and the tokens so far. It checks every byte
that it finds cached. The loop makes the calls that SGLang's scheduler makes, in its order.
"""

import atexit
import hashlib
import itertools
import json
from array import array
from types import SimpleNamespace

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.managers.scheduler_components.kv_events_publisher import SchedulerKvEventsPublisher
from sglang.srt.mem_cache.allocation import alloc_req_slots
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.events import KvEventLoraNames
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_unified_radix_cache
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams

from harness import sglang_pools
from harness.sidecar import eventually


class Clock:
    """Only the model takes time, so no deadline depends on the machine."""

    def __init__(self):
        self.seconds = 1000.0

    def __call__(self):
        return self.seconds


def prompt(tokens, seed=0):
    return [(seed * 7919 + place * 31) % 50000 for place in range(tokens)]


def lora(seed):
    """What the connector reads of SGLang's LoRAAdapter."""
    adapter = torch.nn.Module()
    adapter.layers = [SimpleNamespace(weights={"lora_A": torch.full((4, 4), float(seed))})]
    adapter.embedding_layers, adapter.added_tokens_embeddings = {}, {}
    adapter.scaling, adapter.config = 1.0, SimpleNamespace(hf_config={"r": 4})
    return adapter


def _token_rows(pool):
    """Each buffer, with how to index it by slots. It takes nothing from the connector."""
    page = pool.page_size
    for buffer in (
        pool.kv_buffer if hasattr(pool, "kv_lora_rank") else pool.k_buffer + pool.v_buffer
    ):
        if getattr(pool, "use_hnd", False):
            yield buffer, lambda slots: (slots // page, slice(None), slots % page)
        else:
            yield buffer, lambda slots: slots
    for buffer in filter(torch.numel, getattr(pool, "index_k_with_scale_buffer", ())):
        yield buffer.unflatten(1, (page, -1)), lambda slots: (slots // page, slots % page)


def _bytes_for(marks, layer, like):
    width = like[0].numel()
    return ((marks[:, None] + layer) * (torch.arange(width) + 1) % 251).byte().view(like.shape)


class Scheduler:
    def __init__(
        self,
        socket,
        clock,
        shape="mha",
        *,
        tokens=2048,
        weights=1,
        settings=None,
        flags=None,
        options=None,
        model=None,
        group=None,
        events=None,
    ):
        """`events` is --kv-events-config."""
        config = {
            "linker": "KvringLinker",
            "linker_module_path": "kvring.sglang",
            "linker_extra_config": {"socket": socket} | (settings or {}),
            "prefetch_policy": "wait_complete",  # its default goes by the real clock
        } | (options or {})
        self.override = get_context().override_server_args(
            enable_unified_cache_external_linker=True,
            unified_cache_external_linker_backend="dynamic",
            unified_cache_external_linker_config=config,
            **{"device": "cpu", "page_size": 16, "_mamba_cache_chunk_size": 16} | (flags or {}),
        )
        server_args = self.override.install()
        self.clock, self.token_seconds, self.most_at_once = clock, 0.01, 8
        self.pools = pools = sglang_pools.SHAPES.get(shape, shape)(tokens)
        self.model = model or torch.nn.Linear(4, 4, bias=False)
        self.set_weights(weights)
        is_latent = shape in ("mla", "sparse", "mtp")
        self.part = 0 if group is None or is_latent else group.rank()
        self.loras = {}
        runner = SimpleNamespace(
            model=self.model,
            model_config=SimpleNamespace(hf_config={"layers": 2}, dtype=torch.bfloat16),
            lora_manager=SimpleNamespace(loras=self.loras),
            forward_stream=None,
        )
        self.draft_worker = None
        self.tp_worker = SimpleNamespace(
            model_runner=runner,
            weight_update_runners=lambda: [("target", runner)],
            register_hicache_layer_transfer_counter=lambda counter: None,
        )
        self.waiting_queue, self.last_batch = [], None
        self.running_batch = SimpleNamespace(batch_is_full=False)
        self.weight_updater = SimpleNamespace(offload_tags=set())
        self.numbers, self.cached, self.started, self.steps = itertools.count(), {}, [], 0
        self.has_state = pools.requests.holds_state_slots
        self.events, self.kv_event_lora_names = events, KvEventLoraNames()
        params = CacheInitParams(
            False,
            pools.requests,
            pools.allocator,
            pools.page,
            tp_cache_group=group,
            attn_tp_cache_group=group,
            enable_kv_cache_events=bool(events),
            dynamo_kv_event_format=bool(events) and events.get("format") == "dynamo",
            kv_event_lora_names=self.kv_event_lora_names,
            **pools.params,
        )
        self.tree_cache = create_unified_radix_cache(
            TreeCacheBuildContext(
                server_args,
                params,
                is_hybrid_swa="sliding_window_size" in pools.params,
                is_hybrid_ssm=self.has_state,
                enable_hierarchical_cache=False,
                disable_radix_cache=False,
                tp_worker=self.tp_worker,
                model_config=None,
                tp_size=1,
                tp_rank=0,
                tp_group=None,
            )
        )
        self.init_kv_events_publisher()

    def set_weights(self, value):
        for parameter in self.model.parameters():
            parameter.data.fill_(value)
        self.weights = value

    # ---- What the connector wraps ----

    def init_kv_events_publisher(self):
        rank = SimpleNamespace(
            pp_rank=0, attn_tp_rank=0, attn_cp_rank=0, attn_dp_size=1, attn_dp_rank=0, dp_rank=0
        )
        with get_parallel().override(**vars(rank)):
            self.kv_events_publisher = SchedulerKvEventsPublisher(
                kv_events_config=self.events and json.dumps(self.events),
                tree_cache=self.tree_cache,
                send_metrics_from_scheduler=None,
                get_max_running_requests=None,
                max_total_num_tokens=0,
                get_stats=None,
            )

    def _prefetch_kvcache(self, request):
        if self.tree_cache.linker:
            self.tree_cache.linker.prefetch(request)

    def run_batch(self, batch):
        for request in batch.reqs:
            self.forward(request)
        self.clock.seconds += self.token_seconds * sum(batch.extend_lens)

    def process_batch_result(self, batch, result):
        for request in batch.reqs:
            request.output_ids.append(1)
            request.finished_reason = FINISH_LENGTH(length=1)
            release_kv_cache(request, self.tree_cache, checkpoint=True)

    def flush_cache(self):
        linker = self.tree_cache.linker
        if linker and (linker.prefetches or linker.pending_offloads):
            return False
        self.tree_cache.reset()
        self.pools.requests.clear()
        self.pools.allocator.clear()
        return True

    # ---- The model ----

    def forward(self, request):
        """Checks the cached prefix, and computes the rest."""
        pools, cached, tokens = self.pools, request.prefix_len, request.origin_input_ids
        adapter = self.loras.get(request.lora_id)
        digest = repr(
            [self.weights, self.part, request.cache_salt, request.token_type_ids]
            + ([adapter.layers[0].weights["lora_A"][0, 0]] if adapter else [])
        ).encode()
        marks = []
        for token in tokens:
            digest = hashlib.sha256(digest + token.to_bytes(4, "little")).digest()
            marks.append(int.from_bytes(digest[:4], "little"))
        marks = torch.tensor(marks)
        slots = pools.requests.req_to_token[request.kv.req_pool_idx, : len(tokens)].long()
        layers = itertools.count()

        def visit(rows, index, places, marks, is_cached):
            if len(marks):
                rows = rows.view(torch.uint8)
                found = rows[index(places)]
                wanted = _bytes_for(marks, layer, found)
                if is_cached:
                    assert torch.equal(found, wanted), f"wrong bytes in buffer {layer}"
                else:
                    rows[index(places)] = wanted

        full = getattr(pools.kv, "full_kv_pool", pools.kv)
        drafters = [value[0] for name, value in pools.params.items() if "draft" in name]
        parts = [(pool, slots, 0) for pool in (full, *drafters)]
        if hasattr(pools.kv, "swa_kv_pool"):
            window_slots = pools.allocator.translate_loc_from_full_to_swa(slots).long()
            parts.append((pools.kv.swa_kv_pool, window_slots, max(cached - sglang_pools.WINDOW, 0)))
        for pool, places, first in parts:
            for rows, index in _token_rows(pool):
                layer = next(layers)
                visit(rows, index, places[first:cached], marks[first:cached], True)
                visit(rows, index, places[cached:], marks[cached:], False)
        if self.has_state:
            kv, end = request.kv, len(tokens) // pools.page * pools.page
            states = pools.requests.mamba_pool.mamba_cache
            kept = kv.mamba_ping_pong_track_buffer[kv.mamba_next_track_idx].reshape(1)
            for rows in (*states.conv[0], *states.temporal):
                layer = next(layers)
                if cached:
                    source = kv.mamba_cow_src_index.reshape(1)
                    visit(rows, lambda it: it, source, marks[cached - 1 : cached], True)
                visit(rows, lambda it: it, kept, marks[end - 1 : end], False)
            if end > cached:
                kv.mamba_ping_pong_empty[kv.mamba_next_track_idx] = False
                kv.mamba_last_track_idx, kv.mamba_last_track_seqlen = kv.mamba_next_track_idx, end
                kv.mamba_next_track_idx ^= 1
            kv.mamba_cow_src_index = None

    # ---- The loop ----

    def make_request(self, tokens, params=None, **fields):
        sampling = SamplingParams(max_new_tokens=1, custom_params=params)
        return Req(str(next(self.numbers)), "", array("q", tokens), sampling, **fields)

    def add(self, tokens, **fields):
        return self.enqueue(self.make_request(tokens, **fields))

    def enqueue(self, request):
        self.kv_event_lora_names.register(request)
        self._prefetch_kvcache(request)
        self.waiting_queue.append(request)
        return request

    def abort(self, request):
        self.waiting_queue.remove(request)
        self.tree_cache.finish(request.cache_request_handle, CacheRequestOutcome.ABORT)

    def admit(self, request):
        tree, pools = self.tree_cache, self.pools
        request.init_next_round_input(tree)
        cached, end = request.prefix_len, len(request.origin_input_ids)
        request.lock = tree.lock(request.last_node)
        tree.evict_for_alloc(KVDemand(full_tokens=end - cached + pools.page))
        prefix = tree.path_device_indices(request.last_node)
        lengths = [torch.tensor([length]) for length in (cached, cached, end, end)]
        last = prefix[-1:] if cached else torch.tensor([-1])
        slots = pools.allocator.alloc_extend(*lengths, last, end - cached)
        if slots is None:
            tree.unlock(request.lock)
            return False
        alloc_req_slots(tree.kv_storage(), pools.allocator.state, [request], tree)
        pools.requests.req_to_token[request.kv.req_pool_idx, :end] = torch.cat([prefix, slots])
        request.extend_end = request.kv.kv_committed_len = request.kv.kv_allocated_len = end
        self.cached[request] = cached
        self.started.append(request)
        return True

    def step(self):
        self.steps += 1
        self.tree_cache.check_hicache_events()
        admitted = []
        for request in self.waiting_queue:
            if len(admitted) == self.most_at_once:
                break
            if self.tree_cache.check_prefetch_progress(request.cache_request_handle):
                if not self.admit(request):
                    break
                admitted.append(request)
        self.waiting_queue[:] = [it for it in self.waiting_queue if it not in admitted]
        self.last_batch = None
        if admitted:
            self.last_batch = batch = SimpleNamespace(
                reqs=admitted,
                forward_mode=ForwardMode.EXTEND,
                decoding_reqs=None,
                prefix_lens=[it.prefix_len for it in admitted],
                extend_lens=[it.extend_len for it in admitted],
            )
            self.process_batch_result(batch, self.run_batch(batch))
        self.kv_events_publisher.publish_kv_events()

    def is_idle(self):
        linker = self.tree_cache.linker
        return not (
            self.waiting_queue or (linker and (linker.prefetches or linker.pending_offloads))
        )

    def until(self, condition):
        eventually(lambda: self.step() or condition(), timeout=60)

    def run(self):
        self.until(self.is_idle)

    def serve(self, tokens, **fields):
        """How many of them were cached."""
        request = self.add(tokens, **fields)
        self.run()
        return self.cached[request]

    def flush(self):
        assert self.flush_cache()

    def update(self, call, **fields):
        """What the connector sees of a call to SGLang's weight updater."""
        self._kvring_engine.before_update(call, SimpleNamespace(**fields))

    def total(self, metric):
        """Of all tiers, unless it names one."""
        return sum(sum(values) for key, values in self.observed.items() if key.startswith(metric))

    def observe(self):
        """From now on, for `total`."""
        self.observed, recorder = {}, self._kvring_engine.reporter.recorder
        add = recorder.add

        def note(metric, tier, value):
            self.observed.setdefault(f"{metric}:{tier}", []).append(value)
            add(metric, tier, value)

        recorder.add = note
        return self

    def assert_nothing_is_held(self):
        tree, allocator = self.tree_cache, self.pools.allocator
        free = getattr(allocator, "full_available_size", allocator.available_size)()
        assert free + tree.full_evictable_size() == self.pools.kv.size

    def close(self):
        if self.tree_cache.linker:
            self.tree_cache.linker.close()
        if engine := getattr(self, "_kvring_engine", None):
            engine.routing.close()
        if publisher := self.kv_events_publisher.kv_event_publisher:
            atexit.unregister(publisher.shutdown)
            publisher.shutdown()
