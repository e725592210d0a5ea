"""The sidecar beside what the machine can do at best."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from report.shapes import SHAPES
from report.tables import bench, figure, judged, spread, table

_WORKING_SET_BYTES = 512 << 20


def _row(measure: str, ours: str, baseline: str, ratio: float, target: str = "") -> list[str]:
    """`target` is like "≤ 4"."""
    is_met = not target or (
        ratio <= float(target[2:]) if target[0] == "≤" else ratio >= float(target[2:])
    )
    return [measure, ours, baseline, judged(figure(ratio), is_met), target]


def _micros(values: Sequence[float]) -> str:
    return spread(values, " µs")


def _round_trips(rounds: int) -> Iterator[list[str]]:
    ipc = bench("ipc", "--rounds", rounds)
    polling = _micros(ipc["kvring polling, us"])
    line, socket = _micros(ipc["cache line, us"]), _micros(ipc["Unix socket, us"])
    measure = "`ipc`: an empty round trip, polling"
    yield _row(measure, polling, f"A cache line, {line}", ipc["polling / cache line"], "≤ 4")
    yield _row(
        "The same, times faster", polling, f"A Unix socket, {socket}", ipc["socket / polling"]
    )
    sleepy, futex = _micros(ipc["kvring from sleep, us"]), _micros(ipc["futex, us"])
    yield _row("The same from sleep", sleepy, f"A futex, {futex}", ipc["from sleep / futex"])


def _lookups(rounds: int) -> Iterator[list[str]]:
    lookup = bench("lookup", "--rounds", rounds)
    for name, measure, target in [
        (
            "a chain of 1,024 keys",
            "`lookup`: a prompt of 1,024 keys among a million, times faster",
            "≥ 15",
        ),
        ("1,024 unrelated keys", "The same for unrelated keys", "≥ 5"),
    ]:
        part = lookup[name]
        redis = f"Redis `EXISTS`, {_micros(part['Redis EXISTS, us'])}"
        yield _row(measure, _micros(part["kvring, us"]), redis, part["Redis / kvring"], target)
    index = bench("index", "--rounds", rounds)
    usual = f"1,024 among a million, {_micros(index['1,024 keys, us'])}"
    yield _row(
        "`index`: the store alone, among ten million",
        _micros(index["among ten times the blocks, us"]),
        usual,
        index["ten times the blocks / usual"],
        "≤ 1.5",
    )
    longer = _micros(index["10,240 keys, us"])
    yield _row("10,240 keys among a million", longer, usual, index["ten times the keys / usual"])


def _crowd(rounds: int) -> Iterator[list[str]]:
    crowd = bench("crowd", "--rounds", rounds)
    for action in ("save", "load"):
        many, one = (
            spread(crowd[f"{who}, GB/s"], " GB/s")
            for who in (f"64 {action}", f"1 client {action}s")
        )
        yield _row(
            f"`crowd`: 64 clients {action}",
            many,
            f"One, {one}",
            crowd[f"{action}, 64 / 1"],
            "≥ 0.9",
        )
    alone, beside = crowd["p99 of a small load alone, us"], crowd["p99 beside a bulk load, us"]
    yield _row(
        "A 64 KiB load beside a 1 GiB one: ms more at p99",
        f"{_micros(crowd['beside a bulk load, us'])}, p99 {figure(beside)}",
        f"Alone, {_micros(crowd['a small load alone, us'])}, p99 {figure(alone)}",
        (beside - alone) / 1000,
        "≤ 2",
    )


def latencies(rounds: int) -> str:
    rows = [*_round_trips(rounds), *_lookups(rounds), *_crowd(rounds)]
    return table(["Measure", "kvring", "Baseline", "Result", "Target"], rows)


def copies(rounds: int) -> str:
    rows = []
    for shape, times in [*((shape, 1) for shape in SHAPES), (SHAPES[0], 10)]:
        blocks = times * _WORKING_SET_BYTES // shape.block_bytes
        sizes = ("--block-size", shape.block_bytes, "--pieces", shape.pieces, "--blocks", blocks)
        copy = bench("copy", *sizes, "--rounds", rounds if times == 1 else max(rounds // 3, 1))
        row = [shape.name + ", pool of 5 GiB" * (times > 1)]
        for action in ("save", "load"):
            ratio = copy[f"{action} / streaming"]
            row += [spread(copy[f"kvring {action}, GB/s"]), judged(figure(ratio), ratio >= 0.9)]
            row += [figure(copy[f"{action} / memcpy"])]
        rows.append(row)
    baselines = ["÷ streaming", "÷ `memcpy`"]
    return table(["Blocks", "Save, GB/s", *baselines, "Load, GB/s", *baselines], rows)
