"""Runs the commands of a page of the manual, in one shell, as a reader would.

A `text` block right after an `sh` block is its output, in which `...` stands for anything.
A comment `<!-- not run: REASON -->` right before an `sh` block leaves it out.
"""

import contextlib
import doctest
import os
import re
import signal
import subprocess
from dataclasses import dataclass

import pytest

from harness.sidecar import BUILD, ROOT

needs_the_plain_build = pytest.mark.skipif(
    BUILD.resolve() != (ROOT / "build").resolve(), reason="the manual's commands use build/"
)

STEP = re.compile(
    r"^(?:<!-- not run: (?P<excuse>[^\n]+) -->\n)?```sh\n(?P<commands>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)

# Each part of a page that a test runs: its file, and its heading of the second level.
README_DEMO = ("README.md", "Try it")
README_VLLM = ("README.md", "Use it with vLLM")
FIRST_HOUR_BUILD = ("docs/first-hour.md", "Build")
FIRST_HOUR_TOY = ("docs/first-hour.md", "A hit without a model")
FIRST_HOUR_VLLM = ("docs/first-hour.md", "A hit in vLLM")
CONNECTORS_EXAMPLE = ("docs/connectors.md", "Run the example")
CONNECTORS_KEYS = ("docs/connectors.md", "Keys must be chained")
PARTS = (
    README_DEMO,
    README_VLLM,
    FIRST_HOUR_BUILD,
    FIRST_HOUR_TOY,
    FIRST_HOUR_VLLM,
    CONNECTORS_EXAMPLE,
    CONNECTORS_KEYS,
)


@dataclass(frozen=True)
class Step:
    commands: str
    output: str | None
    excuse: str | None


def steps_in(text):
    return [Step(**match.groupdict()) for match in STEP.finditer(text)]


def steps_of(page, heading):
    _, found, rest = (ROOT / page).read_text().partition(f"\n## {heading}\n")
    assert found, f"{page} has no heading {heading!r}"
    return steps_in(rest.partition("\n## ")[0])


def follow(steps, folder, replacing, timeout=100, env=None):
    """Fails at a command that fails, or at output that differs from the page's.

    `replacing` moves the page's paths and ports to the test's own. What is left running is killed.
    """

    def moved(text):
        if not replacing:
            return text
        return re.sub("|".join(map(re.escape, replacing)), lambda it: replacing[it[0]], text)

    steps = [step for step in steps if not step.excuse]
    outputs = [folder / f"step-{number}.out" for number in range(len(steps))]
    script = "".join(
        f"{{\n{moved(step.commands)}}} >{output} 2>&1\n"
        for step, output in zip(steps, outputs, strict=True)
    )
    # A page that names no socket must still not reach a sidecar in real use.
    env = os.environ | {"KVRING_SOCKET": str(folder / "socket")} | (env or {})
    env.pop("PYTHONPATH", None)
    shell = subprocess.Popen(
        ["bash", "-ec", script], cwd=ROOT, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()

    ran = [(s, out.read_text()) for s, out in zip(steps, outputs, strict=True) if out.exists()]
    story = "".join(f"$ {step.commands}{said}" for step, said in ran)
    story += "".join(f"\n{log}:\n{log.read_text()[-6000:]}" for log in folder.rglob("*.log"))
    assert shell.returncode == 0, story
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for step, said in ran:
        if step.output is not None:
            is_equal = doctest.OutputChecker().check_output(moved(step.output), said, flags)
            assert is_equal, f"the page shows:\n{step.output}but it gave:\n{said}\n{story}"
    return story
