"""A real SGLang server on the CPU, started with command-line flags alone."""

import json
import os
import sys
import urllib.error
import urllib.request

import psutil

from harness.ports import free_port
from harness.process import ServerProcess
from harness.sidecar import eventually

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
}
_CORES = sorted(os.sched_getaffinity(0))
TWO_RANKS = {
    "SGLANG_CPU_OMP_THREADS_BIND": f"{_CORES[0]}|{_CORES[-1]}",
    "SGLANG_NCCL_SO_PATH": "/nonexistent",  # PyPI's torch brings one, which needs a GPU
}
ADMIN_KEY = "test"  # SGLang changes no weights for a caller without one
ON_THE_CPU = (
    "--device cpu --dtype float32 --attention-backend torch_native --page-size 16 "
    "--max-total-tokens 8192 --skip-tokenizer-init --skip-server-warmup --sleep-on-idle"
)


def linker_flags(**settings):
    config = {
        "linker": "KvringLinker",
        "linker_module_path": "kvring.sglang",
        "linker_extra_config": settings,
        "prefetch_policy": "wait_complete",  # its default goes by the machine's pace
    }
    return [
        "--enable-unified-cache-external-linker",
        *("--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(config)),
    ]


class Server(ServerProcess):
    def __init__(self, folder, model, *flags, env=None, module="sglang.launch_server"):
        super().__init__(folder)
        self.port = free_port()
        command = [sys.executable, "-m", module, "--model-path", model]
        command += ["--port", self.port, "--admin-api-key", ADMIN_KEY, *ON_THE_CPU.split(), *flags]
        self.spawn(command, os.environ | ENVIRONMENT | (env or {}))

    def await_start(self):
        def has_started():  # SGLang may say that it is ready before it listens
            return "ready to roll" in self.log and "Uvicorn running" in self.log

        eventually(lambda: self.process.poll() is not None or has_started(), "SGLang starts", 900)
        assert self.process.poll() is None, self.log
        return self

    def call(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        address = f"http://127.0.0.1:{self.port}"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        request = urllib.request.Request(f"{address}/{path}", data, headers, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                return reply.read().decode()
        except OSError as error:
            problem = error.read() if isinstance(error, urllib.error.HTTPError) else error
            raise AssertionError(f"{path}: {problem}\n{self.log[-8000:]}") from None

    def generate(self, tokens, **fields):
        """The greedy tokens, and how many of the prompt's were cached."""
        return self.generate_all([tokens], **fields)[0]

    def generate_all(self, prompts, **fields):
        """They arrive together."""
        sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling} | fields
        answers = json.loads(self.call("generate", body))
        return [(it["output_ids"], it["meta_info"]["cached_tokens"]) for it in answers]

    def flush(self):
        """Once every save has ended."""
        self.call("flush_cache?timeout=300", {})

    def kill(self):
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        super().kill()
