"""One model's run: starts the contenders, puts them through the loads, and stops them."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from serving import loads, slow_disk, trace
from serving.caches import Kvring
from serving.contender import Contender
from serving.models import MODELS, Model
from serving.results import BASELINE, KVRING, Results
from serving.sweep import sweep

# Misses come first and fill the caches, so that the others meet them evicting, as in service.
LOADS = ("misses", "chat", "agent", "ram", "ssd")


@dataclass(frozen=True)
class Plan:
    contenders: list[str]
    loads: list[str]
    rounds: int | None
    entries: list[trace.Entry]
    ssd_bytes_per_second: int
    output: Path


async def run(name: str, plan: Plan) -> Results:
    model, results = MODELS[name], Results(name, plan.contenders)
    shutil.rmtree(plan.output / name, ignore_errors=True)
    async with contextlib.AsyncExitStack() as stack:
        # Not under the output folder, whose path may be too long for a socket.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvring-")))
        contenders = []
        for number, contender in enumerate(plan.contenders):
            home, logs = scratch / str(number), plan.output / name / contender
            home.mkdir()
            logs.mkdir(parents=True)
            contenders.append(Contender(contender, model, home, logs))
            stack.push_async_callback(contenders[-1].stop)
        with _timed(results, "start"):
            location = model.locate(scratch)
            await asyncio.gather(*(contender.start(location) for contender in contenders))
        with _timed(results, "warm-up"):
            await loads.warm_up(contenders, model)
        for load in filter(plan.loads.__contains__, LOADS):
            with _timed(results, load):
                await _run_load(load, contenders, model, plan, results)
        results.failures = {each.name: each.failure for each in contenders if each.failure}
        results.idle_cpu = {each.name: each.idle_cpu for each in contenders if not each.failure}
    return results


@contextlib.contextmanager
def _timed(results: Results, part: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    results.seconds[part] = time.monotonic() - start
    print(f"{results.model}: {part} took {results.seconds[part]:.0f} s", file=sys.stderr)


async def _run_load(
    load: str, contenders: list[Contender], model: Model, plan: Plan, results: Results
) -> None:
    if load == "misses":
        results.series.append(await loads.misses(contenders, model, plan.rounds))
    elif load == "chat":
        results.series.append(await loads.chats(contenders, model, plan.rounds))
    elif load == "agent" and not plan.entries:
        results.skipped[load] = "no trace was given; add TRACE=FILE"
    elif load == "agent":
        results.series.append(await loads.agents(contenders, model, plan.rounds, plan.entries))
    elif load == "ram":
        results.series += await sweep(contenders, model, plan.rounds, load)
    else:
        await _sweep_slow_ssd(contenders, model, plan, results)


async def _sweep_slow_ssd(
    contenders: list[Contender], model: Model, plan: Plan, results: Results
) -> None:
    """kvring gets its SSD only now, since that would be more cache than the peers have."""
    pair = [each for each in contenders if each.name in (BASELINE, KVRING)]
    ours = next((each for each in pair if each.name == KVRING and not each.failure), None)
    if not ours or not isinstance(ours.cache, Kvring):
        results.skipped["ssd"] = "kvring is not running"
        return
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=plan.output)))
        try:
            limit = stack.enter_context(slow_disk.limited_reads(folder, plan.ssd_bytes_per_second))
        except OSError as error:
            results.skipped["ssd"] = f"this machine cannot slow a disk down: {error}"
            return
        stack.callback(ours.cache.stop)
        async with ours.failing_alone():
            ours.forget_idle_start()
            limit(await ours.cache.restart_with_ssd(folder))
            rate = slow_disk.measure_rate(ours.cache.socket, ours.cache.evict)
            if rate > 1.5 * plan.ssd_bytes_per_second:
                results.skipped["ssd"] = f"the limit did not hold: {rate / 1e6:.0f} MB/s were read"
                return
            results.ssd_bytes_per_second = rate
        await loads.warm_up(pair, model, "a new sidecar")
        if ours.failure:
            results.skipped["ssd"] = "kvring failed"
        else:
            results.series += await sweep(pair, model, plan.rounds, "ssd")
