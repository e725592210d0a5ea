"""The identity of the weights that an engine's workers hold.

It is a digest of every parameter and stored buffer, on every rank. The digest is taken as soon as
the loader has filled them, because vLLM then repacks them for its kernels, and some kernels keep
theirs where nobody can read them. `weights_id` and an intact hub commit stand in for it.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kvring.connector import clock, digest
from kvring.connector.weights import (
    Identity,
    UnknownWeightsError,
    examine_on_each_rank,
    identity_of,
    stored_tensors,
)
from kvring.vllm import hub

logger = logging.getLogger("vllm.kvring")

_METHODS_WITH_MATRICES = {"LinearMethodBase", "FusedMoEMethodBase"}
_NO_MODEL = "no model"
_WHOLE = "checkpoint "

# By module, since a drafter swaps some of its own for the model's after loading.
_as_loaded: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_as_streamed: weakref.WeakKeyDictionary[Any, list[tuple[str, bytes]]] = weakref.WeakKeyDictionary()


# ---- One rank's tensors ----


def _without_padding(module: Any, name: str, tensor: Any) -> Any:
    """The loader leaves the padding of experts uninitialised, and repacking then zeroes it."""
    if type(getattr(module, "quant_method", None)).__name__ != "UnquantizedFusedMoEMethod":
        return tensor
    experts = module.quant_method.moe
    padded = experts.intermediate_size_per_partition
    used = getattr(experts, "intermediate_size_per_partition_unpadded", None) or padded
    if name == "w13_weight" and used < padded:
        return tensor.unflatten(1, (-1, padded))[:, :, :used]
    return tensor[:, :, :used] if name == "w2_weight" and used < padded else tensor


def _own_tensors(module: Any) -> list[tuple[str, Any]]:
    return [(name, _without_padding(module, name, one)) for name, one in stored_tensors(module)]


def _check_is_readable(name: str, module: Any) -> None:
    """Wrappers and placeholders only pass a layer's method on. Attention has one for its scales."""
    method = vars(module).get("quant_method", module._modules.get("quant_method"))
    kinds = {kind.__name__ for kind in type(method).__mro__}
    is_layer = not (hasattr(module, "get_attn_backend") or hasattr(module, "base_layer"))
    if (
        is_layer
        and kinds & _METHODS_WITH_MATRICES
        and not any(
            tensor.ndim > 1 and tensor.numel() and not tensor.is_meta
            for key, tensor in module.named_parameters()
            if "scale" not in key and "bias" not in key
        )
    ):
        raise UnknownWeightsError(
            f"vLLM had repacked {name} before the connector could read it (if kvring is not "
            "installed with pip, or VLLM_PLUGINS leaves it out, that is the cause)"
        )


def _record(model: Any) -> None:
    unread = [(name, one) for name, one in model.named_modules() if one not in _as_loaded]
    for name, module in unread:
        _check_is_readable(name, module)
    by_module = {module: _own_tensors(module) for _, module in unread}
    began = clock.now()
    digests = digest.digest_by_id(tensor for listed in by_module.values() for _, tensor in listed)
    for module, listed in by_module.items():
        described = [(name, digests[id(tensor)]) for name, tensor in listed]
        _as_loaded[module] = digest.digest_of(described) if listed else ""
    if digests:
        logger.info("kvring: read every byte of the weights in %.2f s", clock.now() - began)


def _commit_of(model: Any, model_config: Any, load: Any) -> hub.Commit | None:
    """Some models take part of their weights from other repositories."""
    return None if getattr(model, "secondary_weights", None) else hub.commit_of(model_config, load)


def _digest(model: Any) -> str:
    """With LoRA enabled, each layer lies inside a wrapper, and that changes no byte of KV."""
    _record(model)
    return digest.digest_of(
        sorted(
            (name.replace(".base_layer", ""), _as_loaded[module])
            for name, module in model.named_modules()
            if _as_loaded[module]
        )
    )


def watch_checkpoint(
    model: Any, model_config: Any, load: Any, tensors: Iterable[tuple[str, Any]]
) -> Iterator[tuple[str, Any]]:
    """Passes a checkpoint's tensors on to the model. They are still whole, so their digest is the
    same at any TP size."""
    if _commit_of(model, model_config, load):
        yield from tensors
        return
    seen = _as_streamed[model] = []
    for name, tensor in tensors:
        if model in _as_streamed:
            try:
                seen.append((name, digest.digest_each([tensor])[0]))
            except Exception as error:  # the digest of the rank's part then stands in
                logger.debug("kvring: the checkpoint was not read: %s", error)
                del _as_streamed[model]
        yield name, tensor


def were_loaded(model: Any, model_config: Any, load: Any) -> None:
    """Call it between the loader and the repacking. It never raises."""
    try:
        is_known = load.load_format == "dummy" or _as_streamed.get(model)
        if not (is_known or _commit_of(model, model_config, load)):
            _record(model)
    except Exception as error:  # identify() meets it again, and says so
        logger.debug("kvring: the weights were not read: %s", error)


# ---- All ranks ----


def place_in_world(config: Any) -> tuple[int, int]:
    """This rank, among all that compute together. With experts that spans data-parallel engines.
    Those that join a running engine start alone."""
    if not torch.distributed.is_initialized() or _is_elastic(config):
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def _is_elastic(config: Any) -> bool:
    return bool(getattr(config.parallel_config, "enable_elastic_ep", False))


def _examine(model: Any, commit: hub.Commit | None, rank: int, ranks: int) -> dict[str, str]:
    """This rank's part of the proof: its share of the commit's files, or its tensors."""
    if commit is None:
        if streamed := model is not None and _as_streamed.get(model):
            return {"digest": _WHOLE + digest.digest_of(sorted(streamed, key=lambda pair: pair[0]))}
        return {"digest": _NO_MODEL if model is None else _digest(model)}
    with digest.threads() as pool:
        files, began = commit.files[rank::ranks], clock.now()
        for file, is_intact in zip(files, pool.map(hub.is_intact, files), strict=True):
            if not is_intact:
                raise UnknownWeightsError(f"{file} was changed after it was downloaded")
    logger.info("kvring: read every byte of the weights in %.2f s", clock.now() - began)
    return {"commit": commit.name}


def identify(config: Any, model_config: Any, load: Any, model: Any) -> Identity:
    """Every rank calls it, with None for a model that it has no part of.
    Raises UnknownWeightsError."""
    if load.load_format == "dummy":
        return Identity(f"dummy, seed {model_config.seed}", is_readable=True, is_by_rank=True)
    commit = _commit_of(model, model_config, load)
    if commit is None and _is_elastic(config):
        raise UnknownWeightsError("with elastic expert parallelism, no rank sees all the weights")
    rank, ranks = place_in_world(config)
    parts = examine_on_each_rank(lambda: _examine(model, commit, rank, ranks), rank, ranks)
    if any(part.keys() != parts[0].keys() for part in parts) or (
        commit and parts != parts[:1] * ranks
    ):
        raise UnknownWeightsError("the ranks have loaded from different sources")
    if commit:
        return Identity(commit.name, is_readable=True)
    digests = [part["digest"] for part in parts]
    if not (distinct := list(set(digests) - {_NO_MODEL})):
        raise UnknownWeightsError("no worker shows them")
    if len(distinct) == 1 and distinct[0].startswith(_WHOLE):
        return Identity(distinct[0])
    return identity_of(digests)
