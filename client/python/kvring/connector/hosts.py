"""One engine whose ranks lie on several hosts, each with its own sidecar.

The scheduler reaches only the sidecar of its own host. For each other host one worker is its relay.
Questions travel to the relays with the engine's steps, and answers come back with them, so nothing
more listens on the network.

Every host is sent the same lookups, prefetches and hints, and saves the same keys. Their policies
therefore learn the same, and evict the same conversations. A probe stays on the scheduler's host.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

import kvring

T = TypeVar("T")
Verb = Literal["lookup", "prefetch", "hint"]

_ANSWER_WITHIN_SECONDS = 0.002  # a relay waits so long for a lookup, to report it a step sooner
_MAX_ROUNDS = 3  # of lookups, to find a place at which every host has the window

_numbers = itertools.count()


class Question(NamedTuple):
    number: int
    verb: Verb
    keys: bytes
    key_count: int
    options: dict[str, Any]


class Answer(NamedTuple):
    count: int  # type: ignore[assignment]
    found: int
    token: kvring.Token | None = None
    problem: str = ""


@dataclass
class Questions:
    """Of one step."""

    asker: str  # the scheduler's host
    new: list[Question] = field(default_factory=list)
    withdrawn: list[int] = field(default_factory=list)  # to be cancelled, or their hits released


Answers = dict[tuple[int, str], Answer]  # by question and host


class HitOnAllHosts(kvring.Hit):
    """`tokens` has the leases on the other hosts."""

    def __init__(
        self, own: kvring.Hit, count: int, others: dict[str, Answer], release: Callable[[], Any]
    ) -> None:
        self._release_all = release
        super().__init__(own.token._replace(keys=count))
        self.found = max(min([own.found, *(answer.found for answer in others.values())]), count)
        self.sources = own.sources
        self.tokens = {host: answer.token for host, answer in others.items() if answer.token}

    def release(self) -> None:
        self._release_all()


class _OnAllHosts(Generic[T]):
    """`error` is that of this host's operation. Another host's failure is an answer of 0."""

    def __init__(self, hosts: Hosts, own: kvring.Operation[T], number: int) -> None:
        self._hosts, self._own, self._number = hosts, own, number

    @property
    def error(self) -> kvring.Error | None:
        return self._own.error

    def done(self) -> bool:
        return self._own.done() and self._hosts.answers_to(self._number) is not None

    def cancel(self) -> bool:
        self._hosts.withdraw(self._number)
        return self._own.cancel()

    def _wait_for_all(self, timeout: float | None) -> None:
        """Only this host is waited for, since the others answer only when the engine steps."""
        self._own.wait(timeout)
        if not self.done():
            raise TimeoutError("another host has not answered yet")


class _Prefetch(_OnAllHosts[int]):
    _count: int | None = None

    def done(self) -> bool:
        if self._count is None and super().done():
            others = self._hosts.answers_to(self._number) or {}
            self._count = min([self._own.wait(), *(answer.count for answer in others.values())])
            self.cancel()
        return self._count is not None

    def wait(self, timeout: float | None = None) -> int:
        self._wait_for_all(timeout)
        return self._count or 0


class _Lookup(_OnAllHosts[kvring.Hit]):
    def __init__(self, hosts: Hosts, keys: memoryview, options: dict[str, Any]) -> None:
        super().__init__(hosts, *hosts.ask("lookup", keys, options))
        self._keys, self._options = keys, options
        self._rounds = 1
        self._hit: HitOnAllHosts | None = None

    def done(self) -> bool:
        if self._hit is not None or not super().done():
            return self._hit is not None
        own, others = self._own.wait(), self._hosts.answers_to(self._number) or {}
        counts = {own.count, *(answer.count for answer in others.values())}
        count = min(counts)
        # A lease has a window's blocks only where it ends.
        if self._hosts.has_window and count and len(counts) > 1:
            if self._rounds < _MAX_ROUNDS:
                self.cancel()
                self._rounds += 1
                self._own, self._number = self._hosts.ask(
                    "lookup", self._keys[:count], self._options
                )
                return False
            count = 0
        hosts, number = self._hosts, self._number

        def release() -> None:
            own.release()
            hosts.withdraw(number)

        self._hit = HitOnAllHosts(own, count, others, release)
        return True

    def cancel(self) -> bool:
        """Unlike a lookup on one host, it may hold a hit before it has ended."""
        if self._hit is not None:
            return False
        super().cancel()
        if self._own.done():
            self._own.wait().release()
        return True

    def wait(self, timeout: float | None = None) -> kvring.Hit:
        self._wait_for_all(timeout)
        assert self._hit is not None
        return self._hit


class Hosts:
    """The scheduler's side. It searches like a cache, and a hit is what all hosts hold.

    `others` is None until the workers have said where they are.
    """

    def __init__(
        self,
        cache: kvring.Cache,
        own: str,
        others: Collection[str] | None,
        has_window: bool,
        logger: logging.Logger,
    ) -> None:
        self.others, self.has_window = others, has_window
        self.probe, self.status = cache.probe, cache.status
        self._cache, self._logger = cache, logger
        self._outbox = Questions(own)
        self._answers: dict[int, dict[str, Answer]] = {}
        self._failing: set[str] = set()

    def lookup(self, keys: memoryview, **options: Any) -> _Lookup:
        return _Lookup(self, keys, options)

    def prefetch(self, keys: memoryview, **options: Any) -> _Prefetch:
        return _Prefetch(self, *self.ask("prefetch", keys, options))

    def hint(self, keys: memoryview, **options: Any) -> kvring.Hint:
        """The answer is this host's."""
        operation, number = self.ask("hint", keys, options)
        del self._answers[number]
        return cast(kvring.Hint, operation)

    def ask(self, verb: Verb, keys: memoryview, options: dict[str, Any]) -> tuple[Any, int]:
        operation, number = getattr(self._cache, verb)(keys, **options), next(_numbers)
        self._answers[number] = {}
        if self.others is None or self.others:
            self._outbox.new.append(Question(number, verb, keys.tobytes(), len(keys), options))
        return operation, number

    def answers_to(self, number: int) -> dict[str, Answer] | None:
        """None until every host has answered."""
        answers = self._answers.get(number)
        is_whole = self.others is not None and len(answers or ()) == len(self.others)
        return answers if is_whole else None

    def withdraw(self, number: int) -> None:
        if self._answers.pop(number, None) is not None and (self.others is None or self.others):
            self._outbox.withdrawn.append(number)

    def has_questions(self) -> bool:
        return bool(self._outbox.new or self._outbox.withdrawn)

    def take_questions(self) -> Questions:
        questions, self._outbox = self._outbox, Questions(self._outbox.asker)
        return questions

    def receive(self, answers: Answers) -> None:
        for (number, host), answer in answers.items():
            if number in self._answers:
                self._answers[number][host] = answer
            if answer.problem and host not in self._failing:
                self._failing.add(host)
                self._logger.warning(
                    "kvring: nothing hits for now, since on %s: %s", host, answer.problem
                )
            elif not answer.problem and host in self._failing:
                self._failing.remove(host)
                self._logger.info("kvring: the sidecar on %s answers again", host)


