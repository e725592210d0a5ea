"""One save or load, from SGLang's slots to its end, with no wait on the scheduler's thread.

On a GPU the slots are themselves on the device, and a forward pass may still use their pages. So
they are fetched in the background, and the copy is ordered after both by a stream of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import kvring
from kvring.connector import clock
from kvring.sglang.pools import Memory

Blocks = list[list[int | None]]  # for each table, one for each key
Submit = Callable[[Blocks, Any], "kvring.Operation[int]"]


class Copy:
    """`slots` has those of each table's last blocks, and `submit` takes blocks and a stream."""

    def __init__(self, copier: Copier, slots: dict[str, Any], keys: int, submit: Submit) -> None:
        self._copier, self._submit, self.keys = copier, submit, keys
        self._blocks = {
            table.name: (slots[table.name][:: table.slots_per_block] // table.slots_per_block).to(
                "cpu", non_blocking=True
            )
            for table in copier.memory.tables
            if table.name in slots
        }
        self._ready = copier.record_ready() if copier.stream is not None else None
        self.began_at = clock.now()
        self.operation: kvring.Operation[int] | None = None
        self.problem = ""

    @property
    def blocks(self) -> int:
        return sum(map(len, self._blocks.values()))

    @property
    def nbytes(self) -> int:
        tables = self._copier.memory.tables
        return sum(len(self._blocks.get(it.name, ())) * it.block_bytes for it in tables)

    def start(self) -> None:
        """If it can, and has not."""
        if self.operation or self.problem:
            return
        if self._ready:
            if not self._ready.indices_ready.query():
                return
            self._ready.wait(self._copier.stream)
        blocks: Blocks = []
        for table in self._copier.memory.tables:
            listed = self._blocks[table.name].tolist() if table.name in self._blocks else []
            blocks.append([None] * (self.keys - len(listed)) + listed)
        try:
            self.operation = self._submit(blocks, self._copier.stream)
        except kvring.Error as error:
            self.problem = str(error)

    def has_ended(self) -> bool:
        """Then nothing touches its pages any more."""
        if self.operation is None:
            return bool(self.problem)
        if not self.operation.done():
            return False
        self.problem = str(self.operation.error or "")
        return True

    def is_whole(self) -> bool:
        return bool(self.operation and not self.problem and self.operation.wait() == self.keys)

    def cancel(self) -> None:
        """A copy that has started goes on."""
        if self.operation:
            self.operation.cancel()
        else:
            self.problem = self.problem or "it was cancelled"

    def wait(self, seconds: float | None = None) -> None:
        try:
            if self.operation:
                self.operation.wait(seconds)
        except (TimeoutError, kvring.Error):
            return  # `has_ended` tells


class Copier:
    def __init__(self, memory: Memory, record_ready: Callable[[], Any]) -> None:
        self.memory, self.record_ready = memory, record_ready
        self.stream = torch.cuda.Stream(memory.device) if memory.device.type == "cuda" else None
