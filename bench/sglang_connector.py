"""SGLang with kvring against SGLang alone, with default settings, as ratios within one run.

Both servers stay up and take turns, so a change in the machine's pace reaches both. Two starts of
SGLang can differ by more than kvring costs, so one server also runs with its linker detached.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_TOKENS, LONG_PROMPTS = 2040, 3
BATCH, PROMPT_TOKENS, ANSWER_TOKENS = 2, 200, 8
ADMIN_KEY = "bench"  # for detaching the linker
FLAGS = (
    "--device cpu --dtype float32 --attention-backend torch_native --page-size 16 "
    "--max-total-tokens 4096 --skip-tokenizer-init --skip-server-warmup --sleep-on-idle "
    f"--admin-api-key {ADMIN_KEY}"
)
KVRING_FLAGS = (
    "--enable-unified-cache-external-linker --unified-cache-external-linker-backend dynamic "
    "--unified-cache-external-linker-config "
    '{"linker":"KvringLinker","linker_module_path":"kvring.sglang"}'
)


class Server:
    def __init__(self, flags: str, log: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        command = f"-m sglang.launch_server --model-path {MODEL} --port {self._port} {flags}"
        self._log = log
        self._process = subprocess.Popen([sys.executable, *command.split()], stdout=log, stderr=log)

    def _call(self, path: str, body: object, method: str = "POST") -> bytes:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        address, data = f"http://127.0.0.1:{self._port}/{path}", json.dumps(body).encode()
        request = urllib.request.Request(address, data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return bytes(reply.read())

    def warm_up(self, prompts: list[list[int]]) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(OSError):
                self.generate(prompts, ANSWER_TOKENS)
                return
            time.sleep(0.5)
        self._log.seek(0)
        sys.exit(f"SGLang did not start:\n{self._log.read()}")

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, list[Any], int]:
        """The seconds, the answers and the cached tokens."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        began = time.perf_counter()
        reply = self._call("generate", {"input_ids": prompts, "sampling_params": sampling})
        seconds, answers = time.perf_counter() - began, json.loads(reply)
        cached = sum(answer["meta_info"]["cached_tokens"] for answer in answers)
        return seconds, [answer["output_ids"] for answer in answers], cached

    def end_saves(self) -> None:
        self._call("flush_cache?timeout=60", {})

    def with_linker(self, is_attached: bool) -> Server:
        """And with its own cache emptied."""
        self.end_saves()
        self._call("unified-cache/external-linker", {}, "PUT" if is_attached else "DELETE")
        self.end_saves()  # after the step in which the connector attaches
        return self

    def kill(self) -> None:
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def serving(flags: str) -> Iterator[Server]:
    with tempfile.TemporaryFile("w+") as log:
        server = Server(flags, log)
        try:
            yield server
        finally:
            server.kill()


def median_of(ratios: list[float]) -> str:
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return f"{np.median(ratios):.3f} ({low:.3f} to {high:.3f} over {len(ratios)} rounds)"


def paces(seconds: float, prompts: Callable[[], Any], server: Callable[[bool], Server]) -> str:
    """Of the server with kvring, over that without. They take turns to go first."""
    ratios: list[float] = []
    until = time.monotonic() + seconds
    while time.monotonic() < until or len(ratios) % 2:
        batch, turns = prompts(), (True, False) if len(ratios) % 2 else (False, True)
        took = {turn: server(turn).generate(batch, ANSWER_TOKENS)[0] for turn in turns}
        ratios.append(took[False] / took[True])
    return median_of(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=90, help="of each comparison without hits")
    seconds = parser.parse_args().seconds
    generator = np.random.default_rng(0)

    def prompts(count: int, tokens: int) -> list[list[int]]:
        return list(generator.integers(10, 40000, (count, tokens)).tolist())

    long_prompts, speedups, limits = prompts(LONG_PROMPTS, LONG_TOKENS), [], []
    with serving(FLAGS) as alone:
        with serving(f"{FLAGS} {KVRING_FLAGS}") as cached:
            for server in (alone, cached):
                server.warm_up(prompts(BATCH, PROMPT_TOKENS))
            batch = functools.partial(prompts, BATCH, PROMPT_TOKENS)
            pace = paces(seconds, batch, lambda has_kvring: cached if has_kvring else alone)
            print(f"Throughput when nothing hits, of SGLang's alone: {pace}", flush=True)
            pace = paces(seconds, batch, cached.with_linker)
            print(f"The same, of that server's with its linker detached: {pace}", flush=True)
            cached.with_linker(True)
            for prompt in long_prompts:
                cached.generate([prompt], 1)
            cached.end_saves()

        with serving(f"{FLAGS} {KVRING_FLAGS}") as restarted:
            restarted.warm_up(prompts(1, PROMPT_TOKENS))
            for prompt in long_prompts:
                computed, expected, _ = alone.generate([prompt], 1)
                own = alone.generate([prompt], 1)[0]  # from SGLang's own cache, which no load beats
                loaded, answer, hit = restarted.generate([prompt], 1)
                if answer != expected:
                    sys.exit(f"The first token was {answer} with kvring, and {expected} without")
                print(
                    f"{hit} of {LONG_TOKENS} tokens hit: {loaded:.3f} s, for {computed:.3f} s "
                    f"computed and {own:.3f} s from SGLang's own cache"
                )
                speedups.append(computed / loaded)
                limits.append(computed / own)
    print(f"First token after a restart, times sooner than computed: {median_of(speedups)}")
    print(f"The same from SGLang's own cache, without a restart: {median_of(limits)}")


if __name__ == "__main__":
    main()
