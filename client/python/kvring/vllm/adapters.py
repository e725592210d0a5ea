"""The identity of each LoRA: a digest of the tensors that the workers have read for it.

The scheduler needs it before a request starts, and vLLM reads an adapter only then. So on first
meeting one, the scheduler has the workers read it a step early, and they keep what they read for
vLLM. Every load and save names the digests that it expects, and a worker that holds other bytes
refuses it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kvring.connector import clock, digest
from kvring.vllm import hooks

logger = logging.getLogger("vllm.kvring")

UNKNOWN = ""  # the digest of an adapter that cannot be read
_KEPT_SECONDS = 10.0
_MAX_KEPT = 8


@dataclass(frozen=True)
class Adapter:
    request: Any  # vLLM's LoRARequest
    digests: tuple[str, ...]  # of each rank


def _source(request: Any) -> tuple[int, str, bool]:
    return request.lora_int_id, request.lora_path, getattr(request, "is_3d_lora_weight", False)


def _describe(value: Any, tensors: list[Any]) -> Any:
    """Everything in the object, so that no field of a later vLLM is left out."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    if isinstance(value, dict):
        return [(str(key), _describe(value[key], tensors)) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [_describe(item, tensors) for item in value]
    return _describe(vars(value), tensors) if hasattr(value, "__dict__") else repr(value)


def _digest(lora: Any) -> str:
    tensors: list[Any] = []
    described = _describe({key: one for key, one in vars(lora).items() if key != "id"}, tensors)
    return digest.digest_of([described, digest.digest_each(tensors)])


class HeldAdapters:
    """A worker's side. `manager` is its WorkerLoRAManager, or None."""

    def __init__(self, manager: Any, sees_whole_adapters: bool) -> None:
        self._manager, self._sees_whole_adapters = manager, sees_whole_adapters
        self._digests: dict[int, str] = {}
        self._kept: dict[tuple[int, str, bool], tuple[Any, float]] = {}
        self._news: dict[int, str] = {}
        if manager is not None:
            hooks.around_adapters(manager, self._read, self._drop_kept)

    def _read(self, request: Any, read_files: Callable[[], Any]) -> Any:
        self._forget_old()
        if not request.load_inplace and (kept := self._kept.pop(_source(request), None)):
            return kept[0]
        lora, number = read_files(), request.lora_int_id
        self._drop_kept(number)
        try:
            self._digests[number] = _digest(lora) if self._sees_whole_adapters else UNKNOWN
        except Exception as error:  # the request must not fail for the cache's sake
            logger.warning("kvring: the adapter '%s' is not cached: %s", request.lora_name, error)
            self._digests[number] = UNKNOWN
        self._news[number] = self._digests[number]
        return lora

    def _drop_kept(self, number: int) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if key[0] != number}

    def _forget_old(self) -> None:
        now = clock.now()
        newest = list(self._kept.items())[-_MAX_KEPT:]
        self._kept = {key: kept for key, kept in newest if now < kept[1]}

    def last_used(self, request: Any) -> str:
        """The digest of what the last step computed with."""
        return self._digests.get(request.lora_int_id, UNKNOWN)

    def to_be_used(self, request: Any) -> str:
        """The digest of what vLLM will compute this request with, which may take reading it."""
        self._forget_old()
        number, source, before = request.lora_int_id, _source(request), self.last_used(request)
        try:
            is_held = number in self._manager.list_adapters()
            if request.load_inplace or not (is_held or source in self._kept):
                with torch.inference_mode(False):  # vLLM may scale it in place, outside a step
                    lora = self._manager._load_adapter(request)
                if not request.load_inplace:
                    self._kept[source] = lora, clock.now() + _KEPT_SECONDS
        except Exception as error:  # vLLM meets it too, and tells the user
            logger.debug("kvring: the adapter '%s' cannot be read: %s", request.lora_name, error)
            return UNKNOWN
        coming = self.last_used(request)
        if is_held:  # until vLLM replaces it
            self._digests[number] = before
        return coming

    def describe(self, request: Any) -> None:
        self._news[request.lora_int_id] = self.to_be_used(request)

    def take_news(self) -> dict[int, str]:
        if self._kept:
            self._forget_old()
        news, self._news = self._news, {}
        return news


class KnownAdapters:
    """The scheduler's side."""

    def __init__(self, config: Any) -> None:
        self._ranks = config.parallel_config.world_size
        # As many as vLLM itself would read in one step.
        self._most_a_step = min(getattr(config.lora_config, "max_loras", 1), _MAX_KEPT)
        self._digests: dict[int, list[str]] = {}
        self._asked_in: dict[tuple[int, str, bool], int] = {}  # the number of the step
        self._questions: list[Any] = []
        self._steps_begun = self._steps_ended = 0
        # vLLM's own cache knows an adapter by name, and keeps its blocks when the bytes change.
        self._first_seen: dict[str, tuple[int, tuple[str, ...]]] = {}
        self._changed_names: set[str] = set()

    def is_described(self, request: Any) -> bool:
        """If not, the workers are asked."""
        if (source := _source(request)) not in self._asked_in:
            if len(self._questions) >= self._most_a_step:
                return False
            self._asked_in[source] = self._steps_begun + 1
            self._questions.append(request)
        return self._asked_in[source] <= self._steps_ended

    def was_described(self, request: Any) -> bool:
        """The same without asking, which would make the workers read the adapter."""
        return self._asked_in.get(_source(request), self._steps_ended + 1) <= self._steps_ended

    def identify(self, request: Any) -> Adapter | None:
        digests = tuple(self._digests.get(request.lora_int_id, [UNKNOWN]))
        seen = self._first_seen.setdefault(request.lora_name, (request.lora_int_id, digests))
        if seen[1] != digests:
            self._changed_names.add(request.lora_name)
        return None if UNKNOWN in digests else Adapter(request, digests)

    def has_changed(self, request: Any) -> bool:
        return request.lora_name in self._changed_names

    def take_questions(self, step: int) -> list[Any]:
        self._steps_begun = step
        questions, self._questions = self._questions, []
        return questions

    def receive(self, step: int, digests: dict[tuple[int, int], str]) -> set[int]:
        """Takes them by adapter and rank. Returns the adapters that are now other bytes."""
        self._steps_ended, changed = step, set()
        for (number, rank), value in digests.items():
            known = self._digests.setdefault(number, [UNKNOWN] * self._ranks)
            if known[rank] not in (UNKNOWN, value):
                changed.add(number)
            known[rank] = value
        if changed:
            seen = self._first_seen.items()
            self._changed_names.update(name for name, (number, _) in seen if number in changed)
        return changed
