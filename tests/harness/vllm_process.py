"""Real vLLM in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import time

from harness.sidecar import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Without the first four, vLLM reaches for addresses outside this machine.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}

# The engine's own prefix cache would hide a bad load.
OPTIONS = {
    "model": MODEL,
    "dtype": "float32",
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 256 << 20,
}

# For tests that count on a load. By default that would depend on the speed of the machine.
ALWAYS_LOAD = {"always_load": True}

# Importing is most of a start, so each engine is forked from a process that has done only that.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
    ]
)


def with_connector(socket, settings=None, **transfer):
    return {
        "kv_transfer_config": {
            "kv_connector": "KvringConnector",
            "kv_connector_module_path": "kvring.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"socket": socket} | (settings or {}),
            "kv_load_failure_policy": "recompute",
        }
        | transfer
    }


def await_saves(sidecar):
    """Those that were submitted. Neither an answer nor a reset of vLLM's cache waits for them."""

    def is_idle():
        status = sidecar.ask("status")
        return status["queued_operations"] == status["running_operations"] == 0

    eventually(is_idle, "the saves end")


class Vllm:
    def __init__(self, log_path, multiprocess=False, env=None, **options):
        self.log_path = log_path
        self.connection, theirs = PROCESSES.Pipe()
        os.environ.update(ENVIRONMENT)
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(multiprocess))} | (env or {})
        self.process = self.make_process(theirs, log_path, env, OPTIONS | options)
        self.process.start()
        theirs.close()

    def make_process(self, *arguments):
        return PROCESSES.Process(target=serve, args=arguments)

    def __enter__(self):
        try:
            self.answer()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.connection.close()
        self.process.join(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    @property
    def log(self):
        return self.log_path.read_text()

    def ask(self, prompts, tokens=12, adapter=None):
        self.connection.send(("generate", prompts, tokens, adapter))

    def answer(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionResetError):
            raise AssertionError(self.log[-6000:]) from None

    def call(self, method, *arguments):
        """Any other method of vLLM's LLM."""
        self.connection.send((method, *arguments))
        return self.answer()

    def generate(self, *prompts, **options):
        """Greedy tokens for each prompt of token ids, all in one batch."""
        self.ask(prompts, **options)
        return self.answer()["tokens"]

    def first_token_seconds(self, prompt):
        self.ask([prompt], tokens=1)
        return self.answer()["seconds"]


def generate(llm, prompts, tokens, adapter):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    start = time.perf_counter()
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True),
        lora_request=adapter and LoRARequest(*adapter),
        use_tqdm=False,
    )
    return {
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "seconds": time.perf_counter() - start,
    }


def run_workers(connection, options):
    """What `vllm serve --headless` does on a later node."""
    from vllm import EngineArgs
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    config = EngineArgs(**options).create_engine_config(headless=True)
    executor = MultiprocExecutor(config, monitor_workers=False)
    connection.send(None)
    with contextlib.suppress(EOFError):
        connection.recv()
    executor.shutdown()


def serve(connection, log_path, env, options):
    from vllm import LLM

    os.setsid()
    os.environ.update(env)
    with log_path.open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    if options.get("node_rank"):
        run_workers(connection, options)
        return
    llm = LLM(**options)
    connection.send(None)
    try:
        while True:
            method, *arguments = connection.recv()
            answer = (
                generate(llm, *arguments)
                if method == "generate"
                else getattr(llm, method)(*arguments)
            )
            connection.send(answer)
    except EOFError:
        llm.llm_engine.engine_core.shutdown()
