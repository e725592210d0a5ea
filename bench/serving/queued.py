"""The first token of an SSD hit that has waited in vLLM's queue, against a RAM hit's."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from report.tables import figure, judged, rewrite, table
from serving import processes, slow_disk
from serving.caches import Kvring
from serving.engine import Engine
from serving.loads import text
from serving.models import MODELS, VOCABULARY
from serving.ratios import time_ratio
from serving.results import Request, Series, Turn

_MODEL = MODELS["kv-heavy"]
_TARGET = 1.1
_BLOCKER = Request([VOCABULARY.start], _MODEL.context_tokens)
_BLOCKER_START_SECONDS = 0.1
_READ_SAMPLES = 5
_MAX_PLAY_SECONDS = 90
# Each with whether it is on the SSD, and whether it waits.
_RAM, _SSD = "From RAM, after the wait", "From the SSD, after the wait"
_CASES = {_RAM: (False, True), _SSD: (True, True), "From the SSD, with no wait": (True, False)}


async def _read_seconds(engine: Engine, cache: Kvring) -> float:
    """Of a plain lookup as large as the hit, while the engine competes for the cores."""
    blocker = asyncio.create_task(engine.complete(_BLOCKER))
    await asyncio.sleep(_BLOCKER_START_SECONDS)
    rate = await asyncio.to_thread(slow_disk.measure_rate, cache.socket, cache.evict)
    blocker.cancel()
    return _MODEL.context_tokens * _MODEL.token_bytes / rate


async def _first_token(engine: Engine, request: Request, wait_seconds: float) -> Turn:
    """Counted from when the request ahead, which holds the only place in the batch, is aborted."""
    blocker = asyncio.create_task(engine.complete(_BLOCKER))
    await asyncio.sleep(_BLOCKER_START_SECONDS)
    sent = time.perf_counter()
    answer = asyncio.create_task(engine.complete(request))
    await asyncio.sleep(wait_seconds)
    if not blocker.cancel():
        raise RuntimeError("the request ahead ended before the read would; raise --ssd-rate")
    waited = time.perf_counter() - sent
    reply = await answer
    return Turn(reply.first_token_seconds - waited, [reply])


async def _warm_up(engine: Engine) -> None:
    """From these prompts the connector learns what computing costs."""
    words = random.Random("warm-up")
    for divisor in (8, 2):
        await engine.complete(Request(text(words, _MODEL.context_tokens // divisor), 8))


async def _play(engine: Engine, cache: Kvring, rounds: int, read_seconds: float) -> Series:
    series, ends_at = Series("queued"), time.monotonic() + _MAX_PLAY_SECONDS
    request = Request(text(random.Random("queued"), _MODEL.context_tokens + 1), 1)
    expected = await engine.complete(request)
    for number in range(rounds + 1):
        turns, names = {}, list(_CASES)
        for name in names if number % 2 else reversed(names):
            is_from_ssd, waits = _CASES[name]
            await engine.empty_own_cache()
            if is_from_ssd:
                cache.evict()
            turns[name] = await _first_token(engine, request, read_seconds if waits else 0)
            if turns[name].replies[0].tokens != expected.tokens:
                raise RuntimeError(f"a wrong answer: {name}")
        series.rounds.append(turns)
        if number and time.monotonic() > ends_at:
            break
    del series.rounds[0]  # the first loads map memory
    return series


def _table(series: Series, read_seconds: float) -> str:
    rows = []
    for name in _CASES:
        ratio, replies = time_ratio(series, name, _RAM), series.replies(name)
        assert ratio
        milliseconds = 1000 * statistics.median(turn.seconds for turn in series.turns(name))
        hit = statistics.mean(reply.cached_tokens for reply in replies) / _MODEL.context_tokens
        verdict = {
            _RAM: ["", ""],
            _SSD: [judged(str(ratio), ratio.value <= _TARGET), f"≤ {_TARGET}"],
        }.get(name, [str(ratio), ""])
        rows.append([name, figure(milliseconds), f"{hit:.0%}", *verdict])
    heading = ["Hit", "First token, ms", "Tokens loaded", "÷ RAM", "Target"]
    note = f"The read took {figure(1000 * read_seconds)} ms, and so did the wait."
    return f"{table(heading, rows)}\n{note} Times are medians of {len(series.rounds)} rounds.\n"


async def _measure(options: argparse.Namespace) -> str:
    processes.cancel_on_signals()
    logs = options.output.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvring-")))
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=logs)))
        limit = None
        try:
            limit = stack.enter_context(slow_disk.limited_reads(disk, options.ssd_rate * 10**6))
        except OSError as error:
            print(f"The disk runs at its own speed: {error}", file=sys.stderr)
        cache = Kvring({}, _MODEL.cache_bytes, scratch, logs)
        stack.callback(cache.stop)
        await cache.start()
        sidecar = await cache.restart_with_ssd(disk)
        if limit:
            limit(sidecar)
        location, log = _MODEL.locate(scratch), logs / "vllm.log"
        one_place = ["--max-num-seqs", 1]
        engine = Engine(_MODEL, location, cache.connector, cache.environment, log, one_place)
        stack.push_async_callback(engine.stop)
        await engine.wait_until_up()
        await _warm_up(engine)
        reads = [await _read_seconds(engine, cache) for _ in range(_READ_SAMPLES)]
        read_seconds = statistics.median(reads)
        return _table(await _play(engine, cache, options.rounds, read_seconds), read_seconds)


def main() -> None:
    parser = argparse.ArgumentParser("make bench-queue", description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, choices=range(2, 1000), metavar="N", default=24, help="at most")
    add("--ssd-rate", type=int, choices=range(20, 10**5), metavar="MB/S", default=400)
    add("--keep-docs", action="store_true", help="leave docs/performance.md alone")
    add("--docs", type=Path, default=Path("docs"))
    add("--output", type=Path, default=Path("build/serving/queued"), help="for the logs")
    options = parser.parse_args()
    processes.isolate()
    try:
        section = asyncio.run(_measure(options))
    except asyncio.CancelledError:
        raise SystemExit("Interrupted. Every server has been stopped.") from None
    print(section)
    if not options.keep_docs:
        rewrite(options.docs / "performance.md", "queued-hit", section)


if __name__ == "__main__":
    main()
