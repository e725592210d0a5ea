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
from kvring.vllm.weights import adapter_identity

if TYPE_CHECKING:
    from kvring.vllm.groups import Geometry

# With a LoRA for the vision tower, vLLM puts the adapter's name in front.
_CONTENT_HASH = re.compile(r"(.*:)?[0-9a-f]{64,128}", re.DOTALL)
_MAX_HASH_BYTES = 48


@dataclass(frozen=True)
class Adapter:
    number: int  # by which workers know it
    identity: bytes


@dataclass(frozen=True)
class Naming:
    geometry: Geometry
    trusts_media: bool
    lora_settings: bytes
    rules: RequestRules = field(default_factory=RequestRules)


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
        geometry = naming.geometry
        hooks.rewrite_hashes(
            request, _marker(marks, geometry.key_tokens // geometry.hashes_per_key)
        )


class Keys:
    def __init__(self, request: Any, naming: Naming) -> None:
        self._hashes = request.block_hashes  # it grows with the request
        self._geometry = geometry = naming.geometry
        tokens, self.may_load = naming.rules.judge(request)
        tokens = min(tokens, _named_tokens(request, naming.trusts_media))
        self._most = int(min(tokens / geometry.key_tokens, MAX_KEYS))
        self.adapter: Adapter | None = None
        self._suffix = b""
        if (lora := request.lora_request) and (identity := adapter_identity(lora.lora_path)):
            self.adapter = Adapter(lora.lora_int_id, identity)
            self._suffix = hashlib.sha256(identity + naming.lora_settings).digest()[:16]
        if lora and not self.adapter:
            self._most = 0

    def count_within(self, tokens: int) -> int:
        """The keys that can be named among so many leading tokens, in whole steps."""
        geometry = self._geometry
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
