"""A request's keys: vLLM's block hashes, and whatever decides its KV that they leave out."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvring._native import MAX_KEYS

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

    def __init__(self, request: Any, hash_tokens: int, algorithm: str) -> None:
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher

        self._request = request
        self._hasher = get_request_block_hasher(hash_tokens, get_hash_fn_by_name(algorithm))
        self.block_hashes: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def catch_up(self) -> None:
        self.block_hashes += self._hasher(self)


class Keys:
    def __init__(
        self, request: Any, naming: Naming, adapter: Adapter | None = None, algorithm: str = ""
    ) -> None:
        self._hashes = request.block_hashes  # it grows with the request
        self._geometry = geometry = naming.geometry
        self._most = int(
            min(_named_tokens(request, naming.trusts_media) / geometry.key_tokens, MAX_KEYS)
        )
        self.adapter, lora = adapter, request.lora_request
        self._unnamed: _WithoutAdapter | None = None
        self._suffix = b""
        if adapter:
            hash_tokens = geometry.key_tokens // geometry.hashes_per_key
            self._unnamed = _WithoutAdapter(request, hash_tokens, algorithm)
            self._hashes = self._unnamed.block_hashes
            identity = repr(adapter.digests).encode()
            self._suffix = hashlib.sha256(identity + naming.lora_settings).digest()[:16]
        # A streaming session takes back tokens that were already hashed.
        if (lora and not self.adapter) or getattr(request, "resumable", False):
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
