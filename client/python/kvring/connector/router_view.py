"""What routers have been told of the host's blocks, and what they must be told next.

It does no I/O. Routers drop a block whose parent they do not know, so such a block waits for its
parent. After a reset the new snapshot is compared with what was told, because the only way to make
a router forget everything would take the engine's own blocks too.

A host may hold millions of blocks. Their state is therefore kept as bytes, which the garbage
collector need not visit while the engine waits.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import kvring
from kvring.connector.descriptions import Description

_BITS = {"ram": 1, "ssd": 2}
_ID_BYTES = 16
_RECORD = struct.Struct(f"BBBI{_ID_BYTES}s")
_NO_PARENT = bytes(_ID_BYTES)
_MAX_AWAITED = 1 << 16  # descriptions of blocks that may never be stored


@dataclass
class Run:
    """Consecutive blocks of one tier."""

    tier: str
    blocks: list[Description]


@dataclass
class Changes:
    """To be published in this order. A block that moves is then never in no tier."""

    repeated: dict[str, list[bytes]] = field(default_factory=dict)  # removed, to be stored again
    stored: list[Run] = field(default_factory=list)
    removed: dict[str, list[bytes]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.stored or self.removed)


@dataclass(slots=True)
class _Block:
    """Tiers are bits."""

    held: int = 0  # by the present snapshot and the events since
    told: int = 0  # to any router
    told_all: int = 0  # to those that have come lately too
    parent: bytes = _NO_PARENT
    hash: bytes = b""


class RouterView:
    def __init__(self, group: int) -> None:
        self._group = group
        self._records: dict[bytes, bytes] = {}
        # Those that the engine has given, and for a while those from annexes.
        self._descriptions: dict[bytes, bytes] = {}
        self._from_annexes: dict[bytes, bytes] = {}
        self._awaited: deque[bytes] = deque()
        self._children: dict[bytes, dict[bytes, None]] = {}  # the ids that wait for a parent
        self._due: deque[bytes] = deque()
        self._losses: dict[bytes, None] = {}
        self._snapshot = 0
        self._repeats = False
        self.is_synced = False
        self._unswept: list[bytes] = []

    def _get(self, name: bytes) -> _Block:
        if (record := self._records.get(name)) is None:
            return _Block()
        held, told, told_all, snapshot, parent = _RECORD.unpack_from(record)
        if snapshot != self._snapshot:
            held, told_all = 0, 0 if self._repeats else told_all
        return _Block(held, told, told_all, parent, record[_RECORD.size :])

    def _put(self, name: bytes, block: _Block) -> None:
        fields = block.held, block.told, block.told_all, self._snapshot, block.parent
        self._records[name] = _RECORD.pack(*fields) + block.hash

    # ---- What it is given ----

    def is_told(self, name: bytes) -> bool:
        return self._records.get(name, b"\0\0")[1] != 0

    def describe(self, name: bytes, description: bytes) -> None:
        """Of a block that is held, or is about to be saved."""
        self._descriptions[name] = description
        if name in self._records:
            self._due.append(name)
        else:
            self._await(name)

    def _await(self, name: bytes) -> None:
        self._awaited.append(name)
        if (
            len(self._awaited) > _MAX_AWAITED
            and (old := self._awaited.popleft()) not in self._records
        ):
            self._descriptions.pop(old, None)

    def repeat(self) -> None:
        """The next snapshot is told in full."""
        self._reset()
        self._repeats = True

    def _reset(self) -> None:
        self._snapshot += 1
        self._repeats &= not self.is_synced or bool(self._unswept)
        self.is_synced = False
        self._unswept = []

    def apply(self, events: Iterable[kvring.BlockEvent]) -> None:
        for event in events:
            if event.kind == "reset":
                self._reset()
            elif event.kind == "synced":
                self.is_synced = True
                self.sweep()
            elif event.group == self._group and event.tier:
                self._apply(event, _BITS[event.tier])

    def _apply(self, event: kvring.BlockEvent, tier: int) -> None:
        name, block = event.id, self._get(event.id)
        if event.kind == "removed":
            block.held &= ~tier
            self._losses[name] = None
        else:
            block.held |= tier
            if block.parent == _NO_PARENT:
                block.parent = event.parent or _NO_PARENT
            if event.annex:
                self._from_annexes[name] = event.annex
                if name not in self._records:  # the sidecar will give it again when it is needed
                    self._descriptions.pop(name, None)
            self._due.append(name)
        self._put(name, block)

    def sweep(self) -> None:
        """Takes back what the snapshot has not confirmed so far."""
        self._unswept = list(self._records)

    # ---- What it gives ----

    def has_work(self) -> bool:
        return bool(self._due or self._unswept)

    def take_changes(self, most: int) -> Changes:
        """It looks at about so many blocks."""
        changes = Changes()
        runs: dict[str, Run] = {}
        for _ in range(most):
            if self._due:
                self._tell(self._due.popleft(), changes, runs)
        losses, self._losses = self._losses, {}
        for name in [*losses, *self._unswept[-most:]]:
            self._take_back(name, changes, is_final=name in losses or self.is_synced)
        del self._unswept[-most:]
        return changes

    def _tell(self, name: bytes, changes: Changes, runs: dict[str, Run]) -> None:
        block = self._get(name)
        annex = self._from_annexes.pop(name, b"")
        content = self._descriptions.get(name, annex)
        if not (content and (tiers := block.held & ~block.told_all)):
            return
        if block.parent != _NO_PARENT and not self._get(block.parent).told_all:
            if annex:
                self._from_annexes[name] = annex
            self._children.setdefault(block.parent, {})[name] = None
            return
        if (description := Description.decode(content)) is None:
            return
        for tier in _names(tiers & block.told):  # llm-d counts how often a block was stored
            changes.repeated.setdefault(tier, []).append(block.hash)
        for tier in _names(tiers):
            last = runs[tier].blocks[-1] if tier in runs else None
            if not (
                last and (last.hash, last.common) == (description.parent_hash, description.common)
            ):
                runs[tier] = Run(tier, [])
                changes.stored.append(runs[tier])
            runs[tier].blocks.append(description)
        block.told |= tiers
        block.told_all |= tiers
        block.hash = description.hash
        self._put(name, block)
        self._due.extendleft(self._children.pop(name, ()))

    def _take_back(self, name: bytes, changes: Changes, is_final: bool) -> None:
        """While the sidecar is only away, the engine's descriptions are kept for its return."""
        block = self._get(name)
        for tier in _names(block.told & ~block.held):
            changes.removed.setdefault(tier, []).append(block.hash)
        block.told &= block.held
        block.told_all &= block.held
        if block.held or (name in self._descriptions and not is_final):
            self._put(name, block)
            return
        for table in (self._records, self._from_annexes):
            table.pop(name, None)
        # The engine's sighting of its next save may have come before this event.
        if name in self._descriptions:
            self._await(name)
        if siblings := self._children.get(block.parent):
            siblings.pop(name, None)
            if not siblings:
                del self._children[block.parent]


def _names(tiers: int) -> list[str]:
    return [name for name, bit in _BITS.items() if tiers & bit]
