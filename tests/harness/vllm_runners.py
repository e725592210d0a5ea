"""A worker for the scheduler rig. vLLM's own code of either model runner calls the connector."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin
from vllm.v1.worker.worker_base import WorkerBase


class LoraManager:
    """Like vLLM's, it reads an adapter when a request first needs it, and knows it by number."""

    def __init__(self):
        self.held, self.reads = {}, 0

    def _load_adapter(self, lora_request):
        self.reads += 1
        folder = Path(lora_request.lora_path)
        weights = torch.tensor(list((folder / "weights").read_bytes()))
        return SimpleNamespace(
            id=lora_request.lora_int_id, weights=weights, scale=(folder / "scale").read_text()
        )

    def list_adapters(self):
        return set(self.held)

    def remove_adapter(self, adapter_id):
        self.held.pop(adapter_id, None)

    def use(self, lora_request):
        """What decides the adapter's KV."""
        if lora_request.lora_int_id not in self.held or lora_request.load_inplace:
            self.held[lora_request.lora_int_id] = self._load_adapter(lora_request)
        lora = self.held[lora_request.lora_int_id]
        return lora.weights.tolist(), lora.scale


def attention_with(heads, names):
    """As much of a model as says how many KV heads its layers have on all ranks."""
    model = torch.nn.Module()
    model.total_num_kv_heads = heads
    for number, name in enumerate(names):
        layer = torch.nn.Module()
        layer.layer_name, layer.get_attn_backend = name, None
        model.add_module(str(number), layer)
    return model


class Worker(WorkerBase):
    def __init__(self, config, kv_config, tensors, heads):
        self.model = attention_with(heads, tensors) if heads else None
        self.config, parallel = config, config.parallel_config
        self.is_last_stage = parallel.rank >= parallel.world_size - parallel.tensor_parallel_size
        self.model_runner = SimpleNamespace(lora_manager=LoraManager())
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_config
        )
        if config.use_v2_model_runner:
            with self.as_this_process():
                self.active = ActiveKVConnector(config, tensors)
        else:
            self.connector.register_kv_caches(tensors)

    def get_model(self):
        return self.model

    @contextlib.contextmanager
    def as_this_process(self):
        """vLLM keeps a worker's connector in a global, and the rig has all ranks in one process."""
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        try:
            with set_forward_context(None, self.config):
                yield
        finally:
            kv_transfer_state._KV_CONNECTOR_AGENT = None

    def execute(self, output, forward):
        """`forward` is None in a step that computes nothing."""
        with self.as_this_process():
            run = self.run_v2 if self.config.use_v2_model_runner else self.run_v1
            return run(output, forward)

    def run_v2(self, output, forward):
        if forward is None:
            return self.active.no_forward(output).kv_connector_output
        self.active.pre_forward(output)
        forward()
        self.active.finish_forward()
        return self.active.post_forward(output.finished_req_ids)

    def run_v1(self, output, forward):
        """With a drafter, it asks only the last stage to save, and late."""
        runner = KVConnectorModelRunnerMixin
        if forward is None:
            return runner.kv_connector_no_forward(output, self.config).kv_connector_output
        deferred = self.config.speculative_config is not None
        with runner.maybe_get_kv_connector_output(output, defer_finalize=deferred) as report:
            forward()
        if deferred and self.is_last_stage:
            runner.finalize_kv_connector()
        return report
