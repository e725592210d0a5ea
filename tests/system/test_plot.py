"""`kvring-bench size --plot`, which gnuplot draws."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from harness.sidecar import run

needs_gnuplot = pytest.mark.skipif(not shutil.which("gnuplot"), reason="gnuplot is not installed")


def plot(folder, path, *flags, **environment):
    request = json.dumps({"input_length": 1024, "hash_ids": [1, 2]})
    (folder / "trace").write_text(f"{request}\n{request}\n")
    flags = ("--trace", folder / "trace", "--plot", path, *flags)
    return run("kvring-bench", "size", *flags, env=environment)


@needs_gnuplot
@pytest.mark.parametrize("pools", [["1GiB"], ["1GiB", "8GiB"]])
def test_a_plot_names_each_size(folder, pools):
    path = folder / "it's a `plot`"
    result = plot(folder, path, "--pool-sizes", ",".join(pools), "--ssd-sizes", "0,16GiB")
    assert result.returncode == 0, result.stderr
    labels = {text.strip() for text in ElementTree.parse(path).getroot().itertext()}
    assert {*pools, "SSD: none", "SSD: 16GiB", "Without limit", "50%"} <= labels


@needs_gnuplot
def test_a_plot_that_does_not_fit_on_the_disk_is_an_error(folder):
    result = plot(folder, "/dev/full")
    assert result.returncode == 1
    assert "cannot write /dev/full: No space left" in result.stderr


def test_without_gnuplot_the_error_names_its_package_and_the_old_plot_stays(folder):
    (folder / "plot").write_text("old")
    result = plot(folder, folder / "plot", PATH=str(folder))
    assert result.returncode == 1
    assert "apt-get install gnuplot-nox" in result.stderr
    assert (folder / "plot").read_text() == "old"
