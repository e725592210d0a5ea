"""One `vllm serve`, and its HTTP client."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from report.store import free_port, listens
from serving.models import BLOCK_TOKENS, CONCURRENCY, Model
from serving.processes import Server
from serving.results import Reply, Request

_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    "TORCH_COMPILE_DISABLE": "1",  # the sampler would compile a kernel for log probabilities
}
_COUNTERS = {
    "vllm:external_prefix_cache_hits_total": "connector_hit_tokens",
    "vllm:kvring_hit_tokens_total": "kvring_hit_tokens",
    "vllm:kvring_declined_tokens_total": "kvring_declined_tokens",
}
_MAX_REPLY_SECONDS = 120


class Engine:
    def __init__(
        self,
        model: Model,
        location: str,
        connector: dict[str, Any] | None,
        environment: dict[str, str],
        log: Path,
        flags: Sequence[object] = (),
    ) -> None:
        self._port = free_port()
        command: list[object] = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        command += [location, "--host", "127.0.0.1", "--port", self._port]
        command += ["--dtype", "float32", "--enforce-eager", "--skip-tokenizer-init"]
        command += ["--max-model-len", model.max_tokens, "--block-size", BLOCK_TOKENS]
        command += ["--enable-prefix-caching", "--kv-cache-memory-bytes", model.own_cache_bytes]
        command += ["--max-num-batched-tokens", CONCURRENCY * model.max_tokens]
        command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log", *flags]
        if connector:
            common = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
            command += ["--kv-transfer-config", json.dumps(common | connector)]
        self.server = Server(command, log, _ENVIRONMENT | environment)
        self._http = aiohttp.ClientSession(
            f"http://127.0.0.1:{self._port}",
            timeout=aiohttp.ClientTimeout(total=_MAX_REPLY_SECONDS),
            raise_for_status=True,
        )

    async def wait_until_up(self) -> None:
        await self.server.wait_until(listens(self._port))

    async def stop(self) -> None:
        self.server.stop()
        await self._http.close()

    async def complete(self, request: Request) -> Reply:
        body = json.dumps(
            {
                "prompt": request.prompt,
                "max_tokens": request.answer_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "logprobs": 0,
                "return_tokens_as_token_ids": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )
        reply = Reply(0, len(request.prompt), 0, [], [])
        headers = {"Content-Type": "application/json"}
        start = time.perf_counter()
        async with self._http.post("/v1/completions", data=body, headers=headers) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    seconds = time.perf_counter() - start
                    _add_event(reply, json.loads(line.removeprefix(b"data: ")), seconds)
        if len(reply.tokens) != request.answer_tokens:
            raise RuntimeError(f"got {len(reply.tokens)} of {request.answer_tokens} tokens")
        return reply

    async def complete_all(self, requests: Sequence[Request]) -> list[Reply]:
        """A closed loop: each request starts, in order, as soon as there is room for it."""
        room = asyncio.Semaphore(CONCURRENCY)
        conversations: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

        async def complete(request: Request) -> Reply:
            key = request.conversation
            async with asyncio.Lock() if key is None else conversations[key], room:
                return await self.complete(request)

        return await asyncio.gather(*map(complete, requests))

    async def empty_own_cache(self) -> None:
        """vLLM refuses while blocks are held, as a peer's are until it has saved them."""
        deadline = time.monotonic() + _MAX_REPLY_SECONDS
        while time.monotonic() < deadline:
            async with self._http.post("/reset_prefix_cache") as response:
                if (await response.json())["success"]:
                    return
            await asyncio.sleep(0.002)
        raise RuntimeError(f"the connector still held blocks after {_MAX_REPLY_SECONDS} s")

    async def counters(self) -> dict[str, float]:
        """Each summed over its labels, and also as NAME:TIER. One that is absent is 0."""
        async with self._http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        sums = dict.fromkeys(_COUNTERS.values(), 0.0)
        for sample in (sample for family in families for sample in family.samples):
            if name := _COUNTERS.get(sample.name):
                sums[name] += sample.value
                if tier := sample.labels.get("tier"):
                    sums[f"{name}:{tier}"] = sums.get(f"{name}:{tier}", 0) + sample.value
        return sums


def _add_event(reply: Reply, event: dict[str, Any], seconds: float) -> None:
    if "error" in event:
        raise RuntimeError(event["error"]["message"])
    for choice in event["choices"]:
        if not reply.tokens:
            reply.first_token_seconds = seconds
        chosen = choice["logprobs"]
        reply.tokens += [int(token.removeprefix("token_id:")) for token in chosen["tokens"]]
        reply.logprobs += chosen["token_logprobs"]
    if details := (event.get("usage") or {}).get("prompt_tokens_details"):
        reply.cached_tokens = details["cached_tokens"]
