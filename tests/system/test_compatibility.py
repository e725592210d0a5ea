"""Programs and files of every release in tests/released keep working. Adding breaks nothing."""

import subprocess

import pytest

from harness.sidecar import ROOT
from released import files, interfaces

RELEASES = sorted((ROOT / "tests/released").glob("[0-9]*"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def facts(release, name):
    found = (release / f"{name}.txt").read_text().splitlines()
    assert found
    return found


@pytest.mark.parametrize("name", ["symbols", "python", "commands", "connector"])
def test_all_that_a_release_offered_is_still_there(release, name):
    present = set(interfaces.ALL[name]())
    assert [fact for fact in facts(release, name) if fact not in present] == []


def test_the_header_keeps_its_layouts_constants_and_prototypes(release):
    checks = (f'_Static_assert({fact}, "{fact}");' for fact in facts(release, "header"))
    result = subprocess.run(
        ["cc", "-fsyntax-only", "-I", interfaces.INCLUDE, "-xc", "-"],
        input="\n".join(["#include <kvring.h>", *checks]),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("opened", ["pool", "ring", "pool and ring"])
def test_the_files_of_a_release_open_whole(release, sidecars, folder, shm, opened):
    pool = files.unpack(release, files.POOL, shm) if "pool" in opened else None
    ring = files.unpack(release, files.RING, folder) if "ring" in opened else None
    sidecar = sidecars(*files.flags(folder / "guest", pool, ring))
    if ring:
        sidecar.await_recovery()

    def engine(name):
        return files.Engine(name, sidecar.socket, folder / "guest")

    for name, chain, count in files.IN_BOTH + (files.ON_THE_RING if ring else []):
        with engine(name) as reader:
            from_ssd = any(sources.ssd for sources in reader.assert_holds(chain, count))
        assert from_ssd == (not pool or (name, chain, count) in files.ON_THE_RING)
    for name, chain, count in files.GONE + ([] if ring else files.ON_THE_RING):
        with engine(name) as reader:
            assert reader.look_up(chain, count).count == 0, (name, chain)
    assert not ring or sidecar.ring()["checksum_failures"] == 0
