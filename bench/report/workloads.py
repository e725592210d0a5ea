"""Generated traces that are hard on an eviction policy. A request is a list of block ids."""

from __future__ import annotations

import heapq
import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

Request = list[int]


class _Author:
    def __init__(self, seed: int) -> None:
        self.random, self._ids = random.Random(seed), itertools.count()

    def prompt(self, length: int = 0) -> Request:
        return list(itertools.islice(self._ids, length or self.random.randint(4, 16)))

    def prompts(self, count: int) -> list[Request]:
        return [self.prompt() for _ in range(count)]

    def popular(self, prompts: list[Request], count: int) -> list[Request]:
        return self.random.choices(
            prompts, [rank**-0.9 for rank in range(1, len(prompts) + 1)], k=count
        )


def _scan(author: _Author) -> Iterator[Request]:
    """Popular prompts, between bursts that never come back."""
    prompts = author.prompts(600)
    for _ in range(12):
        yield from author.popular(prompts, 700) + author.prompts(300)


def _loop(author: _Author) -> Iterator[Request]:
    yield from author.prompts(300) * 30


def _changing_loops(author: _Author) -> Iterator[Request]:
    for length in (100, 400, 50, 250, 150, 30):
        yield from author.prompts(length) * 8


def _shifting_popular(author: _Author) -> Iterator[Request]:
    """All prompts are replaced at once, again and again."""
    for _ in range(10):
        yield from author.popular(author.prompts(400), 1000)


def _shifting_even(author: _Author) -> Iterator[Request]:
    for _ in range(12):
        yield from author.random.choices(author.prompts(180), k=800)


def _drifting(author: _Author) -> Iterator[Request]:
    """The newer a prompt, the likelier it is asked for."""
    prompts = author.prompts(1)
    for _ in range(12_000):
        if author.random.random() < 0.3:
            prompts.append(author.prompt())
            yield prompts[-1]
        else:
            yield prompts[-1 - min(int(author.random.expovariate(1 / 80)), len(prompts) - 1)]


def _reversing(author: _Author) -> Iterator[Request]:
    """Only short prompts come back, then only long ones: what was learnt turns false."""
    for returning in (2, 20) * 4:
        waiting = []
        for _ in range(1000):
            yield (prompt := author.prompt(author.random.choice((2, 20))))
            if len(prompt) == returning:
                waiting.append(prompt)
            if len(waiting) > 40:
                yield waiting.pop(author.random.randrange(20))


def _agents(author: _Author) -> Iterator[Request]:
    """Long conversations behind one preamble, each at a pace of its own."""
    preamble, waiting = author.prompt(4), list[tuple[float, int, float, Request]]()
    for number in range(40):
        waiting.append((author.random.random(), number, 0, []))
    waiting.sort()
    for _ in range(5000):
        now, number, pace, prompt = heapq.heappop(waiting)
        if not prompt or author.random.random() < 0.04:
            pace = author.random.lognormvariate(0, 1)
            prompt = preamble + author.prompt(author.random.randint(10, 60))
        yield (prompt := prompt + author.prompt(author.random.randint(1, 2)))
        gap = pace * author.random.lognormvariate(0, 0.5)
        heapq.heappush(waiting, (now + gap, number, pace, prompt))


WORKLOADS: dict[str, Callable[[_Author], Iterator[Request]]] = {
    "scan": _scan,
    "loop": _loop,
    "changing loops": _changing_loops,
    "shifting, popular": _shifting_popular,
    "shifting, even": _shifting_even,
    "drifting": _drifting,
    "reversing": _reversing,
    "agents": _agents,
}
POOL_BLOCKS = (100, 250, 500, 1000, 1500, 2000, 3000, 5000)


def requests(name: str, seed: int = 1) -> list[Request]:
    return list(WORKLOADS[name](_Author(seed)))


def write(name: str, path: Path, seed: int = 1) -> Path:
    lines = ({"input_length": 512 * len(ids), "hash_ids": ids} for ids in requests(name, seed))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
