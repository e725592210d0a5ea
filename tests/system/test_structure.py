"""The shape of the C sources: public headers, includes that point one way, and short headers."""

import graphlib
import re
from pathlib import PurePath

import pytest

from harness.sidecar import ROOT

PRODUCT = ("base", "client", "meta", "shmipc", "sidecar")
# These hold their parent's code for one kind of device, and have no interface of their own.
BACK_ENDS = {"cuda", "no_cuda", "verbs"}
MAX_HEADER_LINES = 200
WHOLE_INTERFACES = {PurePath("client/include/kvring.h"), PurePath("shmipc/protocol.h")}


@pytest.fixture(scope="module")
def includes():
    """Each C file of the product and the benchmarks, with the project's headers that it names."""
    found = {}
    for path in (path for top in (*PRODUCT, "bench") for path in (ROOT / top).rglob("*.[ch]")):
        names = re.findall(r'^\s*#\s*include "(.+)"', path.read_text(), re.MULTILINE)
        places = (ROOT, path.parent, ROOT / "client/include")
        found[PurePath(path.relative_to(ROOT))] = {
            PurePath((place / name).resolve().relative_to(ROOT))
            for name in names
            for place in places
            if (place / name).is_file()
        }
    assert PurePath("sidecar/admin/admin.h") in found[PurePath("sidecar/main.c")]
    return found


def folder_of(file):
    return file.parent.parent if file.parent.name in BACK_ENDS else file.parent


def public_header(folder):
    return folder / f"{folder.name}.h"


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [str(node) for node in error.args[1]]
    return []


def test_each_folder_of_the_sidecar_has_a_public_header(includes):
    folders = {folder_of(file) for file in includes if file.parts[0] == "sidecar"}
    folders.remove(PurePath("sidecar"))
    assert {public_header(folder) for folder in folders} - includes.keys() == set()


def test_other_folders_include_only_the_public_header(includes):
    """The benchmarks, like the tests, may take a part out to measure it alone."""
    intrusions = []
    for file, headers in includes.items():
        for header in headers:
            if file.parts[0] not in PRODUCT or header.parts[0] != "sidecar":
                continue
            around = [folder_of(header), *folder_of(header).parents]
            entered = [folder for folder in around if folder not in file.parents]
            if entered and header != public_header(entered[-1]):
                intrusions.append(f"{file} includes {header}")
    assert intrusions == []


def test_includes_form_no_circle_between_files(includes):
    assert circle_in(includes) == []


def test_includes_form_no_circle_between_folders(includes):
    uses = {}
    for file, headers in includes.items():
        folder = folder_of(file)
        uses.setdefault(folder, set()).update({folder_of(header) for header in headers} - {folder})
    assert circle_in(uses) == []


def test_no_header_is_long(includes):
    headers = {file for file in includes if file.suffix == ".h"} - WHOLE_INTERFACES
    lines = {str(header): (ROOT / header).read_text().count("\n") for header in headers}
    assert {name: count for name, count in lines.items() if count > MAX_HEADER_LINES} == {}
