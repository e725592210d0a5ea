"""The client of the kvring sidecar, which keeps an LLM engine's KV blocks for reuse.

cache = kvring.attach(tensors, factors={"model": "llama-3.1-8b"})
cache.save(keys, blocks).wait()
with cache.lookup(keys).wait() as hit:
    cache.load(hit, blocks[: hit.count]).wait()
"""

from kvring._cache import Cache, Status, attach
from kvring._errors import Error, UsageError
from kvring._layout import Group
from kvring._memory import alloc
from kvring._native import lib as _lib
from kvring._operation import (
    Estimate,
    Hint,
    Hit,
    Load,
    Lookup,
    Operation,
    Prefetch,
    Probe,
    Save,
    Sources,
    Token,
)
from kvring._subscription import BlockEvent, Subscription, block_id

__version__: str = _lib.kvr_version().decode()

__all__ = [
    "BlockEvent",
    "Cache",
    "Error",
    "Estimate",
    "Group",
    "Hint",
    "Hit",
    "Load",
    "Lookup",
    "Operation",
    "Prefetch",
    "Probe",
    "Save",
    "Sources",
    "Status",
    "Subscription",
    "Token",
    "UsageError",
    "alloc",
    "attach",
    "block_id",
]
