"""The settings that every connector has, and how a user's words become them."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

_Settings = TypeVar("_Settings", bound="CommonSettings")

_SWITCHES = {"true": True, "on": True, "yes": True, "1": True}
_SWITCHES |= {"false": False, "off": False, "no": False, "0": False}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(ms|s)?")
_LONGEST_LOOKUP_SECONDS = 60


def read_text(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError("text")
    return value


def read_switch(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[word]


def read_seconds(value: Any) -> float:
    match = _DURATION.fullmatch(str(value).strip())
    seconds = float(match[1]) / (1000 if match[2] == "ms" else 1) if match else 0
    if not 0 < seconds <= _LONGEST_LOOKUP_SECONDS:
        raise ValueError(
            f'seconds, above 0 and up to {_LONGEST_LOOKUP_SECONDS}, like 0.5 or "500ms"'
        )
    return seconds


def read_count(value: Any) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", str(value).strip()):
        raise ValueError("a whole number above 0")
    return int(value)


def setting(reader: Callable[[Any], Any], default: Any = None) -> Any:
    """A field. The reader's ValueError says what the value must be."""
    return dataclasses.field(default=default, metadata={"reader": reader})


@dataclasses.dataclass(frozen=True)
class CommonSettings:
    """A connector adds its own in a subclass."""

    WHERE: ClassVar[str] = "the settings"  # what its user calls the place that they are given in

    socket: str | None = setting(read_text)
    weights_id: str | None = setting(read_text)  # names the weights, in place of their digest
    # Without it, the wait follows the time that the hit would save.
    lookup_timeout: float | None = setting(read_seconds)
    always_load: bool = setting(read_switch, False)

    @classmethod
    def read(cls: type[_Settings], given: Mapping[str, Any] | None) -> _Settings:
        readers = {field.name: field.metadata["reader"] for field in dataclasses.fields(cls)}
        values = {}
        for key, value in (given or {}).items():
            if key not in readers:
                nearest = difflib.get_close_matches(key, readers, n=1, cutoff=0)[0]
                raise ValueError(
                    f"kvring: {cls.WHERE} has the unknown key '{key}'; did you mean "
                    f"'{nearest}'? The keys are {', '.join(readers)}"
                )
            try:
                if value is not None:
                    values[key] = readers[key](value)
            except ValueError as kind:
                raise ValueError(
                    f"kvring: the setting '{key}' must be {kind}, not {value!r}"
                ) from None
        return cls(**values)


@dataclasses.dataclass(frozen=True)
class ServerSettings(CommonSettings):
    """Of an engine that routers send requests to."""

    kv_events: bool = setting(read_switch, True)  # wherever the engine publishes its own
    store_tokens: bool = setting(read_switch, False)
    announce_rate: int = setting(read_count, 10_000)  # blocks a second
