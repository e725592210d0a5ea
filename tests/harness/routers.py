"""Real routers, and the `vllm serve` hosts behind them. Each is a context manager that ends it.

They listen on every address, so they start only under `scripts/on-loopback`. Use vLLM's Python, and
put `bench` and the folder that `scripts/install-routers` filled in PYTHONPATH.
"""

import json
import socket
import sys
import time
import urllib.error
import urllib.request
from typing import NamedTuple

from harness.ports import free_port
from harness.sidecar import Sidecar, eventually
from harness.vllm_process import ALWAYS_LOAD, ENVIRONMENT, await_saves, with_connector
from serving.models import BLOCK_TOKENS
from serving.processes import Server

MODEL_NAME = "chat"
MAX_START_SECONDS = 300
MAX_REPLY_SECONDS = 60
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Answer(NamedTuple):
    host: str  # the name of the one that answered
    text: str
    prompt_tokens: int
    cached_tokens: int  # from vLLM's own cache or from kvring


class Held(NamedTuple):
    """Leading tokens of a prompt. Each count goes on from the one before, and includes it."""

    gpu: int = 0
    cpu: int = 0
    disk: int = 0


class Service:
    """An HTTP server that comes back at the same address. Each start has a log of its own."""

    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], (
            "routers and engines listen on every address: run this under scripts/on-loopback"
        )
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.server = None
        self.starts = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def spawn(self, module, *arguments, env=None):
        self.starts += 1
        command = [sys.executable, "-m", module, *arguments]
        self.server = Server(command, self.log_path, ENVIRONMENT | (env or {}))
        return self

    def start(self):
        return self.launch().await_start()

    def await_start(self):
        eventually(self.answers, f"{self.folder.name} starts", MAX_START_SECONDS)
        return self

    def answers(self):
        try:
            self.server.check()
        except RuntimeError as error:
            raise AssertionError(f"{self.folder.name}: {error}\n{self.log[-8000:]}") from None
        try:
            with DIRECT.open(f"{self.url}/health", timeout=MAX_REPLY_SECONDS):
                return True
        except OSError:
            return False

    def kill(self):
        """SIGKILL, to all its processes at once."""
        if self.server:
            self.server.stop()
            self.server = None

    def restart(self):
        self.kill()
        return self.start()

    @property
    def log_path(self):
        return self.folder / f"start-{self.starts}.log"

    @property
    def log(self):
        return self.log_path.read_text()

    def ask(self, path, body=None):
        """A GET, or with a body a POST."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with DIRECT.open(request, timeout=MAX_REPLY_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{request.full_url}: {error}: {error.read().decode()}") from None


def start_all(*services):
    """Side by side."""
    for service in services:
        service.launch()
    for service in services:
        service.await_start()


class ChatService(Service):
    def chat(self, messages, tokens=4, **fields):
        return self.generate("/v1/chat/completions", tokens, {"messages": messages} | fields)

    def complete(self, prompt, tokens=1, **fields):
        """The prompt is text or token ids."""
        return self.generate("/v1/completions", tokens, {"prompt": prompt} | fields)

    def generate(self, path, tokens, fields):
        reply = self.ask(
            path, {"model": MODEL_NAME, "max_tokens": tokens, "temperature": 0} | fields
        )
        choice, usage = reply["choices"][0], reply["usage"]
        return Answer(
            host=reply["system_fingerprint"],
            text=choice["message"]["content"] if "message" in choice else choice["text"],
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
        )


class Host(ChatService):
    """An engine that publishes KV events, named after its folder. Its sidecar outlives a kill.

    `settings` are the connector's, `events` go in `--kv-events-config`, and `flags` are vLLM's.
    """

    def __init__(self, folder, model, sidecar_flags=(), settings=None, events=None, flags=()):
        super().__init__(folder)
        self.name = folder.name
        self.sidecar = Sidecar(folder, *sidecar_flags)
        self.events_endpoint = f"tcp://127.0.0.1:{free_port()}"
        self.replay_endpoint = f"tcp://127.0.0.1:{free_port()}"
        self.model, self.flags = model, flags
        self.settings = ALWAYS_LOAD | (settings or {})
        self.events = {
            "enable_kv_cache_events": True,
            "endpoint": self.events_endpoint.replace("127.0.0.1", "*"),  # or vLLM would connect
            "replay_endpoint": self.replay_endpoint,
        } | (events or {})

    def __exit__(self, *_):
        self.kill()
        self.sidecar.kill()

    def launch(self):
        if not self.sidecar.process:
            self.sidecar.start()
        transfer = with_connector(self.sidecar.socket, self.settings)["kv_transfer_config"]
        flags = ["--host", "127.0.0.1", "--port", self.port, "--served-model-name", MODEL_NAME]
        flags += ["--dtype", "float32", "--enforce-eager", "--max-model-len", 2048]
        flags += ["--block-size", BLOCK_TOKENS, "--kv-cache-memory-bytes", 64 << 20]
        flags += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
        flags += ["--enable-scale-out"]  # for /render, where vllm-router gets a chat's token ids
        flags += ["--fingerprint-mode", "custom", "--fingerprint-value", self.name]
        flags += ["--kv-transfer-config", json.dumps(transfer)]
        flags += ["--kv-events-config", json.dumps(self.events), *self.flags]
        env = {
            "HF_HUB_OFFLINE": "1",
            "TORCH_COMPILE_DISABLE": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a worker process would import it all again
            "OMP_NUM_THREADS": "1",
        }
        return self.spawn("vllm.entrypoints.cli.main", "serve", self.model, *flags, env=env)

    def token_ids(self, messages):
        """Of the prompt that a chat becomes."""
        return self.ask("/tokenize", {"model": MODEL_NAME, "messages": messages})["tokens"]

    def reset_prefix_cache(self, connector=False):
        """It also waits for the saves."""
        path = f"/reset_prefix_cache?reset_external={json.dumps(connector)}"
        eventually(lambda: self.ask(path, {})["success"], "vLLM resets its cache")
        await_saves(self.sidecar)


class DynamoIndexer(Service):
    """It only answers queries. Each start registers the hosts, which need not be running."""

    def __init__(self, folder, hosts, replay=True):
        super().__init__(folder)
        self.hosts, self.replay = list(hosts), replay

    def launch(self):
        return self.spawn("dynamo.indexer", "--port", self.port)

    def await_start(self):
        super().await_start()
        for host in self.hosts:
            self.register(host)
        return self

    def identify(self, host):
        return {"instance_id": self.hosts.index(host), "model_name": MODEL_NAME}

    def register(self, host):
        source = {"endpoint": host.events_endpoint, "block_size": BLOCK_TOKENS}
        if self.replay:
            source["replay_endpoint"] = host.replay_endpoint
        self.ask("/register", self.identify(host) | source)

    def unregister(self, host):
        self.ask("/unregister", self.identify(host))

    def held(self, token_ids, **fields):
        """By the name of each host. The fields are `lora_name` and `cache_salt`."""
        query = {"model_name": MODEL_NAME, "token_ids": token_ids} | fields
        found = self.ask("/query", query)["instances"]
        return {
            host.name: Held(*(found.get(str(number), {}).get(tier, 0) for tier in Held._fields))
            for number, host in enumerate(self.hosts)
        }


class VllmRouter(ChatService):
    """With `kv_aware`. Its start ends only once the hosts answer."""

    def __init__(self, folder, hosts, replay=True, flags=()):
        super().__init__(folder)
        self.hosts, self.replay, self.flags = list(hosts), replay, flags
        self.metrics_port = free_port()

    def launch(self):
        flags = ["--host", "127.0.0.1", "--port", self.port, "--policy", "kv_aware"]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", self.metrics_port]
        flags += ["--kv-event-model", MODEL_NAME, "--kv-event-block-size", BLOCK_TOKENS]
        # By default it would take two minutes to trust a restarted engine again.
        flags += ["--health-check-interval-secs", 1, "--health-success-threshold", 1]
        flags += ["--worker-startup-check-interval", 1, "--disable-circuit-breaker"]
        flags += ["--log-level", "debug"]
        flags += ["--worker-urls", *(host.url for host in self.hosts)]
        for host in self.hosts:
            flags += ["--kv-event-source", f"{host.url}={host.events_endpoint}"]
            if self.replay:
                flags += ["--kv-event-replay-source", f"{host.url}={host.replay_endpoint}"]
        return self.spawn("vllm_router.launch_router", *flags, *self.flags)

    def await_start(self):
        return super().await_start().await_hosts()

    def await_announcements(self):
        """It cannot be asked what it knows. So this waits until its log shows a greeting and more
        from each host, and then no further batch for a while."""

        def batches():
            lines = [line for line in self.log.splitlines() if "live sequence advanced" in line]
            return [sum(host.url in line for line in lines) for host in self.hosts]

        def have_ended():
            before = batches()
            time.sleep(2)
            return min(before) >= 2 and batches() == before

        eventually(have_ended, "the router has been told of both hosts", MAX_START_SECONDS)

    def await_hosts(self):
        """Until it holds every host healthy, as it must again after they have restarted."""

        def healthy():
            return {each["url"] for each in self.ask("/workers")["workers"] if each["is_healthy"]}

        urls = {host.url for host in self.hosts}
        eventually(lambda: healthy() == urls, "all hosts are healthy", MAX_START_SECONDS)
        return self
