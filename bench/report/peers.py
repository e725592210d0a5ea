"""The same blocks saved to and loaded from one peer at a time, in turns with kvring."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from report.contender import Case, Contender, ContenderError
from report.shapes import CHUNK_TOKENS, SHAPES, USUAL_PROMPT_BYTES

_KVRING = "report.store_kvring:Kvring"
SETUPS = {
    "LMCache, server copies": "report.store_lmcache:ServerCopies",
    "LMCache, engine copies": "report.store_lmcache:EngineCopies",
    "Mooncake, shared memory": "report.store_mooncake:OverSharedMemory",
    "Mooncake, TCP": "report.store_mooncake:OverTcp",
    "Redis, Unix socket": "report.store_redis:OverUnixSocket",
    "Redis, TCP": "report.store_redis:OverTcp",
}
CASES = [
    *(
        Case(shape, times * shape.blocks_in(USUAL_PROMPT_BYTES))
        for times in (1, 10)
        for shape in SHAPES
    ),
    Case(SHAPES[2], CHUNK_TOKENS // SHAPES[2].tokens, clients=64),
]


@dataclass
class Pairing:
    """One case of one peer's set-up. Rates are in GB/s: a save's and a load's for each round."""

    case: Case
    setup: str
    ours: list[tuple[float, float]] = field(default_factory=list)
    theirs: list[tuple[float, float]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    error: str = ""


def _play(kvring: Contender, peer: Contender, case: Case, rounds: int) -> Pairing:
    pairing = Pairing(case, peer.name)
    sides = [(peer, pairing.theirs), (kvring, pairing.ours)]
    if case.clients * case.blocks * case.shape.block_bytes > 2 * USUAL_PROMPT_BYTES:
        rounds = max(rounds // 3, 2)
    try:
        for contender, _ in sides:
            pairing.versions[contender.name.split(",")[0]] = contender.call("version")
            contender.call("begin", case)
            contender.call("play", 0)  # touches the memory of both sides
        for turn in range(rounds):
            for contender, rates in sides[:: -1 if turn % 2 else 1]:
                rates.append(contender.call("play", 1 + turn))
        for contender, _ in sides:
            contender.call("end")
    except ContenderError as error:
        # So that neither begins the next case with this one's clients.
        kvring.stop()
        peer.stop()
        return Pairing(case, peer.name, error=f"{contender.name} failed with `{error}`")
    return pairing


@contextlib.contextmanager
def _running(name: str, path: str) -> Iterator[Contender]:
    with tempfile.TemporaryDirectory(prefix="kvring-bench-") as folder:
        contender = Contender(name, path, Path(folder))
        try:
            yield contender
        finally:
            contender.stop()


def measure(
    rounds: int, setups: dict[str, str] = SETUPS, cases: list[Case] = CASES
) -> list[Pairing]:
    """Only one peer runs at a time: all of them together need more than 24 GiB."""
    pairings = []
    for name, path in setups.items():
        with _running("kvring", _KVRING) as kvring, _running(name, path) as peer:
            for number, case in enumerate(cases, 1):
                pairings.append(_play(kvring, peer, case, rounds))
                print(f"{name}: {number} of {len(cases)} cases", file=sys.stderr)
    return pairings
