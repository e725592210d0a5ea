"""The identity of the weights that an engine holds, from every byte of them on every rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from kvring.connector import digest
from kvring.connector.ranks import SilentRankError, gather

_RANKS_HAVE_READ_WITHIN = timedelta(hours=1)


class UnknownWeightsError(Exception):
    """Says why nothing proves which weights these are."""


@dataclass(frozen=True)
class Identity:
    value: str
    is_readable: bool = False  # people can tell the model from it
    is_by_rank: bool = False  # it holds only for this way of spreading them over ranks


def stored_tensors(module: Any) -> list[tuple[str, Any]]:
    """Of one torch module, without its children.

    Buffers that no checkpoint holds follow from the configuration, or are scratch space. A tensor
    on the meta device has no bytes: it belongs to a part of the model that is turned off.
    """
    derived = module._non_persistent_buffers_set
    buffers = [pair for pair in module.named_buffers(recurse=False) if pair[0] not in derived]
    pairs = sorted([*module.named_parameters(recurse=False), *buffers], key=lambda pair: pair[0])
    return [(name, tensor) for name, tensor in pairs if not tensor.is_meta]


def digest_model(model: Any, is_wanted: Callable[[str], bool] = lambda _: True) -> str:
    """Of a torch model as it is now, or its tensors of some names. Tied weights are read once."""
    named = [
        (path, name, tensor)
        for path, module in model.named_modules()
        for name, tensor in stored_tensors(module)
        if is_wanted(f"{path}.{name}")
    ]
    digests = digest.digest_by_id(tensor for _, _, tensor in named)
    return digest.digest_of([(path, name, digests[id(tensor)]) for path, name, tensor in named])


def examine_on_each_rank(examine: Callable[[], Any], rank: int, ranks: int) -> list[Any]:
    """Every rank calls it, and gets what each found. Raises UnknownWeightsError on all of them if
    `examine` raises on one."""
    try:
        gather(None, rank, ranks)
        try:
            own = {"found": examine()}
        except Exception as error:  # the other ranks wait for an answer, and the engine must start
            own = {"problem": str(error)}
        parts = gather(own, rank, ranks, _RANKS_HAVE_READ_WITHIN)
    except SilentRankError as error:
        raise UnknownWeightsError(str(error)) from None
    if problems := [part["problem"] for part in parts if "problem" in part]:
        raise UnknownWeightsError(problems[0])
    return [part["found"] for part in parts]


def identity_of(digests: list[str]) -> Identity:
    """From each rank's."""
    return Identity("sha256 " + digest.digest_of(digests), is_by_rank=True)
