"""Small models of transformers in this process, and plain `generate` to compare with."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.tiny_models import COMMON, KINDS, VOCABULARY

GREEDY = {"do_sample": False, "max_new_tokens": 4}


class AdaptedLayer(torch.nn.Module):
    """Stands in for a layer of PEFT, and keeps its state under the same names."""

    def __init__(self, base):
        super().__init__()
        self.base_layer, self._active_adapter, self.scaling = base, ["a"], {"a": 2.0, "b": 3.0}
        self.gain = torch.nn.Parameter(torch.ones(base.out_features))

    def forward(self, hidden):
        return self.base_layer(hidden) * self.gain * self.scaling[self._active_adapter[0]]


def build(kind="llama", seed=0, auto=AutoModelForCausalLM, **changes):
    torch.manual_seed(seed)
    options = COMMON | {"num_hidden_layers": 4, "eos_token_id": None} | KINDS.get(kind, {})
    return auto.from_config(AutoConfig.for_model(kind, **options | changes)).eval()


def text(length, seed=0):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


def left_padded(*rows):
    width = max(row.shape[1] for row in rows)
    tokens = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def run(generate, *args, **options):
    torch.manual_seed(1)
    return generate(*args, **GREEDY | options, return_dict_in_generate=True, output_logits=True)


def assert_same(output, plain):
    assert output.sequences.tolist() == plain.sequences.tolist()
    torch.testing.assert_close(output.logits, plain.logits, atol=2e-3, rtol=0)


def hit_tokens(cache):
    return sum(count for name, count in cache.stats.items() if name.startswith("hit_tokens"))


def loaded(model, *args, cache_salt=None, **options):
    """The tokens that a call loads. Its tokens and logits must be those of plain `generate`."""
    before = hit_tokens(model.generate)
    output = run(model.generate, *args, cache_salt=cache_salt, **options)
    assert_same(output, run(type(model).generate, model, *args, **options))
    return hit_tokens(model.generate) - before
