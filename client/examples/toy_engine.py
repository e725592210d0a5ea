"""A toy engine with a whole connector. It answers the prompt on its standard input.

A token is a word, and the "model" is a hash. As in a real model, a token's KV depends on every
earlier token, and the answer depends on all the KV. So one wrong byte changes the answer.
docs/connectors.md explains the code.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import sys

import kvring

LAYERS = 4
BLOCK_TOKENS = 4
TOKEN_BYTES = 256  # in one layer
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
MAX_BLOCKS = 1024
LAYER_BYTES = MAX_BLOCKS * BLOCK_BYTES
# A real connector waits no longer than computing would take.
LOOKUP_SECONDS = 10


class Engine:
    """It serves one request at a time, so a prompt's block number n lies in its block n."""

    def __init__(self, model: str) -> None:
        self.model = model
        memory = kvring.alloc(LAYERS * LAYER_BYTES)
        self.layers = [memory[i * LAYER_BYTES : (i + 1) * LAYER_BYTES] for i in range(LAYERS)]

    def compute(self, tokens: list[str], start: int) -> str:
        """Fills in the KV from token number `start` on, and gives the answer."""
        answer = hashlib.sha256()
        for number, layer in enumerate(self.layers):
            for position in range(start, len(tokens)):
                at = position * TOKEN_BYTES
                before = layer[max(at - TOKEN_BYTES, 0) : at].hex()
                inputs = f"{self.model} {number} {before} {tokens[position]}".encode()
                layer[at : at + TOKEN_BYTES] = hashlib.shake_128(inputs).digest(TOKEN_BYTES)
            answer.update(layer[: len(tokens) * TOKEN_BYTES])
        return answer.hexdigest()[:8]


def block_keys(tokens: list[str]) -> list[bytes]:
    keys, parent = [], b""
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block = json.dumps(tokens[end - BLOCK_TOKENS : end]).encode()
        parent = hashlib.sha256(parent + block).digest()
        keys.append(parent)
    return keys


def unchained_keys(tokens: list[str]) -> list[bytes]:
    """Wrong on purpose: each key knows only its own block's tokens."""
    starts = range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS)
    return [block_keys(tokens[start : start + BLOCK_TOKENS])[0] for start in starts]


def attach(engine: Engine, key_scheme: str) -> kvring.Cache:
    tensors = [layer.cast("B", (MAX_BLOCKS, BLOCK_BYTES)) for layer in engine.layers]
    return kvring.attach(tensors, factors={"model": engine.model, "keys": key_scheme})


def load(cache: kvring.Cache, keys: list[bytes]) -> tuple[int, kvring.Sources | None]:
    with cache.lookup(keys, timeout=LOOKUP_SECONDS).wait() as hit:
        try:
            return cache.load(hit, range(hit.count)).wait(), hit.sources
        except kvring.Error:
            return 0, None


def save(cache: kvring.Cache, keys: list[bytes], first: int) -> None:
    parent = keys[first - 1] if first else None
    with contextlib.suppress(kvring.Error):
        cache.save(keys[first:], range(first, len(keys)), parent).wait()


def serve(engine: Engine, cache: kvring.Cache, tokens: list[str], keys: list[bytes]) -> None:
    loaded, sources = load(cache, keys[: (len(tokens) - 1) // BLOCK_TOKENS])
    answer = engine.compute(tokens, loaded * BLOCK_TOKENS)
    save(cache, keys, loaded)

    tiers = [name for name, count in sources._asdict().items() if count] if sources else []
    place = f" from {' and '.join(tiers)}" if tiers else ""
    print(f"{loaded * BLOCK_TOKENS} of {len(tokens)} tokens loaded{place}; answer {answer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="toy", help="another name computes other KV")
    parser.add_argument("--unchained", action="store_true", help="show what wrong keys do")
    options = parser.parse_args()
    tokens = sys.stdin.read().split()
    if not 0 < len(tokens) <= MAX_BLOCKS * BLOCK_TOKENS:
        sys.exit(f"the prompt has {len(tokens)} words; give 1 to {MAX_BLOCKS * BLOCK_TOKENS}")

    engine = Engine(options.model)
    keys = unchained_keys(tokens) if options.unchained else block_keys(tokens)
    with attach(engine, "unchained" if options.unchained else "chained") as cache:
        if problem := cache.status().problem:
            print(f"serving without the cache: {problem}", file=sys.stderr)
        serve(engine, cache, tokens, keys)


if __name__ == "__main__":
    main()
