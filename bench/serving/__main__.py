"""Measures real `vllm serve` with each connector. A full run rewrites docs/performance.md."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import json
import lzma
from importlib.metadata import version
from pathlib import Path

import kvring
from report.tables import rewrite
from serving import caches, outputs, processes, tables, trace
from serving.models import MODELS
from serving.results import BASELINE, Results
from serving.run import LOADS, Plan, run

_NARROWING = ("models", "loads", "contenders", "rounds", "ssd_rate", "keep_docs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("make bench-serving", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    add(
        "--contenders",
        nargs="+",
        metavar="KIND[:KEY=VALUE,...]",
        default=list(caches.USUAL_KINDS),
        help=f"of {', '.join(caches.KINDS)}; a kind may come again with other settings",
    )
    add("--rounds", type=int, metavar="N", help="of every load, and of each length in a sweep")
    add("--trace", type=Path, help="plain or .xz; without it the agent load is skipped")
    add("--ssd-rate", type=int, metavar="MB/S", default=50, help="the slow SSD's read limit")
    add("--keep-docs", action="store_true", help="leave the docs alone even after a full run")
    add("--docs", type=Path, default=Path("docs"))
    add("--output", type=Path, default=Path("build/serving"), help="for results.json and the logs")
    return parser


def _plan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Plan:
    for flag, value in (("--rounds", options.rounds), ("--ssd-rate", options.ssd_rate)):
        if value is not None and value < 1:
            parser.error(f"{flag} is {value}; it must be at least 1")
    # The first contender's answers are the reference.
    contenders = sorted(dict.fromkeys(options.contenders), key=lambda name: name != BASELINE)
    try:
        for contender in contenders:
            caches.parse(contender)
    except ValueError as error:
        parser.error(str(error))
    try:
        entries = trace.read(options.trace) if options.trace else []
    except (OSError, ValueError, EOFError, lzma.LZMAError) as error:
        parser.error(f"--trace {options.trace}: {error}")
    ssd_rate, output = options.ssd_rate * 10**6, options.output.resolve()
    return Plan(contenders, options.loads, options.rounds, entries, ssd_rate, output)


async def _measure(models: list[str], plan: Plan) -> list[Results]:
    processes.cancel_on_signals()
    runs: list[Results] = []
    for model in dict.fromkeys(models):
        runs.append(await run(model, plan))
        (plan.output / "results.json").write_text(json.dumps(list(map(dataclasses.asdict, runs))))
    return runs


def _versions() -> str:
    return (
        f"- Versions: vLLM {version('vllm')}, kvring {kvring.__version__}, "
        f"LMCache {version('lmcache')}, Mooncake {version(caches.MOONCAKE_PACKAGE)}.\n"
    )


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    plan = _plan(parser, options)
    processes.isolate()
    try:
        runs = asyncio.run(_measure(options.models, plan))
    except asyncio.CancelledError:
        raise SystemExit("Interrupted. Every server has been stopped.") from None

    sections = tables.sections(runs)
    sections["serving-checks"] += _versions()
    print("", *filter(None, sections.values()), sep="\n")
    print(f"The raw results and the logs are in {options.output}.")
    if all(getattr(options, name) == parser.get_default(name) for name in _NARROWING):
        for name, text in sections.items():
            rewrite(options.docs / "performance.md", name, text)
        print(f"{options.docs / 'performance.md'} is up to date.")
    if any(found.wrong for results in runs for found in outputs.compare(results).values()):
        raise SystemExit("Some answers were wrong.")


if __name__ == "__main__":
    main()
