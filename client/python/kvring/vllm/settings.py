"""The connector's settings, from `kv_connector_extra_config`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_SWITCHES = {"true": True, "on": True, "yes": True, "1": True}
_SWITCHES |= {"false": False, "off": False, "no": False, "0": False}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(ms|s)?")
_LONGEST_LOOKUP_SECONDS = 60


def _text(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError("text")
    return value


def read_switch(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[word]


def _seconds(value: Any) -> float:
    match = _DURATION.fullmatch(str(value).strip())
    seconds = float(match[1]) / (1000 if match[2] == "ms" else 1) if match else 0
    if not 0 < seconds <= _LONGEST_LOOKUP_SECONDS:
        raise ValueError(
            f'seconds, above 0 and up to {_LONGEST_LOOKUP_SECONDS}, like 0.5 or "500ms"'
        )
    return seconds


_READERS: dict[str, Callable[[Any], Any]] = {
    "socket": _text,
    "weights_id": _text,
    "lookup_timeout": _seconds,
    "layer_by_layer": read_switch,
    "cache_media": read_switch,
    "always_load": read_switch,
    "block_major": read_switch,
}


@dataclass(frozen=True)
class Settings:
    socket: str | None = None
    weights_id: str | None = None  # names the weights, in place of their digest
    lookup_timeout: float | None = None  # else it follows the time that the hit would save
    layer_by_layer: bool = False
    cache_media: bool = True
    always_load: bool = False
    block_major: bool | None = None  # by default wherever it is known to be safe

    @classmethod
    def read(cls, given: Mapping[str, Any] | None) -> Settings:
        values = {}
        for key, value in (given or {}).items():
            if key not in _READERS:
                nearest = difflib.get_close_matches(key, _READERS, n=1, cutoff=0)[0]
                raise ValueError(
                    f"kvring: kv_connector_extra_config has the unknown key '{key}'; did you mean "
                    f"'{nearest}'? The keys are {', '.join(_READERS)}"
                )
            try:
                if value is not None:
                    values[key] = _READERS[key](value)
            except ValueError as kind:
                raise ValueError(
                    f"kvring: the setting '{key}' must be {kind}, not {value!r}"
                ) from None
        return cls(**values)
