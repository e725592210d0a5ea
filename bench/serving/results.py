"""What is asked and what is measured. The JSON file holds these as they are."""

from __future__ import annotations

from dataclasses import dataclass, field

BASELINE, EMPTY, KVRING = "none", "empty", "kvring"


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    answer_tokens: int
    conversation: int | None = None  # its requests never overlap


@dataclass
class Reply:
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int  # from vLLM's own cache or from the connector
    tokens: list[int]
    logprobs: list[float]


@dataclass
class Turn:
    seconds: float
    replies: list[Reply]


Round = dict[str, Turn]  # by contender; each got the same requests


@dataclass
class Series:
    load: str
    hit_tokens: int = 0  # in a sweep
    rounds: list[Round] = field(default_factory=list)
    counters: dict[str, dict[str, float]] = field(default_factory=dict)  # growth, by contender

    def turns(self, contender: str) -> list[Turn]:
        return [turns[contender] for turns in self.rounds if contender in turns]

    def replies(self, contender: str) -> list[Reply]:
        return [reply for turn in self.turns(contender) for reply in turn.replies]


@dataclass
class Results:
    """Of one model."""

    model: str
    contenders: list[str]
    series: list[Series] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the reason, by contender
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by load
    idle_cpu: dict[str, float] = field(default_factory=dict)  # cores used outside its own turns
    ssd_bytes_per_second: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # what each part of the run took

    def of(self, load: str) -> list[Series]:
        return [series for series in self.series if series.load == load]
