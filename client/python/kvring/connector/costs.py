"""What computing and loading cost in this engine, as it has lately seen them.

Where it has seen too little, each estimate errs towards trying the cache, because only a try
brings the evidence. A wrong estimate of prefill mends itself, since what is declined is computed.
"""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass

from kvring.connector import clock
from kvring.connector.fit import Fit

_IDLE_PAUSE_SECONDS = 0.001  # vLLM sleeps this long after a step that computes nothing
# A declined load teaches nothing, so after a slow spell loads need another try.
_COPY_MEMORY_SECONDS = 60.0
_TRUSTED_FACTOR = 8  # an estimate reaches this far beyond the largest sample
_RECENT_STEPS = 9
_MAX_STEPS_IN_FLIGHT = 64


@dataclass
class Step:
    prefill_tokens: int = 0
    attended_pairs: float = 0  # of a prefilled token and one before it
    decodes: bool = False
    is_typical: bool = True  # it does nothing else that takes time, such as encoding an image
    began_at: float = 0

    def add_prefill(self, first: int, end: int) -> None:
        self.prefill_tokens += end - first
        self.attended_pairs += (end - first) * (first + end) / 2


class _RecentMedian:
    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.value = 0.0

    def add(self, value: float) -> None:
        self._values.append(value)
        self.value = statistics.median_low(self._values)


class Costs:
    def __init__(self, steps_at_once: int) -> None:
        self._steps_at_once = steps_at_once
        self._in_flight: dict[int, Step] = {}
        self._last_ended_at = 0.0
        self._decode_step, self._empty_step = _RecentMedian(), _RecentMedian()
        self._prefill = Fit()
        self._load = Fit(_COPY_MEMORY_SECONDS)

    # ---- Learning ----

    def step_began(self, number: int, step: Step) -> None:
        step.began_at = clock.now()
        self._in_flight[number] = step
        self._in_flight.pop(number - _MAX_STEPS_IN_FLIGHT, None)

    def step_ended(self, number: int, waited_seconds: float) -> None:
        """Steps overlap, so one's time begins at the end of the one before it."""
        now, previous = clock.now(), self._last_ended_at
        self._last_ended_at = now
        step = self._in_flight.pop(number, None)
        if step is None or not step.is_typical:
            return
        seconds = max(now - max(previous, step.began_at) - waited_seconds, 0)
        if step.prefill_tokens:
            decoding = self._decode_step.value if step.decodes else 0
            sizes = (step.prefill_tokens, not decoding, step.attended_pairs)
            self._prefill.add(sizes, max(seconds - decoding, 0), seconds)
        else:
            (self._decode_step if step.decodes else self._empty_step).add(seconds)

    def loaded(self, blocks: int, seconds: float) -> None:
        if blocks and seconds:
            self._load.add((blocks, 1), seconds)

    # ---- Estimates, in seconds ----

    def prefill(self, first: int, end: int) -> float | None:
        """What these tokens of a prompt add to the steps. None until a prompt has been computed."""
        if not (samples := self._prefill.medians()):
            return None
        tokens, largest = end - first, max(samples)
        if tokens > _TRUSTED_FACTOR * largest.sizes[0]:
            # A small step is mostly the fixed cost of any step, which hides the rate.
            return tokens * largest.of_seconds / largest.sizes[0]
        farthest = max(sample.sizes[2] / sample.sizes[0] for sample in samples)
        context = min((first + end) / 2, _TRUSTED_FACTOR * farthest)
        return self._prefill.predict((tokens, 0, tokens * context))

    def step(self, is_busy: bool) -> float:
        """What a request loses by waiting for the next step."""
        if is_busy and self._decode_step.value:
            return self._decode_step.value
        return self._empty_step.value + _IDLE_PAUSE_SECONDS

    def copy(self, blocks: int) -> float:
        if self._load.count() < 2:  # the first one maps memory
            return 0
        sizes = [sample.sizes[0] for sample in self._load.medians()]
        # Large loads hide the delay in their noise, and it is all that decides a small one.
        size = min(max(blocks, min(sizes)), _TRUSTED_FACTOR * max(sizes))
        return self._load.predict((size, 1)) * min(blocks / size, 1)

    def load(self, blocks: int, is_busy: bool) -> float:
        """From a load's command to the step that can use it."""
        return self._steps_at_once * self.step(is_busy) + self.copy(blocks)
