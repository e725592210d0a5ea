"""The results of peers.py as tables and a plot."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from pathlib import Path

from report.contender import Case
from report.peers import Pairing
from report.tables import figure, judged, spread, table

_ACTIONS = ("save", "load")  # in the order of a round's two rates
_TARGETS = {"LMCache": 1.0, "Mooncake": 1.0, "Redis": 4.0}


def _title(case: Case) -> str:
    crowd = f", {case.clients} clients" if case.clients > 1 else ""
    return f"{case.shape.name}, {case.blocks * case.shape.tokens:,} tokens{crowd}"


def _by_case(pairings: list[Pairing]) -> dict[str, list[Pairing]]:
    cases: dict[str, list[Pairing]] = {}
    for pairing in pairings:
        cases.setdefault(_title(pairing.case), []).append(pairing)
    return cases


def _percentiles(rounds: Iterable[tuple[float, float]], action: str) -> list[float]:
    """As kvring-bench gives them: the median between the 10th and the 90th percentile."""
    values = [rates[_ACTIONS.index(action)] for rates in rounds]
    if not values:
        return []
    tenths = statistics.quantiles(values, n=10, method="inclusive")
    return [tenths[0], tenths[4], tenths[8]]


def _our_rounds(pairings: list[Pairing]) -> list[tuple[float, float]]:
    return [rates for pairing in pairings for rates in pairing.ours]


def _lead(pairing: Pairing, action: str) -> float:
    return _percentiles(pairing.ours, action)[1] / _percentiles(pairing.theirs, action)[1]


def _closest(pairings: list[Pairing], peer: str, action: str) -> Pairing | None:
    """Of the peer's set-ups that ran, the one that kvring leads by least."""
    ran = [pairing for pairing in pairings if pairing.setup.startswith(peer) and not pairing.error]
    return min(ran, key=lambda pairing: _lead(pairing, action), default=None)


def _judged_lead(pairings: list[Pairing], peer: str, action: str) -> str:
    if not (pairing := _closest(pairings, peer, action)):
        return "failed"
    lead = _lead(pairing, action)
    return judged(figure(lead), lead >= _TARGETS[peer])


def leads(pairings: list[Pairing]) -> str:
    rows = [
        [title, *(" / ".join(_judged_lead(case, peer, a) for a in _ACTIONS) for peer in _TARGETS)]
        for title, case in _by_case(pairings).items()
    ]
    return table(["Save / load, times faster than", *_TARGETS], rows)


def _cell(rounds: list[tuple[float, float]]) -> str:
    if not rounds:
        return "failed"
    return "<br>".join(spread(_percentiles(rounds, action)) for action in _ACTIONS)


def rates(pairings: list[Pairing]) -> str:
    rows = [
        [title, _cell(_our_rounds(case)), *(_cell(pairing.theirs) for pairing in case)]
        for title, case in _by_case(pairings).items()
    ]
    setups = dict.fromkeys(pairing.setup for pairing in pairings)
    versions = {name: text for pairing in pairings for name, text in pairing.versions.items()}
    named = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    errors = dict.fromkeys(" ".join(pairing.error.split()) for pairing in pairings if pairing.error)
    notes = "".join(f"- {note}.\n" for note in (f"Versions: {named}", *errors))
    return f"{table(['GB/s: save above, load below', 'kvring', *setups], rows)}\n{notes}"


def _bar(pairings: list[Pairing], store: str, action: str) -> list[float]:
    closest = _closest(pairings, store, action)
    rounds = _our_rounds(pairings) if store == "kvring" else closest.theirs if closest else []
    return _percentiles(rounds, action) or [0] * 3


def plot(pairings: list[Pairing], path: Path) -> None:
    import matplotlib.pyplot as plt

    cases = _by_case(pairings)
    plt.switch_backend("svg")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvring"})
    picture, sides = plt.subplots(
        1, 2, figsize=(11, 0.55 * len(cases) + 1), sharey=True, layout="tight"
    )
    for side, action in zip(sides, _ACTIONS, strict=True):
        for place, peer in enumerate(["kvring", *_TARGETS]):
            low, median, high = zip(
                *(_bar(case, peer, action) for case in cases.values()), strict=True
            )
            heights = [number + 0.2 * place - 0.3 for number in range(len(cases))]
            side.barh(heights, median, 0.2, label=peer)
            side.hlines(heights, low, high, color="black", linewidth=0.6)
        side.set_xlabel(f"{action}, GB/s")
    sides[0].set_yticks(range(len(cases)), list(cases))
    sides[0].invert_yaxis()
    sides[1].legend(ncols=4, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    picture.savefig(path, metadata={"Date": None, "Creator": None})
