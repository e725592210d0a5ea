"""The SGLang connector. Only `KvringLinker` imports SGLang, when it is first asked for.

SGLang runs a scheduler on every rank, and they meet in collectives. So whatever decides which of
SGLang's calls a rank makes must be the same on all ranks. Clocks and the sidecar's answers are
not, and reach SGLang only through futures and the sums that it takes of them.

- SGLang's interface, and what it lacks: `linker`; `engine` finds the scheduler and wraps its calls
- The namespace: `identity`, `factors`, `pools`, `namespace`
- The keys: `keys`
- Load or compute: `queue` says when a request looks, and `searches` what it finds
- Copies: `copies`, `saves`
- Routers: `routing`, `events`
- Statistics: `reporting`
"""

from __future__ import annotations

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "KvringLinker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvring.sglang.linker import KvringLinker

    return KvringLinker
