"""Why an answer ended. vLLM parses tool calls in another process, so this goes by their tokens."""

from __future__ import annotations

import logging
from typing import Any, Literal

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

logger = logging.getLogger("vllm.kvring")

Ending = Literal["tool_call", "end_of_turn"]

# Models open or end a tool call with one of these, where it is a single token of theirs.
_TOOL_CALL_MARKERS = (
    "<tool_call>",
    "<tool_calls>",
    "<|tool_call>",
    "<|tool_call|>",
    "<|tool_call_start|>",
    "<|tool_calls_section_begin|>",
    "<|call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "<\uff5ctool\u2581calls\u2581begin\uff5c>",
    "<\uff5ctool_calls_begin\uff5c>",
    "\uff5cDSML\uff5c",
    "<minimax:tool_call>",
    "<seed:tool_call>",
    "<longcat_tool_call>",
    "<start_function_call>",
)


def _vocabulary(config: Any) -> dict[str, int]:
    """The engine has loaded the same tokenizer for structured outputs, unless it has none."""
    try:
        tokenizer = cached_tokenizer_from_config(config.model_config)
        return {} if tokenizer is None else tokenizer.get_vocab()
    except Exception as error:  # a tokenizer may be the model's own code
        logger.warning("kvring: tool calls cannot be told without the vocabulary: %s", error)
        return {}


class Endings:
    def __init__(self, config: Any) -> None:
        vocabulary = _vocabulary(config)
        self._markers = {vocabulary[text] for text in _TOOL_CALL_MARKERS if text in vocabulary}

    def of(self, request: Any) -> Ending | None:
        """None if it was cut off, or if this model's tool calls look like any other text."""
        if not self._markers or request.status != RequestStatus.FINISHED_STOPPED:
            return None
        if request.sampling_params is None:  # it is pooled, and has no answer
            return None
        return "end_of_turn" if self._markers.isdisjoint(request.output_token_ids) else "tool_call"
