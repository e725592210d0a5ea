"""The time of the scheduler's calls into the connector, in real vLLM. Run it by make bench-vllm."""

from __future__ import annotations

import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Without the first four, vLLM reaches for addresses outside this machine.
os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the scheduler is in this process
}

from vllm import LLM, SamplingParams

CONNECTOR = {
    "kv_connector": "KvringConnector",
    "kv_connector_module_path": "kvring.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}
CALLS = ("get_num_new_matched_tokens", "update_state_after_alloc", "build_connector_meta")
HIT_TOKENS = 32_000
BLOCK_TOKENS = 32  # the least that the CPU back end takes
ROUNDS = 101
MAX_WARM_UP_SECONDS = 120


def start(folder: Path) -> LLM:
    """With one small layer, so that so long a prompt can be computed at all."""
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1000}
    model |= {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1}
    model |= {"intermediate_size": 64, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(model))
    return LLM(
        str(folder),
        dtype="float32",
        enforce_eager=True,
        kv_transfer_config=CONNECTOR,
        kv_cache_memory_bytes=110 << 20,
        load_format="dummy",
        skip_tokenizer_init=True,
        block_size=BLOCK_TOKENS,
        max_model_len=32768,
        enable_prefix_caching=False,
    )


def hits_whole(engine: LLM, prompt: list[int]) -> bool:
    (output,) = engine.generate(
        [{"prompt_token_ids": prompt}], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False
    )
    return bool(output.num_cached_tokens == HIT_TOKENS)


def time_calls(owner: Any, name: str, seconds: dict[str, list[float]]) -> None:
    method: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        seconds[name].append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed)


def measure(engine: LLM) -> dict[str, list[float]]:
    """For each request that hit whole, its longest call of each kind and their sum, in ms."""
    prompt = random.choices(range(10, 1000), k=HIT_TOKENS + 1)
    deadline = time.monotonic() + MAX_WARM_UP_SECONDS
    while not hits_whole(engine, prompt):
        if time.monotonic() > deadline:
            raise SystemExit(f"A repeated prompt did not hit within {MAX_WARM_UP_SECONDS} s.")
    spent: dict[str, list[float]] = defaultdict(list)
    connector = engine.llm_engine.engine_core.engine_core.scheduler.connector
    for name in CALLS:
        time_calls(connector, name, spent)
    time_calls(connector._scheduler._lookups, "pin", spent)  # within vLLM's allocate_slots
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        spent.clear()
        if hits_whole(engine, prompt):
            for name, seconds in spent.items():
                samples[f"longest {name}"].append(max(seconds) * 1000)
                samples[f"all {name}"].append(sum(seconds) * 1000)
    return samples


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        samples = measure(start(Path(folder)))
    hits = len(samples[f"all {CALLS[0]}"])
    print(f"{hits} of {ROUNDS} requests hit all {HIT_TOKENS:,} tokens.")
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4)
        print(f"{name:36} {median:.4g} ms  (quartiles {low:.4g} to {high:.4g})")


if __name__ == "__main__":
    main()
