"""What the ranks settle once, as the engine starts: its factors, and who shares a sidecar."""

from __future__ import annotations

import os
import socket
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import resolution_result

from kvring.connector import clock, digest, weights
from kvring.connector.ranks import SilentRankError, gather
from kvring.sglang import factors, pools
from kvring.sglang.settings import Settings, UnsupportedError, logger

# With these, some weights are no tensors of the model.
_WEIGHTS_ELSEWHERE = (
    "kt_weight_path",
    "enable_paged_experts",
    "ple_offload_embedding",
    "engram_config",
    "enable_hi_engram",
)


@dataclass(frozen=True)
class Identity:
    factors: dict[str, str]
    instance: str
    is_private: bool  # no other start can have these factors
    neighbours: list[int]  # the ranks of its attention group that have the same sidecar
    rank: int  # in that group


def world() -> tuple[int, int]:
    """This rank, and how many there are."""
    distributed = torch.distributed
    started = distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if started else (0, 1)


def agree(problem: str | None, own: Any = None) -> list[Any]:
    """What each rank gave. Raises UnsupportedError on all of them if one has a problem."""
    try:
        parts = gather([problem, own], *world())
    except SilentRankError as error:
        raise UnsupportedError(str(error)) from None
    if problems := [problem for problem, _ in parts if problem]:
        raise UnsupportedError(problems[0])
    return [own for _, own in parts]


def _check_readable(model: Any) -> None:
    """Some kernels take a layer's weights out of torch's sight."""
    for path, module in model.named_modules():
        if {kind.__name__ for kind in type(module).__mro__} & {"LinearBase", "FusedMoE"}:
            held = [pair for part in module.modules() for pair in weights.stored_tensors(part)]
            if not any(
                tensor.dim() > 1 and tensor.numel() and "bias" not in name and "scale" not in name
                for name, tensor in held
            ):
                raise weights.UnknownWeightsError(f"those of {path} are repacked or offloaded")


def _kv_scales(model: Any) -> list[Any]:
    """Those from --quantization-param-path are plain numbers."""
    names = ("k_scale", "v_scale", "k_scale_float", "v_scale_float")
    values = [vars(module).get(name) for module in model.modules() for name in names]
    return [
        value.tolist() if torch.is_tensor(value) else value for value in values if value is not None
    ]


def _digest(server_args: Any, models: list[Any], weights_id: str | None) -> str:
    for name in () if weights_id else _WEIGHTS_ELSEWHERE:
        if resolution_result(server_args, name):
            raise weights.UnknownWeightsError(f"--{name.replace('_', '-')} keeps some elsewhere")
    unnamed = models[1:] if weights_id else models
    for model in unnamed:
        _check_readable(model)
    digests = [weights.digest_model(model) for model in unnamed]
    return digest.digest_of([weights_id, digests, [_kv_scales(model) for model in models]])


def _weights(server_args: Any, models: list[Any], weights_id: str | None) -> str | None:
    rank, ranks = world()
    began = clock.now()
    try:
        digests = weights.examine_on_each_rank(
            lambda: _digest(server_args, models, weights_id), rank, ranks
        )
    except weights.UnknownWeightsError as error:
        if rank == 0:
            logger.warning(
                "kvring: this engine shares blocks with no other start, since its weights cannot "
                "be identified: %s. The setting weights_id names them",
                error,
            )
        return None
    if rank == 0 and not weights_id:
        logger.info("kvring: the digest of the weights took %.1f s", clock.now() - began)
    return weights.identity_of(digests).value


def _sidecar_address(settings: Settings) -> list[str | None]:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return [boot, socket.gethostname(), settings.socket or os.environ.get("KVRING_SOCKET")]


def establish(
    server_args: Any, params: Any, tree: Any, runners: list[Any], settings: Settings
) -> tuple[Identity, pools.Memory]:
    """Every rank calls it. Raises UnsupportedError on all of them or on none."""
    problem = own = memory = None
    try:
        factors.check_settings(server_args)
        if params.disable:
            raise UnsupportedError("SGLang has turned its own prefix cache off for this model")
        memory = pools.describe(params, tree)
        memory.share()
        own = {
            "factors": factors.factors_of(server_args, [it.model_config for it in runners]),
            "sidecar": _sidecar_address(settings),
            "instance": uuid.uuid4().hex,
        }
    except UnsupportedError as error:
        problem = str(error)
    except Exception as error:  # the other ranks wait for an answer, and the engine must start
        problem = f"this SGLang is not as the connector expects: {error!r}"
    parts = agree(problem, own)
    assert memory

    group, me = params.attn_tp_cache_group, world()[0]
    members = [me] if group is None else torch.distributed.get_process_group_ranks(group)
    instance = parts[members[0]]["instance"]
    model = _weights(server_args, [it.model for it in runners], settings.weights_id)
    # Ranks may have different environments, and each one's KV depends on all of them.
    named = {
        name: " ".join(sorted({part["factors"][name] for part in parts}))
        for name in parts[0]["factors"]
    }
    named["model"] = model or f"unknown {instance}"
    named["kvring.name"] = str(resolution_result(server_args, "served_model_name"))
    neighbours = [
        rank
        for rank, member in enumerate(members)
        if parts[member]["sidecar"] == parts[me]["sidecar"]
    ]
    return Identity(named, instance, model is None, neighbours, members.index(me)), memory
