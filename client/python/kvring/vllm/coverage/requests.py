"""Every field of a request, and what it means for the request's keys and loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvring.vllm.coverage.rules import (
    Rule,
    Verdict,
    harmless,
    rules,
    say_unknown,
    table,
    unknown_values,
)

# The pooling tasks that give one result for a whole prompt.
_SEQUENCE_TASKS = ("embed", "classify")


def _if_set(verdict: Verdict, reason: str, name: str) -> dict[str, Rule]:
    def pick(holder: Any) -> Any:
        value = getattr(holder, name, None)
        return None if value is False else value

    return rules(verdict, reason, name, pick)


def _has_unclear_embeddings(request: Any) -> bool:
    """Given ids and embeddings but no mask, one model runner takes the ids and one the others."""
    has_mask = request.prompt_is_token_ids is not None
    return has_mask != (request.prompt_embeds is not None and request.prompt_token_ids is not None)


_REQUEST = table(
    rules(
        Verdict.KEY,
        "vLLM's block hashes cover it",
        "prompt_token_ids prompt_embeds cache_salt mm_features lora_request",
    ),
    rules(
        Verdict.KEY,
        "vLLM hashes an embedding's position as the token 0; `marks` tells the two apart",
        "prompt_is_token_ids",
    ),
    _if_set(Verdict.BYPASS, "a stream takes back tokens that were already hashed", "resumable"),
    harmless("it has a list of its own", "sampling_params pooling_params"),
    harmless(
        "it names, routes, orders or traces the request",
        """request_id external_req_id session_id client_index current_wave data_parallel_rank
        arrival_time priority trace_headers abort_immediately""",
    ),
    harmless("it steers which blocks are loaded, saved and kept, and not their bytes", "kv_hints"),
    harmless("it steers only which tokens are sampled", "reasoning_ended reasoning_parser_kwargs"),
    harmless("it is the engine's own, and the namespace names its algorithm", "block_hasher"),
)

_SKIPS_CACHE = _if_set(Verdict.NO_LOAD, "it says so", "skip_reading_prefix_cache")

FIELDS: dict[str, dict[str, Rule]] = {
    "Request": _REQUEST,
    "EngineCoreRequest": _REQUEST,
    "SamplingParams": table(
        _SKIPS_CACHE,
        _if_set(Verdict.NO_LOAD, "it needs each position's logits", "prompt_logprobs"),
        _if_set(Verdict.NO_LOAD, "it needs each position's logits", "prompt_logprob_token_ids"),
        harmless(
            "it steers only which tokens are sampled, and those are in the key",
            """n presence_penalty frequency_penalty repetition_penalty temperature top_p top_k
            min_p seed watermarking _watermarking_skipped structured_outputs logit_bias
            allowed_token_ids bad_words _bad_words_token_ids thinking_token_budget
            trace_decode_token_ids extra_args""",
        ),
        harmless(
            "it decides only when to stop",
            """stop stop_token_ids ignore_eos max_tokens min_tokens repetition_detection
            _eos_token_id _all_stop_token_ids""",
        ),
        harmless(
            "it shapes only the answer",
            """logprobs logprob_token_ids flat_logprobs detokenize skip_special_tokens
            spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval
            skip_clone output_text_buffer_length""",
        ),
        harmless(
            "it only trims an output for which nothing is loaded anyway",
            "prompt_logprob_start routed_experts_prompt_start",
        ),
    ),
    "PoolingParams": table(
        _SKIPS_CACHE,
        rules(
            Verdict.NO_LOAD,
            "any other task needs each position's hidden state",
            "task",
            lambda params: params.task not in _SEQUENCE_TASKS or None,
        ),
        rules(Verdict.KEY, "it may hold token types, an input of the model's", "extra_kwargs"),
        harmless(
            "it acts after the last layer",
            """use_activation dimensions step_tag_id returned_token_ids requires_token_ids
            late_interaction_params output_kind""",
        ),
    ),
    "LoRARequest": table(
        harmless("an adapter is known by its bytes", "lora_name"),
        rules(Verdict.KEY, "it decides how the experts' weights are read", "is_3d_lora_weight"),
        rules(
            Verdict.WEIGHTS,
            "it decides which adapter a worker holds",
            "lora_path lora_int_id load_inplace",
        ),
        _if_set(Verdict.BYPASS, "the weights are not those at its path", "tensorizer_config_dict"),
        harmless("only the API server reads it", "base_model_name"),
    ),
    "MultiModalFeatureSpec": table(
        rules(Verdict.KEY, "vLLM's block hashes cover it", "identifier mm_position"),
        harmless("the identifier is a hash of it, or nothing is cached", "data modality mm_hash"),
    ),
    "PlaceholderRange": table(
        rules(Verdict.KEY, "vLLM's block hashes cover it", "offset"),
        harmless("it follows from the item and the tokens", "length is_embed"),
    ),
}

_KNOWN = {kind: frozenset(fields) for kind, fields in FIELDS.items()}
_ACTIVE = {
    kind: [(rule.verdict, rule.pick) for rule in fields.values() if rule.pick]
    for kind, fields in FIELDS.items()
}


def _parts(request: Any) -> Iterator[tuple[str, Any]]:
    yield "Request", request
    for kind, part in (
        ("SamplingParams", request.sampling_params),
        ("PoolingParams", request.pooling_params),
        ("LoRARequest", request.lora_request),
    ):
        if part is not None:
            yield kind, part
    for item in request.mm_features or ():
        yield "MultiModalFeatureSpec", item
        yield "PlaceholderRange", item.mm_position


def _verdicts(request: Any) -> set[Verdict]:
    found = {Verdict.BYPASS} if _has_unclear_embeddings(request) else set()
    for kind, part in _parts(request):
        found.update(verdict for verdict, pick in _ACTIVE[kind] if pick(part) is not None)
        for name in unknown_values(part, _KNOWN[kind]):
            say_unknown(f"{kind}.{name}", "requests that set it pass the cache by")
            found.add(Verdict.BYPASS)
    return found


def _needs_every_position(config: Any) -> bool:
    model = config.model_config
    # vLLM keeps the routed experts of a cached block itself, and has none for a loaded one.
    if any(
        getattr(part, "enable_return_routed_experts", False)
        for part in (model, getattr(config, "aux_output_config", None))
    ):
        return True
    return model.pooler_config is not None and model.pooler_config.seq_pooling_type != "LAST"


def _uncached_media(config: Any) -> str | None:
    """Returns a modality, or "" for all."""
    model, scheduler = config.model_config, config.scheduler_config
    # An item's tokens see each other, but only within one chunk, and chunks end anywhere.
    if (
        model.is_mm_prefix_lm
        and scheduler.enable_chunked_prefill
        and not scheduler.disable_chunked_mm_input
    ):
        return ""
    # Only encoding a pruned video corrects the positions after it, and a hit would skip that.
    if model.uses_mrope and getattr(model.multimodal_config, "video_pruning_rate", None):
        return "video"
    return None


@dataclass(frozen=True)
class RequestRules:
    """The lists above, with the parts of one engine's configuration that bear on them."""

    loads: bool = True
    uncached_media: str | None = None
    only_prompts: bool = False
    dtype: Any = None
    shares_expert_adapters: bool = False
    keys_ahead: int = 0

    @classmethod
    def of(cls, config: Any, keys_ahead: int) -> RequestRules:
        return cls(
            loads=not _needs_every_position(config),
            uncached_media=_uncached_media(config),
            # A diffusion model rewrites its generated tokens' KV in place, over many steps.
            only_prompts=getattr(config.model_config, "is_diffusion", False),
            dtype=config.model_config.dtype,
            shares_expert_adapters=getattr(config.lora_config, "enable_moe_shared_loras", False),
            keys_ahead=keys_ahead,
        )

    def judge(self, request: Any) -> tuple[float, bool]:
        """How many leading tokens may be cached, and whether anything may be loaded."""
        verdicts = _verdicts(request)
        if Verdict.BYPASS in verdicts:
            return 0, False
        ends = [request.num_prompt_tokens if self.only_prompts else float("inf")]
        ends += [
            item.mm_position.offset
            for item in request.mm_features or ()
            if self.uncached_media in ("", item.modality)
        ]
        return min(ends), self.loads and Verdict.NO_LOAD not in verdicts

    def marks(self, request: Any) -> list[tuple[int, str]]:
        """What decides KV from some position on, and is missing from vLLM's block hashes. They are
        in order of position, and an ordinary request has none."""
        lora, embeds = request.lora_request, request.prompt_embeds
        is_unclear = _has_unclear_embeddings(request)
        from_the_start = {
            f"named {self.keys_ahead} keys ahead": self.keys_ahead > 1,
            "fused experts' adapter": lora and getattr(lora, "is_3d_lora_weight", False),
            "shared experts' adapter": lora and self.shares_expert_adapters,
            "embeddings without a mask": is_unclear,
            # vLLM hashes only their bytes.
            "embeddings of another dtype": embeds is not None
            and embeds.dtype != self.dtype
            and embeds.dtype.itemsize == self.dtype.itemsize,
        }
        marks = [(0, mark) for mark, applies in from_the_start.items() if applies]
        if request.prompt_is_token_ids is not None and not is_unclear:
            pairs = zip(request.prompt_token_ids, request.prompt_is_token_ids, strict=False)
            marks += [
                (at, "token 0") for at, (token, used) in enumerate(pairs) if used and not token
            ]
        extras = getattr(request.pooling_params, "extra_kwargs", None) or {}
        if (second := extras.get("compressed_token_type_ids")) is not None:
            marks.append((second, "second token type"))
        return sorted(marks)
