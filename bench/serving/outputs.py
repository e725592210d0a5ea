"""Whether the contenders gave the same answers.

A hit changes the shapes of the engine's sums, and so their rounding. That moves a log probability
in its last digits, and now and then swaps two tokens that were level. Wrong KV moves it far more,
even where the greedy token survives.
"""

from __future__ import annotations

from dataclasses import dataclass

from serving.results import Reply, Results

MAX_ROUNDING = 0.002  # of a log probability in float32


@dataclass
class Agreement:
    equal: int = 0
    near_ties: int = 0
    wrong: int = 0
    largest_gap: float = 0

    def add(self, expected: Reply, got: Reply) -> None:
        # The steps after the first unequal token have unequal inputs.
        pairs = zip(expected.tokens, got.tokens, strict=True)
        steps = next((step + 1 for step, (a, b) in enumerate(pairs) if a != b), len(got.tokens))
        gaps = [abs(expected.logprobs[step] - got.logprobs[step]) for step in range(steps)]
        self.largest_gap = max(self.largest_gap, *gaps)
        if not all(gap <= MAX_ROUNDING for gap in gaps):
            self.wrong += 1
        elif expected.tokens != got.tokens:
            self.near_ties += 1
        else:
            self.equal += 1


def compare(results: Results) -> dict[str, Agreement]:
    """Each contender's replies against those of the first in the same round."""
    agreements: dict[str, Agreement] = {}
    for turns in (turns for series in results.series for turns in series.rounds):
        names = list(turns)
        for name in names[1:]:
            for expected, got in zip(turns[names[0]].replies, turns[name].replies, strict=True):
                agreements.setdefault(name, Agreement()).add(expected, got)
    return agreements
