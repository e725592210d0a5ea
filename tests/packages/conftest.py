from pathlib import Path

import pytest

from harness.containers import output, podman_with_debian
from harness.sidecar import BUILD, ROOT


@pytest.fixture(scope="session")
def podman():
    """Has the image `kvring`. Its users are in the xdist group `image`, so it is built once."""
    with podman_with_debian("image") as made:
        made.build("kvring", ROOT / "packaging/Containerfile", ROOT)
        yield made


@pytest.fixture(scope="session")
def engine_program(tmp_path_factory):
    source, path = (
        Path(__file__).with_name("engine.c"),
        tmp_path_factory.mktemp("engine") / "engine",
    )
    output("cc", source, f"-I{BUILD}/include", BUILD / "lib/libkvring.a", "-o", path)
    return path
