"""A request's keys and terms, or the reason why it passes the cache by.

SGLang's page hashes cover the tokens, `cache_salt`, `extra_key` and the content of media, and serve
as keys. But they know a LoRA by its id, so such a request is hashed anew from the adapter's bytes.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_hash_str

from kvring.connector import digest
from kvring.connector.factors import factor_text
from kvring.connector.kv_hints import with_kv_hints
from kvring.connector.retention import Arrival, Retention, read_retention, unreadable_terms
from kvring.sglang.settings import logger

# They change a request's KV, and SGLang's hashes do not cover them.
UNHASHED_INPUTS = (
    "input_embeds",
    "positional_embed_overrides",
    "token_type_ids",
    "multi_item_delimiter_indices",
    "decision_layout",
)
_UNKNOWN = "unknown"
_ADAPTER_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


@dataclass
class Tracked:
    number: int
    adapter: str | None  # its digest
    retention: Retention | None  # None if it is not to be saved
    has_saved: bool = False
    has_loaded: bool = False


def has_unhashed_input(request: Any) -> bool:
    return any(getattr(request, name, None) is not None for name in UNHASHED_INPUTS)


def _digest_adapter(adapter: Any) -> str:
    parts = [layer.weights for layer in adapter.layers]
    parts += [adapter.embedding_layers, adapter.added_tokens_embeddings]
    named = [(name, part[name]) for part in parts for name in sorted(part)]
    digests = digest.digest_each([tensor for _, tensor in named])
    settings = factor_text({name: adapter.config.hf_config.get(name) for name in _ADAPTER_SETTINGS})
    return digest.digest_of([adapter.scaling, settings, [name for name, _ in named], digests])


class Adapters:
    """Each load of an adapter costs one digest."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._in_tree: dict[str, set[str]] = {}  # by id, the adapters whose KV SGLang may hold

    def digest(self, lora_id: str) -> str | None:
        """None if it is unknown, or SGLang's own cache may hold another's KV under this id."""
        manager = getattr(self._runner, "lora_manager", None)  # a request may name one all the same
        adapter = manager.loras.get(lora_id) if manager else None
        if adapter is None:
            return None
        seen = self._in_tree.setdefault(lora_id, set())
        if adapter not in self._digests:
            try:
                self._digests[adapter] = _digest_adapter(adapter)
            except Exception as error:  # the request must not fail for the cache's sake
                logger.warning("kvring: a LoRA is not cached: %s", error)
                self._digests[adapter] = _UNKNOWN
            if seen - {self._digests[adapter]}:
                logger.warning("kvring: a LoRA has other bytes now; it is cached after a flush")
        seen.add(self._digests[adapter])
        return self._digests[adapter] if len(seen) == 1 and _UNKNOWN not in seen else None

    def tree_is_emptied(self) -> None:
        """Requests that wait may yet fill it with the adapters that are loaded."""
        loaded = self._runner.lora_manager.loras if self._in_tree else {}
        self._in_tree = {
            lora_id: {self._digests[adapter]}
            for lora_id, adapter in loaded.items()
            if adapter in self._digests
        }


class Keys:
    def __init__(self, page: int, is_bigram: bool, trusts_media_hashes: bool) -> None:
        self._page, self._is_bigram = page, is_bigram
        self._trusts_media_hashes = trusts_media_hashes
        self._numbers = itertools.count()
        self._tracked: weakref.WeakKeyDictionary[Any, Tracked] = weakref.WeakKeyDictionary()

    def track(self, request: Any, adapter: str | None, era: int) -> None:
        """As it enters the queue. A request that is retracted keeps its first terms."""
        if request in self._tracked or has_unhashed_input(request):
            return
        if request.multimodal_inputs is not None and self._trusts_media_hashes:
            return
        params = request.sampling_params.custom_params
        params = params if isinstance(params, dict) else unreadable_terms(params)
        params = with_kv_hints(params, request, partial(logger.warning, "kvring: %s"))
        retention = read_retention(params, request._user_cache_salt, Arrival(era), logger)
        # An adapter may be missing on one rank alone, so that must not untrack the request.
        if request.lora_id is not None and adapter is None:
            retention = None
        self._tracked[request] = Tracked(next(self._numbers), adapter, retention)

    def tracked(self, request: Any) -> Tracked | None:
        return self._tracked.get(request)

    def of(self, request: Any, first: int, hashes: list[str]) -> list[str]:
        """In place of SGLang's `hashes`, which begin at page `first`."""
        if request.lora_id is None:
            return hashes
        tokens = request.full_untruncated_fill_ids
        key = RadixKey.from_req(request, tokens, is_bigram=self._is_bigram)
        before, _, after = key.extra_key.rpartition(request.lora_id)
        seed = digest.digest_of([self._tracked[request].adapter, before, after, key.cache_salt])
        pages = first + len(hashes)
        return list(get_hash_str(key[: pages * self._page], seed, self._page)[first:])


def packed(keys: list[str]) -> memoryview:
    return memoryview(bytes.fromhex("".join(keys))).cast("B", (len(keys), len(keys[0]) // 2))
