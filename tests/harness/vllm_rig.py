"""vLLM's real scheduler, block manager and KV tensors around the connector, with a made-up model.

A block's bytes are a function of its layer, its shard and the tokens that decide it. The model
checks every block that it attends to, and samples a wrong token from a wrong one, as any would.
Time is made up too: it passes only as steps end, by what each would have cost.
"""

import copy
import functools
import itertools
import json
import pickle
import tempfile
import time
import zlib
from collections import Counter, deque
from pathlib import Path

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from harness.vllm_process import with_connector
from harness.vllm_runners import Worker

BLOCK = 32
WRONG = 1
ATTENTION = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float16}
FULL = kv.FullAttentionSpec(**ATTENTION)
INSTANCES = itertools.count()


class ConfigWithV2(VllmConfig):
    use_v2_model_runner = True


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


def layers(*specs):
    return {f"model.layers.{i}.attn": spec for i, spec in enumerate(specs)}


def prompt(name, length):
    return np.random.default_rng(zlib.crc32(str(name).encode())).integers(2, 999, length).tolist()


def continuation(tokens, count):
    """What the model says if all its KV is right."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(2 + hash(tuple(tokens)) % 997)
    return tokens[-count:]


@functools.cache
def base_config(options):
    with tempfile.TemporaryDirectory() as folder:
        model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1000}
        model |= {"hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 65536}
        Path(folder, "config.json").write_text(json.dumps(model))
        defaults = {"skip_tokenizer_init": True, "load_format": "dummy", "enforce_eager": True}
        defaults |= {"block_size": BLOCK, "max_model_len": 512, "max_num_batched_tokens": 512}
        defaults |= {"max_num_seqs": 16, "enable_prefix_caching": False, "async_scheduling": False}
        return EngineArgs(folder, **defaults | dict(options)).create_engine_config()


class Rank:
    """One worker: its connector, its tensors, and its part of the model."""

    def __init__(self, rig, config, number, kv_config):
        self.rig, self.groups = rig, kv_config.kv_cache_groups
        self.shard = 0 if rig.replicated else number
        self.first_head = number % rig.tp * (rig.heads or 0) // rig.tp
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = number
        if rig.nodes:
            node = config.parallel_config.node_rank = number * len(rig.nodes) // rig.world
            config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
            config.kv_transfer_config.kv_connector_extra_config["socket"] = rig.nodes[node].socket
        kernel = [rig.kernel_block or group.kv_cache_spec.block_size for group in self.groups]
        self.tensors = allocate_kv_cache(kv_config, torch.device("cpu"), rig.layout, kernel)
        self.worker = Worker(config, kv_config, rig.tamper(number, self.tensors), rig.heads)
        self.connector = self.worker.connector
        self.pages = {
            name: tensor.view(torch.uint8).unflatten(0, (kv_config.num_blocks, -1)).numpy()
            for name, tensor in self.tensors.items()
        }

    def content(self, name, tokens, salt):
        def noise(part, shape):
            seed = zlib.crc32(
                repr((name, part, self.rig.weights, salt, hash(tuple(tokens)))).encode()
            )
            return (
                np.random.SFC64(seed).random_raw(np.prod(shape) // 8).view(np.uint8).reshape(shape)
            )

        shape = self.pages[name].shape[1:]
        if not self.rig.heads:
            return noise(self.shard, shape)
        kernel_blocks, heads, *rest = shape
        return np.stack(
            [noise(self.first_head + h, (kernel_blocks, *rest)) for h in range(heads)], 1
        )

    def attend(self, name, spec, table, work):
        """Checks what lies before the work's first token, and writes what follows."""
        size, pages = spec.block_size, self.pages[name]
        is_state = isinstance(spec, kv.MambaSpec)
        reach = 1 if is_state else getattr(spec, "sliding_window", None) or 1 << 30
        reach -= isinstance(spec, kv.SlidingWindowSpec)
        if isinstance(spec, kv.ChunkedLocalAttentionSpec):
            reach = work.start % spec.attention_chunk_size
        ahead = self.rig.lookahead * name.startswith("draft")

        def expected(at, computed):
            return self.content(
                name, work.tokens[: min((at + 1) * size, computed) + ahead], work.salt
            )

        for at in range(max(work.start - reach, 0) // size, -(-work.start // size)):
            work.sound &= np.array_equal(pages[table[at]], expected(at, work.start))
        for at in range((work.end - 1 if is_state else work.start) // size, -(-work.end // size)):
            pages[table[at]] = expected(at, work.end) if work.sound else 0xEE

    def forward(self, works):
        for index, group in enumerate(self.groups):
            for name in group.layer_names:
                if "indexer" not in name:
                    self.connector.wait_for_layer_load(name)
                spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(
                    name, group.kv_cache_spec
                )
                for work in works:
                    self.attend(name, spec, work.tables[index], work)

    def execute(self, output, works):
        """Everything between the scheduler and a worker is pickled on its way."""
        output = copy.copy(output)
        output.kv_connector_metadata = pickle.loads(pickle.dumps(output.kv_connector_metadata))
        for work in works:
            if lora := work.request.lora_request:
                work.salt = self.worker.model_runner.lora_manager.use(lora)
        forward = functools.partial(self.forward, works) if works else None
        return pickle.loads(pickle.dumps(self.worker.execute(output, forward)))


class Work:
    def __init__(self, rig, request, count, drafts):
        self.request, self.tokens = request, request.whole_text
        self.end = request.num_computed_tokens
        self.start, self.sound, self.accepted = self.end - count, True, 0
        if drafts:  # the scheduler runs ahead as if all were right, and only some are
            self.start = getattr(request, "settled_tokens", self.start)
            self.accepted = drafts if self.start % 3 else 0
            self.end = self.start + 1 + self.accepted
        request.settled_tokens = self.end
        self.samples = not request.is_prefill_chunk
        self.tables = rig.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        self.salt = request.meaning() if callable(request.meaning) else request.meaning

    def sample(self):
        if not self.samples:
            return []
        right = self.tokens[self.end - self.accepted : self.end + 1]
        return right if self.sound else [WRONG] * len(right)


class Rig:
    def __init__(
        self,
        socket,
        clock,
        specs=None,
        *,
        blocks=64,
        layout="LBNHC",
        kernel_block=None,
        replicated=False,
        lookahead=0,
        heads=None,
        nodes=(),
        transfer=None,
        adjust=lambda config: None,
        tamper=lambda rank, tensors: tensors,
        settings=None,
        async_scheduling=False,
        as_on_a_gpu=False,
        step_seconds=0.001,
        token_seconds=0.005,
        **options,
    ):
        """`as_on_a_gpu` is vLLM's default there: the V2 model runner, scheduled asynchronously.
        With `heads`, bytes follow from a KV head and not a rank. `nodes` has a sidecar for each."""
        self.clock, self.step_seconds, self.token_seconds = clock, step_seconds, token_seconds
        self.layout, self.kernel_block, self.tamper = KVCacheLayout[layout], kernel_block, tamper
        self.replicated, self.lookahead, self.weights = replicated, lookahead, 0
        self.config = config = copy.deepcopy(base_config(tuple(options.items())))
        config.kv_transfer_config = KVTransferConfig(
            **with_connector(socket, settings, **transfer or {})["kv_transfer_config"]
        )
        config.instance_id = f"rig{next(INSTANCES)}"
        config.cache_config.kv_cache_layout = layout
        config.cache_config.num_gpu_blocks_override = blocks
        config.model_config.max_model_len = min(
            config.model_config.max_model_len, (blocks - 1) * BLOCK
        )
        # The CPU back end has turned both off.
        config.scheduler_config.async_scheduling = async_scheduling or as_on_a_gpu
        if as_on_a_gpu:
            config.__class__ = ConfigWithV2
        self.heads, self.nodes, self.world = heads, nodes, config.parallel_config.world_size
        if heads:
            config.model_config.model_arch_config.total_num_kv_heads = heads
        if nodes:
            config.parallel_config.nnodes = len(nodes)
            config.parallel_config.data_parallel_size_local = 1
        adjust(config)
        self.tp = config.parallel_config.tensor_parallel_size
        self.start(config, specs or layers(FULL, FULL))
        self.in_flight, self.stats, self.transfer_params = deque(), [], {}
        self.computed_tokens = self.prefilled_tokens = self.steps = 0

    def start(self, config, specs):
        register_all_kvcache_specs(config)
        stages = config.parallel_config.pipeline_parallel_size
        names = np.array_split(list(specs), stages)
        by_rank = [{str(n): specs[n] for n in stage} for stage in names for _ in range(self.tp)]
        kv_configs = kv_cache_utils.get_kv_cache_configs(config, by_rank, [1 << 30] * len(by_rank))
        own = kv_cache_utils.generate_scheduler_kv_cache_config(kv_configs)
        config.cache_config.num_gpu_blocks = own.num_blocks
        config.cache_config.block_size = min(
            g.kv_cache_spec.block_size for g in own.kv_cache_groups
        )
        step, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(own, config)
        self.ranks = [Rank(self, config, number, kv) for number, kv in enumerate(kv_configs)]
        self.aggregator = KVOutputAggregator(len(self.ranks))
        kind = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
        self.scheduler = kind(
            vllm_config=config,
            kv_cache_config=own,
            structured_output_manager=StructuredOutputManager(config),
            block_size=step,
            hash_block_size=hashed,
            log_stats=True,
        )
        self.pool = self.scheduler.kv_cache_manager.block_pool
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256)

    def add(
        self, tokens, count=4, name=None, meaning=None, transfer_params=None, stops=False, **options
    ):
        """`meaning` is whatever else decides its KV in the model. If it `stops`, its last token is
        a stop token."""
        extra = {"kv_transfer_params": transfer_params} if transfer_params else None
        parameters = SamplingParams(max_tokens=count, ignore_eos=True, extra_args=extra)
        parameters.stop_token_ids = continuation(tokens, count)[-1:] if stops else []
        name = name or f"request{next(INSTANCES)}"
        request = Request(name, tokens, parameters, None, block_hasher=self.hasher, **options)
        request.whole_text, request.meaning = tokens + continuation(tokens, count + 6), meaning
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def preempt(self, request):
        if request in self.scheduler.running:
            self.scheduler.running.remove(request)
            self.scheduler._preempt_request(request, time.monotonic())

    def execute(self, output):
        scheduled = output.num_scheduled_tokens
        drafts = output.scheduled_spec_decode_tokens
        works = [
            Work(self, self.scheduler.requests[name], count, len(drafts.get(name, ())))
            for name, count in scheduled.items()
        ]
        for work in works:
            prompt_end = min(work.end, work.request.num_prompt_tokens)
            self.prefilled_tokens += max(prompt_end - work.start, 0)
        self.computed_tokens += output.total_num_scheduled_tokens
        reports = [rank.execute(output, works) for rank in self.ranks]
        sampled = [work.sample() for work in works]
        indices = {name: i for i, name in enumerate(scheduled)}
        return self.aggregator.aggregate(
            [
                ModelRunnerOutput(list(scheduled), indices, sampled, kv_connector_output=r)
                for r in reports
            ]
        )

    def step(self):
        """With asynchronous scheduling, a step's results come only after the next is made."""
        self.steps += 1
        output = self.scheduler.schedule()
        self.in_flight.append((output, self.execute(output)))
        while len(self.in_flight) >= self.config.max_concurrent_batches:
            self.receive()

    def receive(self):
        output, results = self.in_flight.popleft()
        tokens = output.total_num_scheduled_tokens
        self.clock.seconds += self.step_seconds + tokens * self.token_seconds if tokens else 0.001
        for outputs in self.scheduler.update_from_output(output, results).values():
            self.transfer_params |= {
                one.request_id: one.kv_transfer_params for one in outputs.outputs
            }
            if outputs.scheduler_stats:
                self.stats.append(outputs.scheduler_stats)

    def run(self, until=None):
        deadline = time.monotonic() + 100
        while not until() if until else self.scheduler.has_requests():
            assert time.monotonic() < deadline, "the engine hangs"
            self.step()
        while self.in_flight and not until:
            self.receive()

    def ask(self, tokens, count=4, **options):
        """Checks the answer, and returns how many of the prompt's tokens were not computed."""
        before, request = self.prefilled_tokens, self.add(tokens, count, **options)
        self.run()
        assert list(request.output_token_ids) == continuation(tokens, count)
        return len(tokens) - (self.prefilled_tokens - before)

    def first_token(self, request):
        """The steps and the made-up seconds from now until it has one."""
        steps, began = self.steps, self.clock()
        self.run(lambda: request.num_output_tokens)
        return self.steps - steps, self.clock() - began

    def count(self, metric):
        """One of the connector's counters so far, by tier."""
        totals = Counter()
        for data in filter(None, (step.kv_connector_stats for step in self.stats)):
            for key, values in data.items():
                if key.startswith(metric):
                    totals[key.partition(":")[2]] += sum(values)
        return dict(totals)

    def assert_all_blocks_are_free(self):
        assert self.pool.get_num_free_blocks() == len(self.pool.blocks) - 1
        assert {block.ref_cnt for block in self.pool.blocks if not block.is_null} == {0}

    def close(self):
        self.scheduler.kv_event_publisher.shutdown()
        for connector in [self.scheduler.connector, *(rank.connector for rank in self.ranks)]:
            connector.shutdown()
