"""The scheduler's saves, and its hold on their blocks.

It takes a reference of its own on each block. So whatever becomes of the request, nothing reuses
the block until every worker has reported, and vLLM frees the request as it always does.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvring.connector import clock
from kvring.vllm.groups import Geometry
from kvring.vllm.messages import SaveCommand
from kvring.vllm.routing import Routing
from kvring.vllm.tracked import Tracked

# After this, an engine that is out of blocks preempts a request rather than wait for a save.
_WORTH_WAITING_SECONDS = 0.5


@dataclass
class _Held:
    tracked: Tracked
    blocks: list[Any]
    workers_left: int
    since: float


class Saver:
    def __init__(self, geometry: Geometry, manager: Any, workers: int, routing: Routing) -> None:
        self._routing = routing
        self._geometry = geometry
        self._manager = manager
        self._workers = workers
        self._numbers = itertools.count()
        self._held: dict[int, _Held] = {}
        self._commands: list[SaveCommand] = []

    def save_up_to(self, tracked: Tracked, tokens: int) -> None:
        """`tokens` are computed when the command runs. A draft token has no hash yet."""
        if tokens < (tracked.stored + self._geometry.step) * self._geometry.key_tokens:
            return
        first, end = tracked.stored, tracked.keys.count_within(tracked.savable(tokens))
        if end <= first:
            return
        tracked.stored = end
        tables = self._manager.get_blocks(tracked.request.request_id).blocks
        blocks: list[list[Any]] = [
            [] if group.is_state else tables[group.index][first // group.span : end // group.span]
            for group in self._geometry.groups
        ]
        self._issue(tracked, first, end, blocks)

    def save_states(
        self, tracked: Tracked, states: list[tuple[int, int, int]], tokens: int
    ) -> None:
        """vLLM lists (group, block, the tokens that its state has seen)."""
        geometry = self._geometry
        for boundary in sorted({seen for _, _, seen in states}):
            end = tracked.keys.count_within(boundary)
            if (
                end * geometry.key_tokens != boundary
                or not tracked.cached_tokens < boundary <= tracked.savable(tokens)
            ):
                continue
            # A block may have been freed and handed out again since it was listed.
            wanted = tracked.request.block_hashes[end * geometry.hashes_per_key - 1]
            pool = self._manager.block_pool.blocks
            intact = {
                index: pool[block]
                for index, block, seen in states
                if seen == boundary and (pool[block].block_hash or b"").startswith(wanted)
            }
            blocks = [
                [intact[group.index]] if group.index in intact else [] for group in geometry.groups
            ]
            self._issue(tracked, end - geometry.step, end, blocks)

    def _issue(self, tracked: Tracked, first: int, end: int, blocks: list[list[Any]]) -> None:
        """Each group's blocks are the last of its part of the keys."""
        held = [block for listed in blocks for block in listed if not block.is_null]
        if not held:
            return
        self._manager.block_pool.touch(held)
        command = SaveCommand(
            number=next(self._numbers),
            keys=tracked.keys.between(first, end),
            parent=tracked.keys.between(first - 1, first)[0] if first else None,
            blocks=[
                [None] * ((end - first) // group.span - len(listed)) + block_ids(listed)
                for group, listed in zip(self._geometry.groups, blocks, strict=True)
            ],
            adapter=tracked.keys.adapter,
            retention=tracked.retention,
            passage=self._routing.saving(tracked, first, end),
        )
        self._held[command.number] = _Held(tracked, held, self._workers, clock.now())
        tracked.saves_in_flight += 1
        self._commands.append(command)

    def take_commands(self) -> list[SaveCommand]:
        commands, self._commands = self._commands, []
        return commands

    def withdraw_commands(self) -> None:
        for command in self.take_commands():
            self._end(command.number)

    def receive(self, ended: Counter[int]) -> None:
        for number, workers in ended.items():
            self._held[number].workers_left -= workers
            if self._held[number].workers_left == 0:
                self._end(number)

    def _end(self, number: int) -> None:
        held = self._held.pop(number)
        held.tracked.saves_in_flight -= 1
        self._free(held)

    def _free(self, held: _Held) -> None:
        self._manager.block_pool.free_blocks(reversed(held.blocks))

    def holds_blocks(self) -> bool:
        return bool(self._held)

    def frees_blocks_soon(self) -> bool:
        """Whether some block is held by nothing but saves, all of them young."""
        now = clock.now()
        young = [h for h in self._held.values() if now - h.since < _WORTH_WAITING_SECONDS]
        holds = Counter(block.block_id for held in young for block in held.blocks)
        return any(
            block.ref_cnt == holds[block.block_id] for held in young for block in held.blocks
        )

    @contextlib.contextmanager
    def letting_go(self) -> Iterator[None]:
        """For a moment in which nothing is allocated, the blocks count as free."""
        for held in self._held.values():
            self._free(held)
        try:
            yield
        finally:
            for held in self._held.values():
                self._manager.block_pool.touch(held.blocks)


def block_ids(blocks: list[Any]) -> list[int | None]:
    """The null block stands where a window has moved on."""
    return [None if block.is_null else block.block_id for block in blocks]
