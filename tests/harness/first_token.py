"""`python -m harness.first_token DEVICE`: a model's first token, cold and then warm.

Each run is a process of its own, with kvring's default settings. The model is a Llama with random
weights, so nothing is downloaded. It fails unless the warm run loads its prompt, and both runs
give the output of plain `generate`.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.sidecar import Sidecar

# Layers, width and prompt tokens.
SIZES = {"cpu": (4, 256, 1024), "cuda": (12, 2048, 4096)}
NEW_TOKENS = 16


class Stopwatch:
    """A streamer. It is given the prompt, and then each token once that is in host memory."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        self.first_token_seconds = self.times[2] - self.times[0]


def run_model(device, socket):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import kvring.transformers

    layers, width, tokens = SIZES[torch.device(device).type]
    config = LlamaConfig(
        vocab_size=1000,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=width // 128,
        num_key_value_heads=max(width // 512, 1),
        max_position_embeddings=2 * tokens,
        initializer_range=1.5 / width**0.5,  # so that the output depends on the whole prompt
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):  # in float32, where rounding does not decide a token
        model = LlamaForCausalLM(config).eval()
        prompt = torch.randint(1000, (1, tokens + 1))

    def generate(**options):
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            **options,
        )
        return output[0, -NEW_TOKENS:].tolist()

    plain = generate()  # it also warms the kernels up
    with kvring.transformers.attach(model, socket=socket) as cache:
        output = generate(streamer=(stopwatch := Stopwatch()))
    return {
        "plain": plain,
        "output": output,
        "seconds": stopwatch.first_token_seconds,
        "tokens": tokens,
        "hit_tokens": cache.stats["hit_tokens:ram"],
    }


def run_process(device, socket):
    command = [sys.executable, "-m", "harness.first_token", device, socket]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def check(device):
    for package in ("torch", "transformers"):
        if not importlib.util.find_spec(package):
            sys.exit(f"the model needs {package}: {sys.executable} -m pip install {package}")
    with tempfile.TemporaryDirectory(prefix="kvring-test-", dir="/tmp") as folder:
        sidecar = Sidecar(Path(folder), "--pool-size", "512MiB").start()
        try:
            cold, warm = run_process(device, sidecar.socket), run_process(device, sidecar.socket)
        finally:
            sidecar.kill()
        for name, run, expected in (("cold", cold, 0), ("warm", warm, warm["tokens"])):
            print(
                f"{name}: first token after {1000 * run['seconds']:.1f} ms on {device}, with "
                f"{run['hit_tokens']} of {run['tokens'] + 1} prompt tokens from kvring"
            )
            if run["hit_tokens"] != expected:
                sys.exit(f"the {name} run should have loaded {expected} tokens\n{sidecar.log}")
            if run["output"] != cold["plain"]:
                sys.exit(f"the {name} run gave {run['output']}, and plain generate {cold['plain']}")
    print("the output is equal without kvring, cold and warm")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(run_model(*sys.argv[1:])))
    else:
        check(sys.argv[1])
