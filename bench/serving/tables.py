"""The results as the Markdown of each marked section."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import numpy as np

from report.tables import figure, table
from serving import outputs, targets
from serving.models import MODELS
from serving.ratios import time_ratio
from serving.results import BASELINE, KVRING, Results, Series

_LOADS = {"chat": "Chats", "agent": "Agents", "misses": "Nothing hits"}
_TIERS = {"ram": "RAM", "ssd": "slow SSD"}
_MAX_IDLE_CPU = 0.03


def _has_failed(results: Results, series: Series, name: str) -> bool:
    """The counters are read last, so only a contender that finished the series has them."""
    return name in results.failures and name not in series.counters


def _load_row(results: Results, series: Series, name: str) -> list[str]:
    replies = series.replies(name)
    if _has_failed(results, series, name) or not replies:
        return ["failed" if name in results.failures else "no requests", *[""] * 6]
    first_ms = np.percentile([1000 * reply.first_token_seconds for reply in replies], [50, 95])
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    tokens = prompt_tokens + sum(len(reply.tokens) for reply in replies)
    loaded = series.counters[name]["connector_hit_tokens"]
    return [
        str(len(replies)),
        *map(figure, first_ms),
        figure(tokens / sum(turn.seconds for turn in series.turns(name))),
        "" if name == BASELINE else str(time_ratio(series, BASELINE, name) or ""),
        f"{sum(reply.cached_tokens for reply in replies) / prompt_tokens:.1%}",
        f"{loaded / prompt_tokens:.1%}",
    ]


def _loads(runs: list[Results]) -> str:
    rows = [
        [
            f"{MODELS[results.model].title}: {title}" if name == results.contenders[0] else "",
            name,
            *_load_row(results, series, name),
        ]
        for results in runs
        for load, title in _LOADS.items()
        for series in results.of(load)
        for name in results.contenders
    ]
    heading = ["Load", "Connector", "Requests", "First token p50, ms", "p95", "Tokens a second"]
    heading += ["÷ none", "Prompt tokens hit", "By the connector"]
    return table(heading, rows) if rows else ""


def _first_token(results: Results, series: Series, name: str) -> str:
    if series.load == "ssd" and name not in (BASELINE, KVRING):
        return ""
    if _has_failed(results, series, name):
        return "failed"
    replies = series.replies(name)
    median = figure(1000 * statistics.median(reply.first_token_seconds for reply in replies))
    hit = statistics.mean(reply.cached_tokens for reply in replies) / series.hit_tokens
    return median if name == BASELINE or hit == 1 else f"{median} ({hit:.0%} hit)"


def _sweep_row(results: Results, series: Series) -> list[str]:
    declined = series.counters.get(KVRING, {}).get("kvring_declined_tokens", 0)
    return [
        f"{MODELS[results.model].title}, {_TIERS[series.load]}",
        f"{series.hit_tokens:,}",
        str(len(series.rounds)),
        *(_first_token(results, series, name) for name in results.contenders),
        str(time_ratio(series, KVRING, BASELINE) or ""),
        str(targets.lead(results, series) or ""),
        f"{declined / (len(series.rounds) or 1):,.0f}",
    ]


def _sweeps(runs: list[Results]) -> str:
    rows = [_sweep_row(run, series) for run in runs for series in run.series if series.hit_tokens]
    heading = ["First token, ms", "Tokens stored", "Rounds", *runs[0].contenders]
    heading += ["kvring ÷ none", "Best peer ÷ kvring", "Tokens declined a request"]
    return table(heading, rows) if rows else ""


def _checks(results: Results) -> Iterator[str]:
    for name, reason in results.failures.items():
        yield f"**{name} failed** with `{reason}`"
    for load, reason in results.skipped.items():
        yield f"the load `{load}` was **skipped**: {reason}"
    for name, found in outputs.compare(results).items():
        wrong = f"**{found.wrong} wrong**" if found.wrong else "none wrong"
        yield (
            f"{name} gave {found.equal} equal answers, {found.near_ties} near-ties and {wrong}. "
            f"Log probabilities differed by at most {found.largest_gap:.1g}"
        )
    if results.idle_cpu:
        shares = [
            f"{name} {share:.1%}" if share <= _MAX_IDLE_CPU else f"**{name} {share:.1%}, too much**"
            for name, share in results.idle_cpu.items()
        ]
        yield f"the share of a core used outside its own turns was {', '.join(shares)}"
    if results.ssd_bytes_per_second:
        yield _ssd_note(results, results.ssd_bytes_per_second)


def _ssd_note(results: Results, bytes_per_second: float) -> str:
    note, swept = f"the slow SSD gave {bytes_per_second / 1e6:.0f} MB/s", results.of("ssd")
    if turns := swept[-1].turns(BASELINE):
        size = swept[-1].hit_tokens * MODELS[results.model].token_bytes
        seconds = statistics.median(turn.seconds for turn in turns)
        note += f", and computing the whole context makes {size / seconds / 1e6:.0f} MB/s of KV"
    counters = (series.counters.get(KVRING, {}) for series in swept)
    if from_ram := sum(each.get("kvring_hit_tokens:ram", 0) for each in counters):
        note += f". **{from_ram:,.0f} tokens of that sweep came from RAM**"
    return note


def sections(runs: list[Results]) -> dict[str, str]:
    checks = [f"- {MODELS[run.model].title}: {line}.\n" for run in runs for line in _checks(run)]
    return {
        "serving-loads": _loads(runs),
        "serving-sweep": _sweeps(runs),
        "serving-checks": "".join(checks),
        "serving-targets": targets.judge(runs),
    }
