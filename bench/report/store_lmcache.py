"""LMCache's multiprocess server, through the adapters that its vLLM connector uses."""

from __future__ import annotations

import os
import sys
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from report.shapes import Shape
from report.store import STORE_BYTES, Store, free_port, listens


class ServerCopies(Store):
    """The server maps the engine's tensors, as kvring does."""

    mode = "lmcache_driven"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.version, port = version("lmcache"), free_port()
        flags = ["--host", "127.0.0.1", "--port", port, "--supported-transfer-mode", self.mode]
        flags += [
            "--l1-size-gb",
            STORE_BYTES / 2**30,
            "--no-l1-use-lazy",
            "--eviction-policy",
            "LRU",
        ]
        flags += ["--disable-observability", "--max-workers", len(os.sched_getaffinity(0))]
        if self.mode == "engine_driven":
            flags += ["--shm-name", folder.name]
        self.start([sys.executable, "-m", "lmcache.v1.multiprocess.server", *flags], listens(port))
        self._url = f"tcp://127.0.0.1:{port}"

    def connect(self, shape: Shape, blocks: int) -> Client:
        self._last = Client(self._url, self.mode, shape, blocks)
        return self._last

    def settle(self) -> None:
        """The server answers a save first, and commits it in a thread that wakes every 5 ms."""
        if self.mode == "lmcache_driven":
            time.sleep(0.05)

    def clear(self) -> None:
        if not self._last.scheduler.reset_cache():
            raise RuntimeError("reset_cache failed")


class EngineCopies(ServerCopies):
    """The engine maps the server's pool. This is the default without a GPU."""

    mode = "engine_driven"


class Client:
    def __init__(self, url: str, mode: str, shape: Shape, blocks: int) -> None:
        settings = {
            "lmcache.mp.mp_transfer_mode": mode,
            "lmcache.mp.nonblocking_lookup_status": False,
        }
        ranks = adapters.ParallelStrategy(shape.is_mla, 1, 0, 1, 1, 1)
        common = (zmq.Context.instance(), f"model-{uuid.uuid4().hex}", shape.tokens, ranks)
        self.scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common, extra_config=settings)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, *common, extra_config=settings)
        layers = [
            torch.zeros(shape.layer(blocks), dtype=torch.bfloat16) for _ in range(shape.layers)
        ]
        self._worker.register_kv_caches(
            {f"layer.{number}": layer for number, layer in enumerate(layers)},
            layout_hints={"kv_layout": "NHD"},
        )
        # Only now, since registering may move the tensors into shared memory.
        words = (layer.view(torch.uint8).numpy().reshape(-1).view(np.uint64) for layer in layers)
        halves = shape.pieces // shape.layers
        self.pieces = [piece for layer in words for piece in layer.reshape(halves, blocks, -1)]
        self._block_tokens = shape.tokens

    def prepare(self, prompt: int, sources: list[int], targets: list[int]) -> None:
        count = len(sources) * self._block_tokens
        self._name, self._tokens = uuid.uuid4().hex, pack_token_ids([prompt, *range(1, count)])
        self._saving = adapters.LoadStoreOp(self._tokens, [sources], 0, count)
        self._loading = adapters.LoadStoreOp(self._tokens, [targets], 0, count)

    def save(self) -> None:
        name, worker = f"save-{self._name}", self._worker
        worker.submit_store_request(name, self._saving, worker.create_recorded_event())
        worker.store_futures[name].result()  # sleeps, where get_finished() would have to poll
        worker.get_finished({name})

    def load(self) -> None:
        name, worker = f"load-{self._name}", self._worker
        self.scheduler.maybe_submit_lookup_request(name, self._tokens)
        while (hit := self.scheduler.check_lookup_result(name)) is None:
            time.sleep(0.0001)
        if hit != self._loading.end:
            raise RuntimeError(f"{hit} of {self._loading.end} saved tokens hit")
        worker.submit_retrieve_request(name, self._loading, worker.create_recorded_event())
        worker.retrieve_futures[name][0].result()
        worker.get_finished(set())
        self.scheduler.cleanup_lookup_result(name)

    def close(self) -> None:
        self._worker.shutdown()
        self.scheduler.shutdown()
