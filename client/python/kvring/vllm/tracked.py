"""One request, as the scheduler's half sees it.

    NEW --ask--> ASKING --hit, and blocks--> LOADING --ended--> ADMITTED --scheduled--> COMPUTING
                  ^  |  `------- nothing to load, or not by us ----^                        |
                  |  `- ask again                                                           |
                  `--------- preempted, or its load failed: from any later phase -----------'

A request can end in any phase. What it had in flight does not depend on it: a load's hit and a
save's blocks are held elsewhere, until the workers report.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import kvring
from kvring.connector import clock
from kvring.connector.retention import Retention
from kvring.connector.search import Search
from kvring.vllm.hints import Hints
from kvring.vllm.keys import Keys


class Phase(enum.Enum):
    NEW = enum.auto()
    ASKING = enum.auto()
    LOADING = enum.auto()
    ADMITTED = enum.auto()
    COMPUTING = enum.auto()


@dataclass
class Tracked:
    request: Any
    keys: Keys
    may_load: bool
    may_save: bool
    retention: Retention
    hints: Hints
    phase: Phase = Phase.NEW
    search: Search | None = None
    is_searched: bool = False  # ahead of its turn. There may have been nothing to search for
    first_asked_at: float = 0.0
    cached_tokens: int = 0  # from the engine's own cache, and from our load
    matched_keys: int = 0  # what we last said that we would load
    unproven_steps: int = 0
    stored: int = 0  # leading keys that the sidecar has, or has been sent
    saves_in_flight: int = 0
    was_kept: bool = False  # its keep, if it has one, has been issued
    sources: kvring.Sources | None = None  # of its load

    def loadable_end(self, first: int) -> int:
        """For a load from key `first`. One token is left to compute, to sample the next from."""
        tokens = self.request.num_tokens - 1
        if self.hints.max_load_tokens is not None:
            tokens = min(tokens, first * self.keys.key_tokens + self.hints.max_load_tokens)
        return self.keys.count_within(tokens) if self.may_load else 0

    def savable(self, tokens: int) -> int:
        """How many of so many leading tokens may be saved."""
        most = self.hints.max_offload_tokens
        return tokens if most is None else min(tokens, most)

    def ask(self, local_tokens: int) -> None:
        if self.phase is not Phase.ASKING:
            self.first_asked_at = clock.now()
        self.phase, self.cached_tokens, self.stored = Phase.ASKING, local_tokens, 0

    def admit(self, loaded_tokens: int, in_background: bool) -> None:
        self.phase = Phase.LOADING if loaded_tokens and in_background else Phase.ADMITTED
        self.cached_tokens += loaded_tokens
        self.search = None

    def load_failed(self) -> None:
        """A key that keeps hitting and failing would otherwise be tried for ever."""
        self.may_load, self.stored = False, 0

    def schedule(self, unproven_steps: int) -> None:
        """If any connector loads within a request's first step, the request may build on that load,
        and nobody knows for so many steps whether it worked on every rank."""
        is_first = self.phase is not Phase.COMPUTING
        self.unproven_steps = unproven_steps if is_first else max(self.unproven_steps - 1, 0)
        self.phase = Phase.COMPUTING

    @property
    def can_be_saved(self) -> bool:
        return self.may_save and self.phase is Phase.COMPUTING and not self.unproven_steps
