"""Gives the same work to each contender in turn, in an order that rotates."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from serving.contender import Contender
from serving.results import Series

_Result = TypeVar("_Result")
_MIN_ROUNDS = 4


async def take_turns(
    contenders: Sequence[Contender], work: Callable[[Contender], Awaitable[_Result]], first: int = 0
) -> dict[str, _Result]:
    """What each returned, in the order given. One that fails, now or earlier, is absent."""
    running = [contender for contender in contenders if not contender.failure]
    returned = {}
    for place in range(len(running)):
        contender = running[(first + place) % len(running)]
        async with contender.failing_alone():
            await contender.resume()
            returned[contender.name] = await work(contender)
            contender.pause()
    return {each.name: returned[each.name] for each in running if not each.failure}


def rounds_within(seconds: float, rounds: int | None) -> Iterator[int]:
    """Numbers the given rounds, or else as many as fit, in an even number."""
    deadline = time.monotonic() + seconds

    def is_wanted(number: int) -> bool:
        if rounds:
            return number < rounds
        return number < _MIN_ROUNDS or number % 2 == 1 or time.monotonic() < deadline

    return itertools.takewhile(is_wanted, itertools.count())


@contextlib.asynccontextmanager
async def counting(contenders: Sequence[Contender], series: Series) -> AsyncIterator[None]:
    """Records how much the engines' counters grow meanwhile."""
    before = await take_turns(contenders, lambda contender: contender.engine.counters())
    yield
    after = await take_turns(contenders, lambda contender: contender.engine.counters())
    for name, counters in after.items():
        series.counters[name] = {k: v - before[name].get(k, 0) for k, v in counters.items()}
