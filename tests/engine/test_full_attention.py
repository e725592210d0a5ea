"""Real vLLM and a real model, on the CPU. A start is dear, so other tests use tiny models."""

import mmap

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from harness.sidecar import ROOT, eventually
from harness.vllm_process import ALWAYS_LOAD, MODEL, Vllm, with_connector

pytestmark = pytest.mark.timeout(900)

BLOCK = 128  # tokens, on the CPU back end
BLOCK_BYTES = BLOCK * 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, head size, float32


@pytest.fixture(scope="module")
def prompts():
    """A long one, and three that end one token under, at and over a block boundary."""
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(
        " ".join((ROOT / "LICENSE").read_text().split())
    )
    edges = [tokens[300 * i :][: 2 * BLOCK + i - 2] for i in (1, 2, 3)]
    return [tokens[: 12 * BLOCK + 20], *edges]


@pytest.fixture(scope="module")
def expected(prompts, tmp_path_factory):
    with Vllm(tmp_path_factory.mktemp("plain") / "log") as plain:
        return [plain.generate(prompt)[0] for prompt in prompts]


def damage_pool(sidecar):
    (pool,) = [fd for fd, name in sidecar.descriptors().items() if "kvring-pool" in name]
    with pool.open("r+b") as file:
        np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)[::2] *= -1


def test_a_restarted_engine_answers_from_the_sidecar(sidecars, folder, prompts, expected):
    sidecar = sidecars("--pool-size", "256MiB")
    connector = with_connector(sidecar.socket, ALWAYS_LOAD)
    with Vllm(folder / "first", multiprocess=True, **connector) as first:
        first.generate(prompts[0][:5])
        computing = first.first_token_seconds(prompts[0])
        assert [first.generate(prompt)[0] for prompt in prompts[1:]] == expected[1:]
        # Generated tokens fill the block that the shortest prompt left open.
        eventually(lambda: sidecar["blocks"] == 12 + 3 * 2)
        assert sidecar["loaded_blocks"] == 0
        assert first.generate(prompts[3]) == expected[3:]
        assert sidecar["loaded_blocks"] == 2
        assert [client["memory"] for client in sidecar.ctl("clients")] == ["shared", "none"]
    sidecar.assert_clean()

    # Offline, vLLM is given the path of the download in place of the model's name.
    offline = snapshot_download(MODEL, local_files_only=True)
    with Vllm(folder / "second", model=offline, **connector) as second:
        second.generate(prompts[0][:5])
        loading = second.first_token_seconds(prompts[0])
        print(f"first token: {computing:.3f} s computed, {loading:.3f} s from the sidecar")
        # One token is always computed, so a prompt that ends on a boundary loads a block less.
        for prompt, tokens, blocks in zip(prompts, expected, (12, 1, 1, 2), strict=True):
            before = sidecar["loaded_bytes"]
            assert second.generate(prompt) == [tokens]
            assert sidecar["loaded_bytes"] - before == blocks * BLOCK_BYTES
        assert second.generate(*prompts, *prompts) == expected * 2
        assert (sidecar["failed_loads"], sidecar["saved_blocks"]) == (0, 18)
        eventually(lambda: sidecar["pins"] == 0)

        damage_pool(sidecar)
        assert second.generate(prompts[0]) != expected[:1]
