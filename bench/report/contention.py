"""What other work in the sidecar costs a request, beside the same request without it."""

from __future__ import annotations

from collections.abc import Iterator

from report.tables import bench, figure, judged, table

_MAX_RATIO = 2
_MIN_SAVE_RATIO = 0.95
_MAX_MICROSECONDS_MORE = 2000
_DISTURBANCES = {
    "a drop": "A bystander's p99 beside the drop of a million blocks",
    "idle clients": "Beside 1,000 idle clients",
    "an SSD hit of twice the pool": "Beside an SSD hit of twice the pool",
}


def _bystander(*flags: object) -> Iterator[list[str]]:
    report = bench("bystander", *flags)
    for name, measure in _DISTURBANCES.items():
        part = report[name]
        beside, alone = part["p99 beside it, us"], part["p99 alone, us"]
        is_met = beside <= max(_MAX_RATIO * alone, alone + _MAX_MICROSECONDS_MORE)
        yield [
            f"{measure}, {part['requests beside it']:,} requests",
            f"{figure(beside)} µs, median {figure(part['beside it, us'][1])}",
            f"{figure(alone)} µs, median {figure(part['alone, us'][1])}",
            judged(f"{figure(beside / alone)}, {(beside - alone) / 1000:+.2f} ms", is_met),
            "≤ 2, or +2 ms",
        ]


def _absent(*flags: object) -> list[str]:
    starts = bench("absent", *flags)["starts"].values()
    worst = max(starts, key=lambda start: start["with / without"])
    return [
        f"An absent key with a million SSD records, at the worst of {len(starts)} starts",
        f"{figure(worst['with records, us'][1])} µs",
        f"{figure(worst['with none, us'][1])} µs",
        judged(figure(worst["with / without"]), worst["with / without"] <= _MAX_RATIO),
        "≤ 2",
    ]


def _snapshot(*flags: object) -> list[str]:
    report = bench("snapshot", *flags)
    ratio = report["p99 beside / alone"]
    return [
        f"A bystander's p99 beside a snapshot of {report['listed blocks']:,} blocks",
        f"{figure(report['p99 beside it, us'])} µs",
        f"{figure(report['p99 alone, us'])} µs",
        judged(figure(ratio), ratio <= _MAX_RATIO),
        "≤ 2",
    ]


def _subscribed(*flags: object) -> Iterator[list[str]]:
    report = bench("subscribed", *flags)
    for reader in ("live", "frozen"):
        ratio = report[f"{reader} / alone"][1]
        yield [
            f"Saving a block of {report['block bytes'] // 1024} KiB, with a {reader} subscriber",
            f"{figure(1e6 / report[f'{reader}, blocks a second'][1])} µs",
            f"{figure(1e6 / report['alone, blocks a second'][1])} µs",
            judged(f"{figure(ratio)} of the rate", ratio >= _MIN_SAVE_RATIO),
            f"≥ {_MIN_SAVE_RATIO}",
        ]


def latencies(rounds: int, *flags: object) -> str:
    """`flags` go to kvring-bench."""
    flags = ("--rounds", rounds, *flags)
    rows = [*_bystander(*flags), _absent(*flags), _snapshot(*flags), *_subscribed(*flags)]
    return table(["Measure", "With it", "Without", "Result", "Target"], rows)
