"""One call of `generate`, seen from hooks on the model's forward pass.

The hooks see what the model is really given, after `generate` has made masks, positions and beams.
Before the first pass they fill the empty KV cache and shorten the input. Then they note each token
that is fed, so that the answer can be saved with the prompt.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch

from kvring.connector.costs import Step
from kvring.transformers import checks
from kvring.transformers.identity import BLOCK_TOKENS, block_keys

if TYPE_CHECKING:
    from kvring.transformers.prefix_cache import PrefixCache

_PER_TOKEN_INPUTS = ("input_ids", "position_ids", "cache_position")


class Generation:
    def __init__(self, owner: PrefixCache, prompt_length: int, salt: str | None) -> None:
        self._owner, self._prompt_length, self._salt = owner, prompt_length, salt
        self._thread: int | None = threading.get_ident()  # None once it has finished
        self._fed: list[Any] = []  # the input_ids of each pass
        self._length = 0
        self._kv: list[Any] = []  # of exactly those tokens; empty during a pass

    def _is_mine(self) -> bool:
        """Hooks belong to the model, so they also see the passes of other threads."""
        return not torch.compiler.is_compiling() and self._thread == threading.get_ident()

    def before_pass(self, _: Any, args: Any, inputs: Any = None) -> Any:
        if not self._is_mine():
            return None
        if not self._fed:
            return args, self._begin(inputs)
        if self._is_next_step(inputs):
            self._fed.append(inputs["input_ids"])
            self._length += 1
            self._kv = []  # or the pass would need room for both the old and the new tensors
        else:
            self.finish()
        return None

    def after_pass(self, *_: Any) -> None:
        if not (self._is_mine() and self._fed):
            return
        self._kv = checks.kv_of(self._past)
        if len(self._fed) == 1:
            self._kv[-1][0, 0, -1, 0].item()  # waits for a GPU, so that the time is true
            self._owner.prefill_ended(id(self))

    def _begin(self, inputs: dict[str, Any]) -> dict[str, Any]:
        owner = self._owner
        with owner.or_uncached():
            self._pads = checks.check_inputs(inputs, self._prompt_length, owner.length_limit)
            self._root, self._terms = owner.root_key(self._salt), owner.retention(self._salt)
            # The last token is always computed, since no block holds its logits.
            prompts = inputs["input_ids"][:, : self._prompt_length - 1].tolist()
            keys = [
                block_keys(self._root, row[pad:])
                for row, pad in zip(prompts, self._pads, strict=True)
            ]
            kv, skipped = owner.load(keys, self._pads)
            self._fed, self._past = [inputs["input_ids"]], inputs["past_key_values"]
        if not self._fed:
            self._thread = None
            return inputs
        self._skipped, self._length = skipped, self._fed[0].shape[1]
        for layer in range(len(kv) // 2):
            self._past.update(kv.pop(0), kv.pop(0), layer)  # it copies, so each is freed in turn
        step = Step()
        for _ in self._pads:
            step.add_prefill(skipped, self._length)
        owner.prefill_began(id(self), step)
        return inputs | {
            name: inputs[name][..., skipped:].contiguous()
            for name in _PER_TOKEN_INPUTS
            if inputs.get(name) is not None
        }

    def _is_next_step(self, inputs: dict[str, Any]) -> bool:
        """Beam search reorders the KV and assisted decoding crops it. Both make new tensors."""
        tokens = inputs.get("input_ids")
        return (
            inputs.get("past_key_values") is self._past
            and list(map(id, self._kv)) == list(map(id, checks.kv_of(self._past)))
            and getattr(tokens, "shape", None) == (len(self._pads), 1)
            and self._length + 1 < self._owner.length_limit
        )

    def finish(self) -> None:
        """Saves what has been followed so far, and follows no further."""
        kv, self._kv, self._thread = self._kv, [], None
        if not kv:
            return
        with self._owner.or_uncached():
            rows = {}  # by their last key, since beams and samples repeat a prompt
            for row, tokens in enumerate(torch.cat(self._fed, dim=1).tolist()):
                pad = self._pads[row]
                while len(tokens) > self._prompt_length and tokens[-2:] == [tokens[-1]] * 2:
                    tokens.pop()  # a row that ends early is fed padding
                keys = block_keys(self._root, tokens[pad:])
                start = max(self._skipped - pad, 0) // BLOCK_TOKENS
                if start < len(keys):
                    rows[keys[-1]] = keys, start, [part[row, :, pad:] for part in kv]
            if rows and self._owner.root_key(self._salt) != self._root:
                raise checks.UncachedError("its adapter was switched during the call")
            for keys, start, parts in rows.values():
                self._owner.save(keys, start, parts, self._terms)
