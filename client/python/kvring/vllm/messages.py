"""What the scheduler and the workers tell each other in each step. vLLM pickles these."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvring import Sources, Token
from kvring.connector.descriptions import Passage
from kvring.connector.hosts import Answers, Questions
from kvring.connector.retention import Retention
from kvring.vllm.adapters import Adapter

BlockLists = list[list[int | None]]  # a list for each cached group; None leaves a position out


@dataclass
class LoadCommand:
    request_id: str
    token: Token
    other_tokens: dict[str, Token]  # by host, for those that the scheduler is not on
    first: int
    blocks: BlockLists
    sources: Sources
    adapter: Adapter | None
    in_this_step: bool  # the step's forward pass reads the blocks, each layer as it arrives


@dataclass
class SaveCommand:
    number: int
    keys: list[bytes]
    parent: bytes | None
    blocks: BlockLists
    adapter: Adapter | None
    retention: Retention
    passage: Passage | None  # with `store_tokens`


@dataclass
class Commands(KVConnectorMetadata):
    step: int = 0
    nonce: str = ""  # empty until a reset or new weights; from then on, part of the namespace
    loads: list[LoadCommand] = field(default_factory=list)
    saves: list[SaveCommand] = field(default_factory=list)
    adapters: list[Any] = field(default_factory=list)  # LoRARequests whose digests are wanted
    wait_seconds: float = 0  # for loads to end, so that this step can report them
    has_forward_pass: bool = False
    questions: Questions | None = None  # if the ranks may lie on several hosts


@dataclass
class Report(KVConnectorWorkerMetadata):
    step: int = 0
    waited_seconds: float = 0  # the part of the step that was the connector's
    ended_saves: Counter[int] = field(default_factory=Counter)  # how many workers ended each
    load_seconds: dict[str, float] = field(default_factory=dict)
    failed_loads: set[str] = field(default_factory=set)
    outdated_nonces: set[str] = field(default_factory=set)  # of namespaces with old weights
    adapters: dict[tuple[int, int], str] = field(default_factory=dict)  # by number and rank
    hosts: set[tuple[str, int]] = field(default_factory=set)  # each with its number of ranks
    answers: Answers = field(default_factory=dict)
    problems: set[str] = field(default_factory=set)  # why a worker cannot cache

    def aggregate(self, other: Report) -> Report:
        return Report(
            max(self.step, other.step),
            max(self.waited_seconds, other.waited_seconds),
            self.ended_saves + other.ended_saves,
            {
                key: max(self.load_seconds.get(key, 0), other.load_seconds.get(key, 0))
                for key in self.load_seconds | other.load_seconds
            },
            self.failed_loads | other.failed_loads,
            self.outdated_nonces | other.outdated_nonces,
            self.adapters | other.adapters,
            self.hosts | other.hosts,
            self.answers | other.answers,
            self.problems | other.problems,
        )