class Relay:
    """Asks its host's sidecar what the scheduler has asked its own."""

    def __init__(self, cache: kvring.Cache, host: str) -> None:
        self.cache, self._host = cache, host
        self._unanswered: dict[int, kvring.Lookup | kvring.Prefetch] = {}
        self._hits: dict[int, kvring.Hit] = {}
        self._new_lookups: list[kvring.Lookup] = []

    def ask(self, questions: Questions) -> None:
        for question in questions.new:
            shape = question.key_count, len(question.keys) // question.key_count
            keys = memoryview(question.keys).cast("B", shape)
            operation = getattr(self.cache, question.verb)(keys, **question.options)
            if question.verb != "hint":
                self._unanswered[question.number] = operation
            if question.verb == "lookup":
                self._new_lookups.append(operation)
        for number in questions.withdrawn:
            if (pending := self._unanswered.pop(number, None)) is not None:
                pending.cancel()
            if (hit := self._hits.pop(number, None)) is not None:
                hit.release()

    def take_answers(self) -> Answers:
        lookups, self._new_lookups = self._new_lookups, []
        give_up = time.monotonic() + _ANSWER_WITHIN_SECONDS
        for lookup in lookups:
            with contextlib.suppress(TimeoutError):
                lookup.wait(max(give_up - time.monotonic(), 0))
        ended = [number for number, operation in self._unanswered.items() if operation.done()]
        return {(number, self._host): self._answer(number) for number in ended}

    def _answer(self, number: int) -> Answer:
        operation = self._unanswered.pop(number)
        problem = (self.cache.status().problem or str(operation.error)) if operation.error else ""
        if isinstance(operation, kvring.Prefetch):
            return Answer(operation.wait(), operation.found, problem=problem)
        hit = self._hits[number] = operation.wait()
        return Answer(hit.count, hit.found, hit.token, problem)
