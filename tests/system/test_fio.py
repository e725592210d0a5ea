"""That `kvring-bench ssd` judges the sidecar by the best setting of fio."""

import json
import shutil

import pytest

from harness.sidecar import run
from report import ssd


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")
def test_the_baseline_is_the_fastest_setting(folder):
    flags = ("--rounds", 1, "--blocks", 64, "--block-size", "64K", "--ssd-dir", folder, "--json")
    result = run("kvring-bench", "ssd", *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    (part,) = report["blocks"]
    if "fio" not in part:
        pytest.skip("fio cannot use io_uring and O_DIRECT here")
    for direction in ("write", "read"):
        medians = [rates[f"{direction}, GB/s"][1] for rates in part["fio"].values()]
        assert part[f"fio {direction}, GB/s"][1] == max(medians)
        ours = part[f"kvring {direction}, GB/s"][1]
        assert part[f"{direction} / fio"] == pytest.approx(ours / max(medians))
    assert "| 64 KiB |" in ssd.rates(report)
    assert all(name in ssd.fio_settings(report) for name in part["fio"])
    assert not list(folder.iterdir())
