"""The four targets, each as a ratio within the run, and whether it is met."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

from report.tables import table
from serving.models import MODELS
from serving.ratios import Ratio, time_ratio
from serving.results import BASELINE, EMPTY, KVRING, Results, Series

_RELATIONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le}


class Target(NamedTuple):
    load: str
    measure: str
    relation: str
    bound: float


_SOONER = Target(
    "ram", "First token of a whole-context hit, times sooner than the best peer", "≥", 1.5
)
_TARGETS = (
    Target("chat", "Chat throughput ÷ the best peer's", ">", 1),
    Target("agent", "Agent throughput ÷ the best peer's", ">", 1),
    Target("misses", "Throughput when nothing hits ÷ no connector's", "≥", 0.98),
    Target("ram", "First token from RAM ÷ no connector's, at the worst length", "≤", 1.05),
    Target("ssd", "First token from a slow SSD ÷ no connector's, at the worst length", "≤", 1.05),
)


def peers_of(results: Results) -> list[str]:
    others = (BASELINE, EMPTY, KVRING)
    return [name for name in results.contenders if name.partition(":")[0] not in others]


def lead(results: Results, series: Series) -> Ratio | None:
    """The best peer's time over kvring's."""
    ratios = [time_ratio(series, peer, KVRING) for peer in peers_of(results)]
    return min(filter(None, ratios), key=lambda ratio: ratio.value, default=None)


def _ratio(results: Results, target: Target) -> Ratio | None:
    if not (measured := results.of(target.load)):
        return None
    if target == _SOONER or target.load in ("chat", "agent"):
        return lead(results, measured[-1])
    if target.load == "misses":
        return time_ratio(measured[0], BASELINE, KVRING)
    ratios = [time_ratio(series, KVRING, BASELINE) for series in measured]
    return max(filter(None, ratios), key=lambda ratio: ratio.value, default=None)


def _verdict(results: Results, target: Target, ratio: Ratio | None) -> str:
    if KVRING in results.failures:
        return "**missed**: kvring failed"
    has_peers = target == _SOONER or target.load in ("chat", "agent")
    rivals = peers_of(results) if has_peers else [BASELINE]
    if failed := [name for name in rivals if name in results.failures]:
        return f"**not shown**: {' and '.join(failed)} failed"
    if not ratio:
        return "skipped" if target.load in results.skipped else "not run"
    holds = _RELATIONS[target.relation]
    is_met = holds(ratio.value, target.bound)
    is_clear = ratio.interval and all(holds(end, target.bound) == is_met for end in ratio.interval)
    return ("met" if is_met else "**missed**") + ("" if is_clear else ", within the noise")


def _rows(results: Results) -> Iterator[list[str]]:
    for target in (_SOONER, *_TARGETS) if results.model == "kv-heavy" else _TARGETS:
        ratio = _ratio(results, target)
        bound, verdict = f"{target.relation} {target.bound:g}", _verdict(results, target, ratio)
        yield [MODELS[results.model].title, target.measure, str(ratio or ""), bound, verdict]


def judge(runs: list[Results]) -> str:
    rows = (row for results in runs for row in _rows(results))
    return table(["Model", "Measure", "Ratio", "Target", "Result"], rows)
