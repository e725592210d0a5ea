"""Fails, with the name, when the installed SGLang has something that nobody has judged.

Judge it in `kvring.sglang.factors`, `keys` or `engine`, and then add it to `judged.txt`.
"""

import inspect
from pathlib import Path

from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.environ import envs
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.server_args import ServerArgs

from kvring.connector.digest import digest_of
from kvring.sglang import engine, factors, keys


def verdicts():
    groups = namespace_of(ServerArgs)
    for name in ServerArgs.__struct_fields__:
        yield f"settings: {factors.verdict(name, groups.get(name, ''))}", name
    for name in inspect.signature(Req).parameters:
        yield (
            f"requests: {'pass by' if name in keys.UNHASHED_INPUTS else 'hashed or neutral'}",
            name,
        )
    for name, _ in inspect.getmembers(SchedulerWeightUpdaterManager, inspect.isfunction):
        if not name.startswith("_"):
            yield f"updater: {'new weights' if name in engine.CHANGES_WEIGHTS else 'other'}", name
    yield "variables: a digest of their names", digest_of(sorted(vars(type(envs))))


def test_every_setting_input_and_weight_call_has_a_verdict():
    sections = Path(__file__).with_name("judged.txt").read_text().split("\n\n")
    judged = {
        (heading, name)
        for heading, _, names in (section.partition("\n") for section in sections)
        for name in names.split()
    }
    assert set(verdicts()) == judged


def test_what_the_connector_names_exists():
    names = {name for _, name in verdicts()}
    assert {*factors.REFUSED, *keys.UNHASHED_INPUTS, *engine.CHANGES_WEIGHTS} <= names
