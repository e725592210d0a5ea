"""The parts of `make bench-serving` that need no vLLM."""

import itertools
import json
import lzma
import re
from pathlib import Path

import pytest

from serving import outputs, tables, targets, trace
from serving.results import Reply, Results, Series, Turn

EVEN = {"none": 1, "kvring": 1, "lmcache": 1, "mooncake": 1}


def write_trace(path, prompts):
    """The last id of each line is a partial block."""
    lines = (
        json.dumps(
            {"input_length": 512 * len(ids) + 9, "output_length": 400, "hash_ids": [*ids, 0]}
        )
        for ids in prompts
    )
    content = "\n".join(lines).encode()
    path.write_bytes(lzma.compress(content) if path.suffix == ".xz" else content)
    return path


def shared(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def reply(tokens=(1, 2, 3), logprobs=(-1, -2, -3)):
    return Reply(0.1, 65, 64, list(tokens), list(logprobs))


def series(load, hit_tokens=0, **seconds):
    turns = {name: Turn(took, [reply()]) for name, took in (EVEN | seconds).items()}
    counters = {name: {"connector_hit_tokens": 0} for name in turns}
    return Series(load, hit_tokens, [dict(turns) for _ in range(4)], counters)


def verdict(results, measure):
    (row,) = (row for row in targets.judge([results]).splitlines() if measure in row)
    return row.split("|")[-2].strip()


@pytest.mark.parametrize("name", ["trace.jsonl", "trace.jsonl.xz"])
def test_a_scaled_trace_shares_prefixes_exactly_as_the_trace_does(folder, name):
    prompts = [[1, 2, 3], [7, 8], [1, 2, 3, 4, 5], [1, 2, 6], [7, 8, 9]]
    scaled = list(trace.scale(trace.read(write_trace(folder / name, prompts)), 1024))
    assert [len(request.prompt) for request in scaled] == [4 * len(ids) for ids in prompts]
    for (a, x), (b, y) in itertools.combinations(zip(prompts, scaled, strict=True), 2):
        assert shared(x.prompt, y.prompt) == 4 * shared(a, b)
        assert (x.conversation == y.conversation) == (shared(a, b) > 0)


def test_a_request_too_long_for_the_context_is_left_out(folder):
    entries = trace.read(write_trace(folder / "trace", [range(1, 258), range(1, 257)]))
    assert [len(request.prompt) for request in trace.scale(entries, 512)] == [512]


def test_a_bad_line_of_a_trace_is_named_by_number(folder):
    (folder / "trace").write_text('\n{"hash_ids": [1]}')
    with pytest.raises(ValueError, match="line 2 needs input_length"):
        trace.read(folder / "trace")


@pytest.mark.parametrize(
    ("measure", "met", "missed"),
    [
        ("times sooner", series("ram", 64, kvring=0.6), series("ram", 64, kvring=0.6, lmcache=0.8)),
        ("Chat", series("chat", kvring=0.9), series("chat", kvring=0.9, mooncake=0.9)),
        ("Agent", series("agent", kvring=0.9), series("agent", kvring=0.9, lmcache=0.8)),
        ("nothing hits", series("misses", kvring=1.01), series("misses", kvring=1.03)),
        ("from RAM", series("ram", 64, kvring=1.04), series("ram", 64, kvring=1.06)),
        ("slow SSD", series("ssd", 64, kvring=1.04), series("ssd", 64, kvring=1.06)),
    ],
)
def test_a_missed_target_shows_as_missed(measure, met, missed):
    assert verdict(Results("kv-heavy", list(EVEN), [met]), measure) == "met"
    assert verdict(Results("kv-heavy", list(EVEN), [missed]), measure) == "**missed**"


def test_one_late_length_misses_the_target_of_a_sweep():
    swept = [series("ram", 32, kvring=1.2), series("ram", 1024, kvring=0.1)]
    assert verdict(Results("kv-heavy", list(EVEN), swept), "from RAM") == "**missed**"


def test_a_failed_peer_is_shown_with_its_reason_and_is_not_beaten():
    chat = series("chat", kvring=0.5)
    del chat.counters["mooncake"], chat.rounds[-1]["mooncake"]
    results = Results("kv-heavy", list(EVEN), [chat], failures={"mooncake": "no memory"})
    sections = tables.sections([results])
    assert "| mooncake | failed |" in sections["serving-loads"]
    assert "**mooncake failed** with `no memory`" in sections["serving-checks"]
    assert verdict(results, "Chat") == "**not shown**: mooncake failed"


@pytest.mark.parametrize(
    ("got", "kind"),
    [
        (reply(logprobs=(-1.00001, -2, -3)), "equal"),
        (reply((1, 9, 8), (-1, -2.00001, -7)), "near_ties"),
        (reply((1, 9, 8), (-1, -2.5, -3)), "wrong"),
        (reply(logprobs=(-1, -2, -3.1)), "wrong"),
        (reply(logprobs=(-1, float("nan"), -3)), "wrong"),
    ],
)
def test_unequal_outputs_are_caught_and_told_from_near_ties(got, kind):
    turns = {"none": Turn(1, [reply()]), "kvring": Turn(1, [got])}
    found = outputs.compare(Results("smollm2", list(turns), [Series("chat", rounds=[turns])]))
    assert getattr(found["kvring"], kind) == 1


def test_the_docs_have_a_place_for_every_section():
    page = (Path(__file__).parents[2] / "docs" / "performance.md").read_text()
    sections = tables.sections([Results("smollm2", list(EVEN))])
    assert set(re.findall(r"<!-- bench: (serving-\w+) -->", page)) == set(sections)
