"""Moves an engine's CPU tensors into memory that the sidecar can map."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

import kvring


class Move(NamedTuple):
    old_address: int
    new_address: int
    nbytes: int


def share_host_tensors(tensors: Iterable[Any]) -> list[Move]:
    """Every view that the engine holds comes along, but no address that it has noted down.

    Where torch cannot move a tensor, it stays and is staged.
    """
    on_host = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]
    moves = []
    for address, storage in {storage.data_ptr(): storage for storage in on_host}.items():
        if hasattr(storage, "_swap_data_ptr_"):
            with contextlib.suppress(kvring.Error):
                shared = torch.frombuffer(kvring.alloc(storage.nbytes()), dtype=torch.uint8)
                shared.untyped_storage().copy_(storage)
                storage._swap_data_ptr_(shared.untyped_storage())
                moves.append(Move(address, storage.data_ptr(), storage.nbytes()))
    return moves
