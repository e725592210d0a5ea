"""The models, and the sizes that follow from each. Running this module fetches the real one."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BLOCK_TOKENS = 32  # the least that the CPU back end takes
CONCURRENCY = 2
MAX_ANSWER_TOKENS = 8
VOCABULARY = range(10, 1000)  # ordinary tokens in both models

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS, _HEADS, _HEAD_SIZE, _HIDDEN = 4, 16, 256, 32


@dataclass(frozen=True)
class Model:
    title: str
    locate: Callable[[Path], str]  # given a scratch folder, returns what `vllm serve` takes
    token_bytes: int  # of KV, in float32
    context_tokens: int  # the longest prompt
    chat_rounds: int
    agent_rounds: int
    sweep_seconds: float  # for the longest hit

    @property
    def max_tokens(self) -> int:
        return self.context_tokens + BLOCK_TOKENS

    @property
    def own_cache_bytes(self) -> int:
        """Room for the running requests and for vLLM's null block, so that none is preempted."""
        return (CONCURRENCY * self.max_tokens + BLOCK_TOKENS) * self.token_bytes

    @property
    def cache_bytes(self) -> int:
        return 12 * self.context_tokens * self.token_bytes


def _fetch_smollm2() -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(_SMOLLM2, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def _write_kv_heavy(scratch: Path) -> str:
    """A Llama that is nearly all attention, with the KV bytes a token of Llama-3.1-8B."""
    from safetensors.numpy import save_file

    generator, width = np.random.default_rng(0), _HEADS * _HEAD_SIZE

    def matrix(rows: int, columns: int, gain: float = 1) -> np.ndarray:
        return generator.normal(0, gain / columns**0.5, (rows, columns)).astype(np.float32)

    norm = np.ones(_HIDDEN, np.float32)
    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY.stop, _HIDDEN, _HIDDEN**0.5),
        "model.norm.weight": norm,
        "lm_head.weight": matrix(VOCABULARY.stop, _HIDDEN, 3),
    }
    for layer in range(_LAYERS):
        # With the usual small weights the answer would follow from the last token, and wrong KV
        # would go unseen. These gains let each head pick a few tokens from anywhere in the prompt,
        # and let what it reads weigh as much as the token's own embedding.
        parts = {
            "self_attn.q_proj": matrix(width, _HIDDEN, 3),
            "self_attn.k_proj": matrix(width, _HIDDEN),
            "self_attn.v_proj": matrix(width, _HIDDEN),
            "self_attn.o_proj": matrix(_HIDDEN, width, 2),
            "mlp.gate_proj": matrix(_HIDDEN, _HIDDEN),
            "mlp.up_proj": matrix(_HIDDEN, _HIDDEN),
            "mlp.down_proj": matrix(_HIDDEN, _HIDDEN),
            "input_layernorm": norm,
            "post_attention_layernorm": norm,
        }
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY.stop,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "head_dim": _HEAD_SIZE,
        "hidden_size": _HIDDEN,
        "intermediate_size": _HIDDEN,
        "max_position_embeddings": 4096,
    }
    folder = scratch / "kv-heavy"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return str(folder)


MODELS = {
    "kv-heavy": Model(
        "KV-heavy",
        _write_kv_heavy,
        token_bytes=_LAYERS * _HEADS * _HEAD_SIZE * 2 * 4,
        context_tokens=1024,
        chat_rounds=16,
        agent_rounds=12,
        sweep_seconds=24,
    ),
    "smollm2": Model(
        "SmolLM2",
        lambda _: _SMOLLM2,
        token_bytes=30 * 3 * 64 * 2 * 4,
        context_tokens=512,
        chat_rounds=8,
        agent_rounds=6,
        sweep_seconds=8,
    ),
}

if __name__ == "__main__":
    _fetch_smollm2()
