"""SHA-256 of tensors, wherever they lie, on as many processors as there are."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_CHUNK_BYTES = 16 << 20  # part of the digest's definition
_MAX_THREADS = 16


def threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))


def _plain_tensors(tensor: Any) -> Iterator[Any]:
    """Quantized tensor types and vLLM's shared parameters keep their bytes in inner tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif isinstance(getattr(tensor, "partitions", None), dict):
        inner = list(tensor.partitions.values())
    else:
        yield tensor.detach().as_subclass(torch.Tensor)
        return
    for part in inner:
        yield from _plain_tensors(part)


def _chunks(tensor: Any) -> Iterator[Any]:
    """Views, so that a tensor that is not contiguous is never copied whole."""
    if tensor.nbytes <= _CHUNK_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(_CHUNK_BYTES * len(tensor) // tensor.nbytes, 1)):
            yield from _chunks(part)


def _hash_chunk(chunk: Any) -> bytes:
    if not chunk.numel():
        return b""
    flat = chunk.contiguous().reshape(-1).as_strided((chunk.numel(),), (1,)).view(torch.uint8)
    if flat.device.type != "cpu":
        flat = torch.empty(len(flat), dtype=torch.uint8, device="cpu", pin_memory=True).copy_(flat)
    return hashlib.sha256(flat.numpy()).digest()


def digest_each(tensors: Sequence[Any]) -> list[bytes]:
    """Each covers a tensor's type, shape and every byte, and not its strides or its device."""
    parts = [list(_plain_tensors(tensor)) for tensor in tensors]
    for device in {part.device for listed in parts for part in listed if part.is_cuda}:
        torch.cuda.synchronize(device)  # a loader may have used streams of its own
    with threads() as pool:
        hashing = [
            [pool.submit(_hash_chunk, chunk) for part in listed for chunk in _chunks(part)]
            for listed in parts
        ]
        return [
            hashlib.sha256(
                repr([(str(part.dtype), tuple(part.shape)) for part in listed]).encode()
                + b"".join(future.result() for future in futures)
            ).digest()
            for listed, futures in zip(parts, hashing, strict=True)
        ]


def digest_by_id(tensors: Iterable[Any]) -> dict[int, bytes]:
    """A tensor that is listed twice is read once."""
    distinct = {id(tensor): tensor for tensor in tensors}
    return dict(zip(distinct, digest_each(list(distinct.values())), strict=True))


def digest_of(description: object) -> str:
    """Of lists and tuples of text, numbers and bytes."""
    return hashlib.sha256(repr(description).encode()).hexdigest()
