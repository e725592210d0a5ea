"""The first hour's part with a real `vllm serve`, as the page has it."""

import shutil

import pytest

from harness import manual
from harness.cluster import free_port

pytestmark = manual.needs_the_plain_build


@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("curl"), reason="the page's commands need curl")
def test_the_first_hour_tells_a_hit_of_kvring_from_one_of_vllm(folder):
    port = free_port()
    replacing = {
        "/tmp/first-hour": str(folder / "first-hour"),
        "--port 8000": f"--port {port}",
        "127.0.0.1:8000": f"127.0.0.1:{port}",
    }
    print(manual.follow(manual.steps_of(*manual.FIRST_HOUR_VLLM), folder, replacing, timeout=800))
