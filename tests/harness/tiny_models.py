"""Models of real architectures with a few small layers of random weights, in a folder."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 1000
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,  # large, so that each token depends on all before it
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
KINDS = {
    "llama": {"head_dim": 64},
    "ministral": {
        "head_dim": 64,
        "sliding_window": 150,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "architectures": ["MistralForCausalLM"],
    },
    "qwen3_moe": {
        "head_dim": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 64,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "deepseek_v2": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
}


def make_model(folder, kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **COMMON | KINDS[kind] | changes)
    architectures = config.architectures
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if architectures:  # by which vLLM knows it
        config.architectures = architectures
        config.save_pretrained(folder)
    return str(folder)


def make_adapter(folder, seed):
    """A LoRA for the values of the llama above."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": torch.randn(
            shape
        )
        / 4
        for layer in range(4)
        for half, shape in (("A", (8, 128)), ("B", (128, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def make_eagle(folder):
    """A drafter for the llama above: one of its layers, behind EAGLE's projection."""
    config = AutoConfig.for_model("llama", **COMMON | KINDS["llama"] | {"num_hidden_layers": 1})
    weights = AutoModelForCausalLM.from_config(config).model.state_dict()
    weights = {
        name: value
        for name, value in weights.items()
        if "input_layernorm" not in name and name != "norm.weight"
    }
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    save_file(weights | {"fc.weight": torch.randn(128, 256) / 16}, folder / "model.safetensors")
    return str(folder)
