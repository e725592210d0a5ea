"""Moves KV between transformers' tensors and the sidecar, for one thread at a time.

transformers makes new KV tensors in every step, and kvring attaches memory that stays. So blocks
pass through a buffer, a chunk at a time. An engine with paged KV memory attaches that instead.

KV is a list with each layer's keys and then its values, each [row, head, token, channel].
"""

from __future__ import annotations

import functools
from typing import Any

import torch

import kvring
from kvring.connector.retention import Retention, save_on_terms
from kvring.connector.settings import CommonSettings
from kvring.transformers.identity import BLOCK_TOKENS

_BUFFER_BYTES = 64 << 20
_MIN_TIMEOUT_SECONDS = 1.0  # for a chunk


def _allocate(size: int, devices: set[Any]) -> Any:
    device, *others = devices
    if others or device.type != "cuda":
        # torch's copies between host memory and any device have ended when they return.
        return torch.frombuffer(kvring.alloc(size), dtype=torch.uint8)
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    torch.cuda.synchronize(device)  # kernels of this memory's last owner may still be queued
    return memory


class Transfer:
    def __init__(self, sample: list[Any], factors: dict[str, str], settings: CommonSettings):
        self._like = [(part.shape[1], part.shape[3], part.dtype, part.device) for part in sample]
        sizes = [BLOCK_TOKENS * part[0, :, 0].nbytes for part in sample]
        self.block_bytes = sum(sizes)
        self._capacity = max(_BUFFER_BYTES // self.block_bytes, 1)
        memory = _allocate(self._capacity * self.block_bytes, {part.device for part in sample})
        # A block's layers lie side by side, since large pieces are copied fastest.
        pieces = memory.view(self._capacity, -1).split(sizes, dim=1)
        self._buffers = [
            piece.view(dtype).unflatten(1, (heads, BLOCK_TOKENS, channels))
            for piece, (heads, channels, dtype, _) in zip(pieces, self._like, strict=True)
        ]
        self._timeout = max(settings.lookup_timeout or 0, _MIN_TIMEOUT_SECONDS)
        self._last: kvring.Operation[int] | None = None
        self.cache = kvring.attach(self._buffers, factors, socket=settings.socket)

    def is_free(self) -> bool:
        """A frozen sidecar can hold a started copy, and with it the buffer, for any time."""
        return self._last is None or self._last.done()

    def new_kv(self, rows: int, tokens: int) -> list[Any]:
        """Zeros, because padding is masked, but a NaN there would still spread."""
        return [
            torch.zeros(rows, heads, tokens, channels, dtype=dtype, device=device)
            for heads, channels, dtype, device in self._like
        ]

    def load(self, hit: kvring.Hit, blocks: int, row: list[Any]) -> None:
        """Writes a hit's first blocks to the start of a row of KV."""
        try:
            for first in range(0, blocks, self._capacity):
                count = min(self._capacity, blocks - first)
                # On a GPU this starts after all that the current stream has been given, and so
                # after the last chunk has left the buffer.
                if self._wait(self.cache.load(hit, range(count), first=first)) < count:
                    raise kvring.Error("the sidecar gave fewer blocks than it had found")
                for part, buffer in zip(row, self._buffers, strict=True):
                    _as_blocks(part, first, count).copy_(buffer[:count])
        finally:
            if self._buffers[0].is_cuda:  # the buffer's next user may have another stream
                torch.cuda.current_stream(self._buffers[0].device).synchronize()

    def save(self, keys: list[bytes], start: int, row: list[Any], terms: Retention) -> int:
        """Stores a row's blocks from `start` on. Returns how many of those the sidecar holds."""
        for first in range(start, len(keys), self._capacity):
            chunk = keys[first : first + self._capacity]
            for part, buffer in zip(row, self._buffers, strict=True):
                buffer[: len(chunk)].copy_(_as_blocks(part, first, len(chunk)))
            parent = keys[first - 1] if first else None
            save = functools.partial(self.cache.save, chunk, range(len(chunk)), parent)
            held = self._wait(save_on_terms(save, terms, terms.arrival.era, None))
            if held < len(chunk):  # the pool is full, and blocks after a gap cannot hit
                return first + held - start
        return len(keys) - start

    def _wait(self, operation: kvring.Operation[int]) -> int:
        self._last = operation
        try:
            count = operation.wait(self._timeout)
        except TimeoutError:
            operation.cancel()
            raise kvring.Error("the sidecar did not answer in time") from None
        except kvring.Error as error:
            raise operation.error or error from None  # the cause, without a list of blocks
        if operation.error:
            raise operation.error
        return count


def _as_blocks(part: Any, first: int, count: int) -> Any:
    """A view of [head, token, channel] as [block, head, token, channel]."""
    tokens = part[:, first * BLOCK_TOKENS : (first + count) * BLOCK_TOKENS]
    return tokens.unflatten(1, (count, BLOCK_TOKENS)).transpose(0, 1)
