"""spin tries every interleaving of the models in tests/model, whole and with a safeguard gone."""

import re
import shutil
import subprocess

import pytest

from harness.sidecar import BUILD, ROOT

pytestmark = [
    pytest.mark.skipif(BUILD.name != "build", reason="only for the plain build"),
    pytest.mark.skipif(not shutil.which("spin"), reason="spin is missing: apt-get install spin"),
]

LOST_WAKE_UP = "invalid end state"


def search(folder, model, switches):
    def output(*command):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    shutil.copy(ROOT / f"tests/model/{model}.pml", folder)
    output("spin", *(f"-D{switch}" for switch in switches.split()), "-a", f"{model}.pml")
    output("cc", "-w", "-DSAFETY", "-DNOFAIR", "pan.c", "-o", "pan")
    report = output("./pan", "-w20")
    print(report)
    return report


@pytest.mark.parametrize(
    ("model", "switches"),
    [("wake_sidecar", ""), ("wake_client", ""), ("wake_client", "EVENT_LOOP"), ("claim", "")],
)
def test_no_interleaving_breaks_the_protocol(folder, model, switches):
    report = search(folder, model, switches)
    assert "errors: 0" in report
    assert not re.search("Search not completed|depth too small|out of memory", report)


@pytest.mark.parametrize(
    ("model", "switches", "error"),
    [
        ("wake_sidecar", "WITHOUT_WAKER_FENCE", LOST_WAKE_UP),
        ("wake_sidecar", "WITHOUT_SLEEPER_FENCE", LOST_WAKE_UP),
        ("wake_sidecar", "WITHOUT_LAST_LOOK", LOST_WAKE_UP),
        ("wake_sidecar", "WITHOUT_POLLING_AFTER_A_LATE_RING", LOST_WAKE_UP),
        ("wake_client", "WITHOUT_WAKER_FENCE", LOST_WAKE_UP),
        ("wake_client", "WITHOUT_LAST_LOOK", LOST_WAKE_UP),
        ("wake_client", "WITHOUT_COUNT", LOST_WAKE_UP),
        ("wake_client", "WITHOUT_ATOMIC_COUNT", LOST_WAKE_UP),
        ("wake_client", "EVENT_LOOP WITHOUT_SILENCING_FIRST", LOST_WAKE_UP),
        ("claim", "WITHOUT_COMPARE_EXCHANGE", "assertion violated .*cancelled"),
        ("claim", "WITHOUT_ID", "assertion violated .*claim"),
        ("claim", "WITHOUT_ENDED_CHECK", "assertion violated .*endings"),
        ("claim", "WITHOUT_HOLDING_THE_SLOT", "assertion violated"),
    ],
)
def test_the_search_finds_the_fault_that_each_safeguard_prevents(folder, model, switches, error):
    assert re.search(f"pan:1: {error}", search(folder, model, switches))
