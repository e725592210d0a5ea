"""Which model an engine is: its weights and its drafter's, and the name that people know it by."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kvring._native import NAME_FACTOR
from kvring.connector.weights import Identity, UnknownWeightsError
from kvring.vllm import hooks, weights
from kvring.vllm.factors import derive_factors, separate_drafter
from kvring.vllm.settings import Settings

logger = logging.getLogger("vllm.kvring")


@dataclass(frozen=True)
class EngineIdentity:
    config: Any
    model: Identity
    drafter: str | None
    is_for_any_tp: bool

    def factors(self, backends: Iterable[str]) -> dict[str, str]:
        factors = derive_factors(self.config, backends, self.model.value, self.drafter)
        if self.is_for_any_tp:
            factors["tp"] = "any"
        if not self.model.is_readable:
            factors[NAME_FACTOR] = str(self.config.model_config.served_model_name)
        return factors


def _load_config(config: Any, model_config: Any) -> Any:
    is_drafter = model_config is not config.model_config
    own = is_drafter and getattr(config.speculative_config, "draft_load_config", None)
    return own or config.load_config


def _our_settings(name: str | None, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if name == "KvringConnector":
        yield settings
    for child in settings.get("connectors", ()) if name == "MultiConnector" else ():
        yield from _our_settings(
            child.get("kv_connector"), child.get("kv_connector_extra_config") or {}
        )


def watch_loading(vllm_config: Any, *_: Any, **__: Any) -> None:
    """For a worker that has yet to load its model. It does nothing without the connector."""
    if (transfer := vllm_config.kv_transfer_config) is None:
        return
    ours = list(_our_settings(transfer.kv_connector, transfer.kv_connector_extra_config))
    is_named = all(settings.get("weights_id") for settings in ours)

    def were_loaded(model: Any, model_config: Any) -> None:
        if not (is_named and model_config is vllm_config.model_config):
            weights.were_loaded(model, model_config, _load_config(vllm_config, model_config))

    def are_read(model: Any, model_config: Any, tensors: Any) -> Any:
        if is_named and model_config is vllm_config.model_config:
            return tensors
        load = _load_config(vllm_config, model_config)
        return weights.watch_checkpoint(model, model_config, load, tensors)

    if ours:
        with contextlib.suppress(ImportError, AttributeError):  # identifying them then says so
            hooks.before_repacking(were_loaded)
            if any(Settings.read(settings).share_across_tp for settings in ours):
                hooks.around_checkpoints(are_read)


def _model_of(worker: Any, getter: str) -> Any:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return getattr(worker, getter)()
    return None


def models_of(worker: Any) -> list[Any]:
    models = (_model_of(worker, getter) for getter in ("get_model", "get_draft_model"))
    return [model for model in models if model is not None]


def identify_engine(config: Any, settings: Settings, worker: Any, instance: str) -> EngineIdentity:
    """On every rank at once. Weights that cannot be identified get a name that no other has."""
    is_first = config.parallel_config.rank % config.parallel_config.world_size == 0

    def identify(model_config: Any, topic: str, getter: str) -> Identity:
        try:
            load = _load_config(config, model_config)
            return weights.identify(config, model_config, load, _model_of(worker, getter))
        except UnknownWeightsError as reason:
            if is_first:
                logger.warning(
                    "kvring: blocks are shared with no other start, since the weights of the %s "
                    "cannot be identified: %s%s",
                    topic,
                    reason,
                    ". The setting weights_id names them" if topic == "model" else "",
                )
            return Identity(f"unknown to {instance}")

    if settings.weights_id:
        model = Identity(settings.weights_id, is_readable=True)
    else:
        model = identify(config.model_config, "model", "get_model")
    draft = separate_drafter(config)
    drafter = identify(draft, "drafter", "get_draft_model") if draft else None
    is_for_any_tp = settings.share_across_tp
    if is_for_any_tp and (model.is_by_rank or (drafter and drafter.is_by_rank)):
        is_for_any_tp = False
        if is_first:
            logger.warning(
                "kvring: blocks are shared only at this TP size, since this loader gives each rank "
                "weights of its own. The setting weights_id names a model's for all sizes"
            )
    return EngineIdentity(config, model, drafter.value if drafter else None, is_for_any_tp)
