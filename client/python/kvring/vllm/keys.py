"""A request's keys: vLLM's block hashes, and whatever decides its KV that they leave out."""

from __future__ import annotations

import bisect
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvring._native import MAX_KEYS
from kvring.vllm import hooks
from kvring.vllm.coverage.requests import RequestRules

if TYPE_CHECKING:
    from kvring.vllm.adapters import Adapter
    from kvring.vllm.groups import Geometry

# With a LoRA for the vision tower, vLLM puts the adapter's name in front.
_CONTENT_HASH = re.compile(r"(.*:)?[0-9a-f]{64,128}", re.DOTALL)
_MAX_HASH_BYTES = 48


@dataclass(frozen=True)
class Naming:
    geometry: Geometry
    trusts_media: bool
    lora_settings: bytes
    rules: RequestRules = field(default_factory=RequestRules)
    hash_algorithm: str = "sha256"
    is_for_any_tp: bool = False


def describe_lora(config: Any) -> bytes:
    """What decides an adapter's effect. As a factor it would split the base model's blocks."""
    names = (
        "lora_dtype",
        "target_modules",
        "enable_tower_connector_lora",
        "enable_mixed_moe_lora_format",
    )
    return repr([getattr(config.lora_config, name, None) for name in names]).encode()


def hashes_media(config: Any) -> bool:
    """With both its caches off, vLLM names an image by the number of its request."""
    media = getattr(config.model_config, "multimodal_config", None)
    return bool(
        config.cache_config.enable_prefix_caching or not media or media.mm_processor_cache_gb
    )


def _named_tokens(request: Any, trusts_media: bool) -> float:
    """An id that a user made up may mean another image on another day."""
    for item in request.mm_features or ():
        if not (trusts_media and _CONTENT_HASH.fullmatch(item.identifier)):
            return int(item.mm_position.offset)
    return float("inf")


class _WithoutAdapter:
    """A request as vLLM would hash it with no LoRA. Its own hashes have the adapter's name and
    path in them, so that a copy of the adapter would share nothing."""

    lora_request = None

    def __init__(self, request: Any, naming: Naming) -> None:
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher

        self._request = request
        function = get_hash_fn_by_name(naming.hash_algorithm)
        self._hasher = get_request_block_hasher(naming.geometry.hash_tokens, function)
        self.block_hashes: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def catch_up(self) -> None:
        self.block_hashes += self._hasher(self)


def _marker(marks: list[tuple[int, str]], hash_tokens: int) -> Callable[[int, bytes], bytes]:
    """Returns what mixes into a numbered block hash all the marks before that block's end."""
    positions, digests = [at for at, _ in marks], [b""]
    for mark in marks:
        digests.append(hashlib.sha256(digests[-1] + repr(mark).encode()).digest())

    def marked(number: int, value: bytes) -> bytes:
        digest = digests[bisect.bisect_left(positions, (number + 1) * hash_tokens)]
        return hashlib.shake_256(value + digest).digest(len(value)) if digest else value

    return marked


def complete_hashes(request: Any, naming: Naming) -> None:
    """Call it once, before vLLM looks the request up. The marks go in vLLM's own hashes, since its
    cache would otherwise hand the request another's blocks, which would then be saved as its."""
    if marks := naming.rules.marks(request):
        hooks.rewrite_hashes(request, _marker(marks, naming.geometry.hash_tokens))


class Keys:
    def __init__(self, request: Any, naming: Naming, adapter: Adapter | None = None) -> None:
        self._hashes = request.block_hashes  # it grows with the request
        self._geometry = geometry = naming.geometry
        self.key_tokens = geometry.key_tokens
        tokens, self.may_load = naming.rules.judge(request)
        tokens = min(tokens, _named_tokens(request, naming.trusts_media))
        self._most = int(min(tokens / geometry.key_tokens, MAX_KEYS))
        self.adapter, lora = adapter, request.lora_request
        self._unnamed: _WithoutAdapter | None = None
        self._suffix = b""
        if adapter:
            if not naming.rules.marks(request):  # those are only in the request's own hashes
                self._unnamed = _WithoutAdapter(request, naming)
                self._hashes = self._unnamed.block_hashes
            is_one = naming.is_for_any_tp and len(set(adapter.digests)) == 1
            identity = repr(adapter.digests[:1] if is_one else adapter.digests).encode()
            self._suffix = hashlib.sha256(identity + naming.lora_settings).digest()[:16]
        if lora and not self.adapter:
            self._most = 0

    def count_within(self, tokens: int) -> int:
        """The keys that can be named among so many leading tokens, in whole steps."""
        geometry = self._geometry
        if self._unnamed:
            self._unnamed.catch_up()
        known = min(len(self._hashes) // geometry.hashes_per_key, self._most) - geometry.keys_ahead
        count = max(min(known, tokens // geometry.key_tokens), 0)
        return count - count % geometry.step

    def between(self, first: int, end: int) -> list[bytes]:
        stride, ahead = self._geometry.hashes_per_key, self._geometry.keys_ahead
        hashes: list[bytes] = self._hashes[
            (first + ahead + 1) * stride - 1 : (end + ahead) * stride : stride
        ]
        if self.adapter is None:
            return hashes
        return [value[:_MAX_HASH_BYTES] + self._suffix for value in hashes]

    def table(self, first: int, end: int) -> memoryview:
        """The same as rows. One hash function made them all, so they are equally long."""
        keys = self.between(first, end)
        return memoryview(b"".join(keys)).cast("B", (len(keys), len(keys[0])))
