"""Has SGLang continue the start of a text file, with kvring as its external cache. Run it twice."""

import argparse
import subprocess
import time
from pathlib import Path
from typing import Any

import sglang

PROMPT_TOKENS = 1800


def answer(engine: Any, prompt: list[int]) -> None:
    start = time.perf_counter()
    greedy = {"temperature": 0, "max_new_tokens": 16}
    chunks = engine.generate(input_ids=prompt, sampling_params=greedy, stream=True)
    first = next(chunks)
    seconds = time.perf_counter() - start
    last = [first, *chunks][-1]
    print(f"{last['meta_info']['cached_tokens']} of {len(prompt)} prompt tokens were cached")
    print(f"first token after {seconds:.2f} s; it goes on: {last['text']!r}", flush=True)
    engine.flush_cache()  # SGLang's own; it ends the saves that are under way


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--then", help="a shell command, after which it answers once more")
    arguments = parser.parse_args()
    engine = sglang.Engine(
        model_path="HuggingFaceTB/SmolLM2-135M-Instruct",
        page_size=16,
        enable_unified_cache_external_linker=True,
        unified_cache_external_linker_backend="dynamic",
        unified_cache_external_linker_config={
            "linker": "KvringLinker",
            "linker_module_path": "kvring.sglang",
        },
        # Suited to a small CPU.
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        max_total_tokens=4096,
        sleep_on_idle=True,
    )
    text = " ".join(arguments.file.read_text().split())
    prompt = engine.tokenizer_manager.tokenizer.encode(text)[:PROMPT_TOKENS]
    engine.generate("Warm up.", {"max_new_tokens": 1})

    answer(engine, prompt)
    if arguments.then:
        subprocess.run(arguments.then, shell=True, check=True)
        answer(engine, prompt)
    engine.shutdown()


if __name__ == "__main__":
    main()
