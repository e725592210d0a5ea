"""Keys and block lists, from Python's forms to the library's."""

from __future__ import annotations

import errno
import math
from array import array
from collections.abc import Sequence
from typing import Any

from kvring import _native
from kvring._errors import UsageError

Key = bytes | bytearray | memoryview
Keys = Sequence[Key] | memoryview


def _explain_keys(keys: Sequence[Any], name: str) -> UsageError:
    for position, key in enumerate(keys):
        where = name.format(position)
        if not isinstance(key, bytes | bytearray | memoryview):
            return UsageError(f"{where} is {type(key).__name__}; a key is bytes")
        if not _native.MIN_KEY_BYTES <= len(key) <= _native.MAX_KEY_BYTES:
            return UsageError(
                f"{where} has {len(key)} bytes; a key has {_native.MIN_KEY_BYTES} to "
                f"{_native.MAX_KEY_BYTES}"
            )
    return UsageError("a key is a plain string of bytes")


def _join(keys: Sequence[Key], name: str) -> tuple[bytes, bytes]:
    """The keys end to end, and their sizes."""
    try:
        joined, sizes = b"".join(keys), bytes(map(len, keys))
    except (TypeError, ValueError):
        raise _explain_keys(keys, name) from None
    uniform = sizes.count(sizes[:1]) == len(sizes)
    distinct = sizes[:1] if uniform else set(sizes)
    total = len(sizes) * sizes[0] if uniform else sum(sizes)
    if total != len(joined) or not all(
        _native.MIN_KEY_BYTES <= size <= _native.MAX_KEY_BYTES for size in distinct
    ):
        raise _explain_keys(keys, name)
    return joined, sizes[:1] if uniform else sizes


def _join_rows(table: memoryview) -> tuple[bytes, bytes]:
    """The same for a key in each row, which saves looking at each one."""
    if table.ndim != 2 or table.itemsize != 1:
        raise UsageError("keys in one memoryview are its rows: it needs two axes of bytes")
    content = table.tobytes()
    return content, _join([content[: len(content) // len(table)]], "each key")[1]


def put_keys(request: _native.Request, keys: Keys, parent: Key | None = None) -> None:
    if not isinstance(keys, list | tuple | memoryview):
        if isinstance(keys, bytes | bytearray | str) or not hasattr(keys, "__iter__"):
            raise UsageError(f"keys is a list of bytes, not {type(keys).__name__}")
        keys = list(keys)
    if len(keys) > _native.MAX_KEYS:
        raise UsageError(
            f"{len(keys)} keys are more than the limit of {_native.MAX_KEYS} a request", errno.E2BIG
        )
    request.key_count = len(keys)
    if keys:
        request.keys, sizes = (
            _join_rows(keys) if isinstance(keys, memoryview) else _join(keys, "key {}")
        )
        if len(sizes) == 1:
            request.key_bytes = sizes[0]
        else:
            request.key_sizes = sizes
    if parent is not None:
        request.parent, (request.parent_bytes,) = _join([parent], "the parent")


def _as_list(blocks: Any) -> list[Any]:
    try:
        return list(blocks.tolist() if hasattr(blocks, "tolist") else blocks)
    except TypeError:
        raise UsageError(f"blocks is a list of indices, not {blocks!r}") from None


def block_lists(blocks: Any, group_count: int) -> tuple[list[list[Any]], bool]:
    """One list a group, and whether the caller gave them in that form."""
    if group_count == 0:
        raise UsageError("a client that attached without memory can only look up")
    outer = _as_list(blocks)
    nested = bool(outer) and hasattr(outer[0], "__iter__") and getattr(outer[0], "ndim", 1) > 0
    lists = [_as_list(inner) for inner in outer] if nested else [outer]
    if not outer:
        lists *= group_count
    if len(lists) != group_count:
        raise UsageError(f"{group_count} groups need as many lists of blocks, not {len(lists)}")
    return lists, nested


def put_blocks(request: _native.Request, lists: list[list[Any]], spans: Sequence[int]) -> None:
    indices = array("I")
    for group, (blocks, span) in enumerate(zip(lists, spans, strict=True)):
        if len(blocks) != request.key_count // span:
            raise UsageError(
                f"{request.key_count} keys need {request.key_count // span} blocks in group "
                f"{group}, not {len(blocks)}"
            )
        try:
            indices.fromlist(blocks)
        except (TypeError, OverflowError):
            indices.extend(
                _native.NO_BLOCK if block is None else _native.whole_number("a block", block)
                for block in blocks
            )
    request.blocks = indices.tobytes()


def put_terms(request: _native.Request, erase_tag: str | None, ttl: float | None, era: int) -> None:
    if erase_tag is not None:
        request.erase_tag = _native.c_text("erase_tag", erase_tag)
        try:
            erase_tag.encode()
        except UnicodeEncodeError:
            raise UsageError("erase_tag is not UTF-8 text, so no command could name it") from None
    if ttl is not None:
        if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not ttl > 0:
            raise UsageError(f"ttl is {ttl!r}; give a positive number of seconds, or None")
        request.ttl_ns = max(int(min(ttl * 1e9, 2**62)), 1)
    request.era = _native.whole_number("era", era)


def one_key(key: Key) -> bytes:
    return _join([key], "the key")[0]


def put_annexes(request: _native.Request, annexes: Sequence[Key | None]) -> None:
    if isinstance(annexes, bytes | bytearray | memoryview | str) or not hasattr(
        annexes, "__iter__"
    ):
        raise UsageError(f"annexes is a list of bytes or None, not {type(annexes).__name__}")
    parts = [b"" if annex is None else annex for annex in annexes]
    if len(parts) != request.key_count:
        raise UsageError(f"{request.key_count} keys need as many annexes, not {len(parts)}")
    for position, part in enumerate(parts):
        if not isinstance(part, bytes | bytearray | memoryview):
            raise UsageError(f"annex {position} is {type(part).__name__}; give bytes or None")
        parts[position] = bytes(part)
    if any(parts):
        request.annexes = b"".join(parts)
        request.annex_sizes = array("I", map(len, parts)).tobytes()


def put_hints(
    request: _native.Request, keep: float | None, ended: str | None, **switches: bool
) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} is {value!r}; give True or False")
    said = [name for name, value in switches.items() if value]
    if ended is not None:
        if ended not in ("tool_call", "end_of_turn"):
            raise UsageError(f"ended is {ended!r}; give 'tool_call', 'end_of_turn' or None")
        said.append(ended)
    if keep is not None:
        if isinstance(keep, bool) or not isinstance(keep, int | float) or not keep >= 0:
            raise UsageError(f"keep is {keep!r}; give a number of seconds, or 0 to end a keep")
        request.keep_ns = math.ceil(min(keep, 1e9) * 1e9)
        said.append("keep")
    request.hints = sum(1 << _native.HINTS.index(name) for name in said)
