"""libkvring through ctypes, which lets go of the GIL for every call. Mirrors kvring.h."""

from __future__ import annotations

import ctypes
import errno
import operator
from ctypes import (
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from kvring._errors import Error, UsageError

MIN_KEY_BYTES = 8
MAX_KEY_BYTES = 64
MAX_KEYS = 131072
MAX_RUNS = 16384
NO_BLOCK = 0xFFFFFFFF
NAME_FACTOR = "kvring.name"
FOREVER = -1
FENCED = 1
BY_LAYER = 2
RAM_ONLY = 4
PAGE_BYTES = 4096
BLOCK_ID_BYTES = 16
WITH_ANNEXES = 1
# Each with the lowest bit first.
FEATURES = ("probe", "prefetch", "ram_only", "cancel", "retire", "erase", "hint", "subscribe")
HINTS = ("soon", "over", "tool_call", "end_of_turn", "keep", "rolling")
EVENT_KINDS = ("reset", "stored", "removed", "synced")
ROUTES = ("none", "shared", "staged", "cuda-ipc", "cuda-vmm")


class Run(Structure):
    _fields_ = (
        ("start", c_void_p),
        ("block_stride", c_int64),
        ("length", c_uint64),
        ("repeat_stride", c_int64),
        ("repeat", c_uint32),
        ("layer", c_uint32),
    )


class Group(Structure):
    _fields_ = (
        ("runs", POINTER(Run)),
        ("format", c_char_p),
        ("run_count", c_uint32),
        ("block_count", c_uint32),
        ("span", c_uint32),
        ("window", c_uint32),
    )


class Factor(Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


class AttachOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("socket", c_char_p),
        ("instance", c_char_p),
        ("factors", POINTER(Factor)),
        ("groups", POINTER(Group)),
        ("factor_count", c_uint32),
        ("group_count", c_uint32),
        ("shard", c_uint32),
        ("shard_count", c_uint32),
        ("timeout_ns", c_int64),
        ("poll_ns", c_int64),
    )


class Status(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("connected", c_uint32),
        ("route", c_uint32),
        ("layer_count", c_uint32),
        ("attaches", c_uint32),
        ("instance", c_char * 256),
        ("problem", c_char * 512),
        ("staged_because", c_char * 256),
        ("protocol_version", c_uint32),
        ("features", c_uint32),
        ("era", c_uint32),
    )


class Lease(Structure):
    _fields_ = (("boot_id", c_uint64), ("number", c_uint64))


class Request(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("keys", c_char_p),
        ("key_sizes", c_char_p),
        ("key_bytes", c_uint32),
        ("key_count", c_uint32),
        ("blocks", c_char_p),
        ("parent", c_char_p),
        ("parent_bytes", c_uint32),
        ("first_key", c_uint32),
        ("lease", Lease),
        ("timeout_ns", c_int64),
        ("tag", c_uint64),
        ("flags", c_uint32),
        ("reserved", c_uint32),
        ("stream", c_void_p),
        ("erase_tag", c_char_p),
        ("ttl_ns", c_int64),
        ("era", c_uint64),
        ("hints", c_uint64),
        ("keep_ns", c_int64),
        ("annexes", c_char_p),
        ("annex_sizes", c_char_p),
    )


class Result(Structure):
    _fields_ = (
        ("op", c_uint64),
        ("tag", c_uint64),
        ("status", c_int32),
        ("count", c_uint32),
        ("lease", Lease),
        ("reason", c_char_p),
        ("hit_blocks", c_uint32 * 4),  # or hit_pages
        ("elapsed_ns", c_int64),
        ("found", c_uint32),
        ("ram_count", c_uint32),
        ("expected_ns", c_int64),
        ("reserved", c_uint32 * 2),
    )


# struct kvr_event, as the struct module reads it: ctypes is too slow for a million of them.
EVENT_FORMAT = "IIII16s16sPII"

_SUBMIT = (c_int, c_void_p, POINTER(Request), POINTER(c_uint64))
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "kvr_version": (c_char_p,),
    "kvr_last_error": (c_char_p,),
    "kvr_alloc": (c_int, c_size_t, POINTER(c_void_p)),
    "kvr_free": (c_int, c_void_p),
    "kvr_attach": (c_int, POINTER(AttachOptions), POINTER(c_void_p)),
    "kvr_close": (None, c_void_p),
    "kvr_get_status": (c_int, c_void_p, POINTER(Status)),
    "kvr_shutdown": (c_int, c_void_p, c_int64),
    "kvr_retire": (c_int, c_void_p),
    "kvr_probe": _SUBMIT,
    "kvr_prefetch": _SUBMIT,
    "kvr_hint": _SUBMIT,
    "kvr_lookup": _SUBMIT,
    "kvr_save": _SUBMIT,
    "kvr_load": _SUBMIT,
    "kvr_signal": (c_int, c_void_p, c_uint64),
    "kvr_cancel": (c_int, c_void_p, c_uint64),
    "kvr_forget": (c_int, c_void_p, c_uint64),
    "kvr_release": (c_int, c_void_p, Lease),
    "kvr_wait": (c_int, c_void_p, c_uint64, c_int64, POINTER(Result)),
    "kvr_wait_layers": (c_int, c_void_p, c_uint64, c_uint32, c_int64),
    "kvr_poll": (c_int, c_void_p, POINTER(Result)),
    "kvr_fd": (c_int, c_void_p),
    "kvr_block_id": (c_int, c_char_p, c_size_t, c_char_p),
    "kvr_subscribe": (c_int, c_void_p, c_uint32, POINTER(c_void_p)),
    "kvr_subscription_read": (c_int, c_void_p, c_void_p, c_uint32, c_int64),
    "kvr_subscription_stop": (c_int, c_void_p),
    "kvr_unsubscribe": (None, c_void_p),
    "kvr_wake": (c_int, c_void_p),
}


def _load() -> ctypes.CDLL:
    path = Path(__file__).with_name("libkvring.so")
    if not path.exists():
        raise ImportError(f"{path} is missing; install the package with `pip install .`")
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()


def check(code: int) -> int:
    """Raises what a negative result of this thread's last call means."""
    if code >= 0:
        return code
    usage = -code in (errno.EINVAL, errno.E2BIG, errno.ERANGE, errno.ENAMETOOLONG)
    raise (UsageError if usage else Error)(lib.kvr_last_error().decode(errors="replace"), -code)


def whole_number(name: str, value: Any, least: int = 0, most: int = 0xFFFFFFFF) -> int:
    """ctypes would wrap a value that does not fit its field, without a word."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise UsageError(f"{name} is {number}; it must be from {least} to {most}")
    return number


def c_text(name: str, value: Any) -> bytes:
    """C would end the text at a zero byte, and two different texts would become one."""
    if not isinstance(value, str) or "\0" in value:
        raise UsageError(f"{name} must be text without a zero byte, not {value!r}")
    return value.encode(errors="surrogatepass")


def check_timeout(seconds: Any) -> None:
    try:
        is_time = seconds is None or seconds >= 0
    except TypeError:
        is_time = False
    if not is_time:
        raise UsageError(f"a timeout is a number of seconds from 0 up, not {seconds!r}")


def nanoseconds(seconds: float | None) -> int:
    """For the library's fields, in which 0 means the default."""
    if seconds is None:
        return 0
    check_timeout(seconds)
    return FOREVER if seconds > 1e9 else max(int(seconds * 1e9), 1)
