"""vLLM as it runs on a GPU, with its V2 model runner and asynchronous scheduling, on the CPU.

The runner's Triton kernels go through Triton's interpreter. The model's own stay the CPU's.
"""

import importlib
import multiprocessing
import os
from unittest import mock

import kvring
from harness.vllm_process import Vllm, serve

MAX_ANSWER_NS = 300 * 10**9


class VllmV2(Vllm):
    """One worker, in the engine's process: any other process would lack the changes below."""

    def make_process(self, *arguments):
        # The fork server has imported vLLM already, without Triton.
        return multiprocessing.get_context("spawn").Process(target=serve_v2, args=arguments)

    def describe(self):
        (description,) = self.call("collective_rpc", describe)
        return description


def describe(worker):
    runner = worker.model_runner
    return {
        "runner": type(runner).__module__,
        "connector": type(runner.kv_connector).__name__,
        "scheduler": worker.scheduler_config.get_scheduler_cls().__name__,
        "steps_in_flight": worker.vllm_config.max_concurrent_batches,
    }


def serve_v2(*arguments):
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    accept_the_interpreter()
    keep_asynchronous_scheduling()
    wait_for_the_sidecar()
    serve(*arguments)


def wait_for_the_sidecar():
    """Tests hold a copy up for some steps. Interpreted, those can outlast its 5 s to start."""
    submit = kvring.Cache._submit

    def submit_patiently(cache, function, request, operation):
        request.timeout_ns = MAX_ANSWER_NS
        submit(cache, function, request, operation)

    kvring.Cache._submit = submit_patiently


def accept_the_interpreter():
    """vLLM looks once for a back end named "cpu". The interpreter needs none."""
    from triton.backends import Backend, backends

    with mock.patch.dict(backends, cpu=Backend(compiler=None, driver=None)):
        assert importlib.import_module("vllm.triton_utils").HAS_TRITON


def keep_asynchronous_scheduling():
    """The CPU platform turns it off, whatever was asked for."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_the_rest(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(update_the_rest)
