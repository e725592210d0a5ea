"""The manual is true: its commands run, its links lead somewhere, and its messages are real."""

import json
import re
import shutil
from pathlib import Path

import pytest

from harness import manual
from harness.manual import Step, follow, needs_the_plain_build, steps_in, steps_of
from harness.sidecar import ROOT

pytestmark = needs_the_plain_build

FOLDERS = ("base", "bench", "client", "docs", "meta", "packaging", "shmipc", "sidecar", "tests")
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
MIB = 1 << 20


def need_room(folder, size):
    if shutil.disk_usage(folder).free < size:
        pytest.skip(f"the page's pool file needs {size // MIB} MiB in /dev/shm")


# ---- Commands ----


@pytest.mark.long
def test_the_demo_of_the_readme_prints_what_it_shows(folder):
    follow(steps_of(*manual.README_DEMO), folder, {})


@pytest.mark.long
def test_the_readme_starts_a_sidecar(folder, small_shm):
    need_room(small_shm, 24 * MIB)
    wait = "until build/bin/ipcctl health; do kill -0 $!; sleep 0.1; done\nkill $!\nwait $!\n"
    steps = [*steps_of(*manual.README_VLLM), Step(wait, None, None)]
    follow(steps, folder, {"30GiB": "16MiB", "/dev/shm": str(small_shm)})


def test_the_readme_gives_vllm_the_settings_that_the_first_hour_runs():
    def settings(part):
        commands = "".join(step.commands for step in steps_of(*part))
        return json.loads(re.search(r"--kv-transfer-config[\s\\]+'([^']+)'", commands)[1])

    tested = settings(manual.FIRST_HOUR_VLLM)
    del tested["kv_connector_extra_config"]
    assert settings(manual.README_VLLM) == tested


def test_the_first_hour_hits_in_ram_on_ssd_and_after_a_kill(folder, small_shm):
    need_room(small_shm, 24 * MIB)
    steps = steps_of(*manual.FIRST_HOUR_BUILD) + steps_of(*manual.FIRST_HOUR_TOY)
    follow(
        steps, folder, {"/tmp/first-hour": str(folder / "first-hour"), "/dev/shm": str(small_shm)}
    )
    assert not [*folder.glob("first-hour"), *small_shm.iterdir()], "the page cleans up"


def test_the_example_connector_is_right_only_with_chained_keys(folder):
    steps = steps_of(*manual.CONNECTORS_EXAMPLE) + steps_of(*manual.CONNECTORS_KEYS)
    follow(steps, folder, {"/tmp/toy-connector": str(folder / "toy")})


def test_the_code_on_the_connectors_page_is_the_example():
    example = (ROOT / "client/examples/toy_engine.py").read_text()
    shown = re.findall(r"```python\n(.*?)```", (ROOT / "docs/connectors.md").read_text(), re.DOTALL)
    assert shown
    assert [code for code in shown if code not in example] == []


@pytest.mark.parametrize("page", sorted({page for page, _ in manual.PARTS}))
def test_each_command_is_run_or_says_why_not(page):
    text = (ROOT / page).read_text()
    assert set(re.findall(r"^ *```(\w+)", text, re.MULTILINE)) <= {"sh", "text", "python"}
    assert len(steps_in(text)) == text.count("```sh")
    run = [step for part in manual.PARTS if part[0] == page for step in steps_of(*part)]
    assert [step.commands for step in steps_in(text) if not (step in run or step.excuse)] == []


@pytest.mark.parametrize("block", ["false\n```\n", "echo 1\n```\n\n```text\n2\n```\n"])
def test_a_failed_command_or_other_output_is_noticed(folder, block):
    with pytest.raises(AssertionError):
        follow(steps_in(f"```sh\n{block}```sh\ntrue\n```\n"), folder, {})


# ---- Links ----


def prose(page):
    return FENCED.sub("", page.read_text())


def links_in(page):
    """The relative ones, each as a file and an anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = (target.partition("#") for target in targets if not re.match(r"\w+:", target))
    return [((page.parent / path).resolve() if path else page, name) for path, _, name in parts]


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if n else name for name in names for n in range(names.count(name))}


def test_relative_links_and_anchors_resolve():
    pages = [ROOT / "README.md", *(page for top in FOLDERS for page in (ROOT / top).rglob("*.md"))]
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page in pages
        for file, anchor in links_in(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors_in(file))
    ]
    assert not broken, "\n".join(broken)


def test_links_lead_from_the_readme_to_each_page():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        if (page := waiting.pop()) not in reached and page.suffix == ".md" and page.exists():
            reached.add(page)
            waiting += [file for file, _ in links_in(page)]
    assert set((ROOT / "docs").glob("*.md")) - reached == set()


# ---- Messages ----


def test_the_messages_of_the_troubleshooting_page_are_in_the_source():
    tops = ("base", "client", "meta", "shmipc", "sidecar")
    files = [
        file for top in tops for kind in ("c", "py") for file in (ROOT / top).rglob(f"*.{kind}")
    ]
    source = re.sub(r'"\s+f?"', "", "".join(map(Path.read_text, files)))  # joins split strings
    page = (ROOT / "docs/troubleshooting.md").read_text()
    rows = "".join(re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", page, re.MULTILINE))
    cells = re.findall(r"^\| ((?:`[^`]+`(?: or )?)+)(?!.*from vLLM)", rows, re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall(r"`([^`]+)`", cell)]
    assert len(quoted) > 30
    missing = [text for text in quoted if not all(p.strip() in source for p in text.split("..."))]
    assert missing == []
