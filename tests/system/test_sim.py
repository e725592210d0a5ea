"""The simulator keeps the promises, repeats itself, and notices faults that are planted for it."""

import os
import subprocess

import pytest

from harness.sidecar import BUILD, ROOT

IS_PLAIN = BUILD.name not in ("asan", "tsan")
LIBRARIES = ["-lsodium", "-lxxhash", "-lurcu-cds", "-lurcu-memb", "-lurcu-common", "-ljansson"]

# The file, a line of it, what takes its place, and the promise that then breaks.
PLANTED = {
    "no generation check on retiring": (
        "sidecar/ssd/generations.c",
        "generation_equal(entry_generation(held), expected) &&",
        "",
        1,
    ),
    "no generation check after a read": (
        "sidecar/ssd/reader.c",
        "if (!still_holds(ring, order, &copy)) {",
        "if (0) {",
        3,
    ),
    "a write over an unfinished one": (
        "sidecar/ssd/writer.c",
        "return !oldest ||",
        "return 1 ||",
        3,
    ),
    "a pin freed early": (
        "sidecar/store/ops/lease.c",
        "if (lease->owner || lease->loads)",
        "if (lease->owner)",
        3,
    ),
    "publish before fill": ("sidecar/store/ops/fill.c", "if (whole)", "if (copied)", 1),
    "a lost directory removal": (
        "sidecar/store/ops/lifecycle.c",
        "block_announce(store, block);\n    } else {",
        "} else {",
        8,
    ),
}


def simulate(*flags, program=BUILD / "tests/sim"):
    return subprocess.run(
        [program, *map(str, flags)], capture_output=True, text=True, timeout=100, check=False
    )


def test_the_promises_hold_and_every_kind_of_event_occurs():
    result = simulate("--seeds", 300 if IS_PLAIN else 100)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line for line in result.stdout.splitlines() if line.endswith(" 0")] == []


def test_a_seed_gives_the_same_run_again():
    first, again, other = (simulate("--seed", seed, "--seeds", 5).stdout for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.skipif(not IS_PLAIN, reason="only for the plain build")
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_and_its_seed_replays_it(folder, fault):
    path, line, replacement, promise = PLANTED[fault]
    source = (ROOT / path).read_text()
    assert source.count(line) == 1
    (folder / "faulty.c").write_text(source.replace(line, replacement))
    parts = [*(BUILD / "obj/tests/sim").glob("*.o"), BUILD / "tests/libservers.a"]
    parts += [BUILD / "obj/libparts.a", *LIBRARIES, "-pthread", "-o", folder / "sim"]
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-D_GNU_SOURCE", "-I", ROOT, folder / "faulty.c", *parts], check=True)
    found = simulate("--seeds", 1000, program=folder / "sim").stdout
    assert found.startswith(f"promise {promise} is broken")
    assert simulate(*found.split()[-4:], program=folder / "sim").stdout == found
