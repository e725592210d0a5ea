"""What the lists are made of."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

logger = logging.getLogger("vllm.kvring")

_Entry = TypeVar("_Entry")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_REQUIRED = inspect.Parameter.empty


class Verdict(enum.Enum):
    KEY = enum.auto()
    NAMESPACE = enum.auto()
    GEOMETRY = enum.auto()  # in the namespace too, by the tensors and their description
    WEIGHTS = enum.auto()  # covered by the identity of the weights or of an adapter
    HARMLESS = enum.auto()
    NO_LOAD = enum.auto()  # the KV is right and is saved, but it cannot stand in for computing
    BYPASS = enum.auto()


@dataclass(frozen=True)
class Rule:
    verdict: Verdict
    reason: str
    factor: str = ""
    # From the object that has the field, what the verdict applies to; None if it does not apply.
    pick: Callable[[Any], Any] | None = None
    part: str = ""  # the list of the field's own fields


def rules(
    verdict: Verdict, reason: str, names: str, pick: Callable[[Any], Any] | None = None
) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(verdict, reason, pick=pick))


def harmless(reason: str, names: str) -> dict[str, Rule]:
    return rules(Verdict.HARMLESS, reason, names)


def table(*groups: dict[str, _Entry]) -> dict[str, _Entry]:
    merged: dict[str, _Entry] = {}
    for group in groups:
        if twice := merged.keys() & group.keys():
            raise ValueError(f"{sorted(twice)} have two verdicts; remove one")
        merged |= group
    return merged


def _default_of(field: Any) -> Any:
    """Takes a field of dataclasses, pydantic or msgspec."""
    if callable(getattr(field, "default_factory", None)):
        try:
            return field.default_factory()
        except (TypeError, ValueError):  # it needs other fields
            return _REQUIRED
    return _default_of(field.default) if hasattr(field.default, "is_required") else field.default


def fields_of(kind: type) -> dict[str, Any]:
    """The fields of a dataclass or a msgspec struct, or else its constructor's parameters."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field for field in dataclasses.fields(kind)}
    if hasattr(kind, "__struct_fields__"):
        from msgspec.structs import fields

        return {field.name: field for field in fields(kind)}
    return dict(inspect.signature(kind).parameters)


@functools.cache
def _defaults_of_inputs(kind: type, known: frozenset[str]) -> dict[str, str]:
    """Private and derived fields follow from the others, and may differ between ranks."""
    return {
        name: _stable_repr(_default_of(field))
        for name, field in fields_of(kind).items()
        if name not in known
        and not name.startswith("_")
        and False not in (getattr(field, "init", True), getattr(field.default, "init", True))
    }


def _stable_repr(value: Any) -> str:
    """The same in every process."""
    if isinstance(value, set | frozenset):
        value = sorted(map(_stable_repr, value))
    return _ADDRESS.sub("", repr(value))


def unknown_values(holder: Any, known: frozenset[str]) -> dict[str, str]:
    """The fields that a newer vLLM has added, where they are not at their defaults."""
    kind: Any = type(holder)
    defaults = _defaults_of_inputs(kind, known)
    values = {
        name: _stable_repr(getattr(holder, name)) for name in defaults if hasattr(holder, name)
    }
    return {name: value for name, value in values.items() if value != defaults[name]}


def content_or_text(value: str) -> str:
    """A file counts by what it holds, since its copies have other paths."""
    try:
        return hashlib.sha256(Path(value).read_bytes()).hexdigest()
    except (OSError, ValueError):
        return value


@functools.cache
def say_unknown(names: str, outcome: str) -> None:
    """Once in a process."""
    logger.warning(
        "kvring: this version of the connector does not know vLLM's %s, so %s; upgrade kvring",
        names,
        outcome,
    )
