"""Real vLLM and a real model, on the CPU. Each start takes about half a minute."""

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


def await_attach(sidecar):
    eventually(lambda: sidecar["clients"] == 2, "the scheduler and the worker attach")


def test_a_restarted_engine_answers_from_the_sidecar(sidecars, folder, prompts, expected):
    sidecar = sidecars("--pool-size", "256MiB")
    with Vllm(folder / "first", multiprocess=True, **with_connector(sidecar.socket)) as first:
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
    with Vllm(folder / "second", model=offline, **with_connector(sidecar.socket)) as second:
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


def test_requests_succeed_whatever_becomes_of_the_sidecar(sidecars, folder, prompts, expected):
    sidecar = sidecars("--pool-size", "256MiB")
    sidecar.stop()
    prompt, tokens = prompts[3], expected[3:]
    with Vllm(folder / "engine", **with_connector(sidecar.socket)) as engine:
        assert engine.generate(prompt) == tokens
        assert "serving without the cache" in engine.log

        await_attach(sidecar.start())
        assert engine.generate(prompt) == engine.generate(prompt) == tokens
        assert sidecar["loaded_blocks"] == 2

        with sidecar.frozen():
            assert engine.generate(prompt) == tokens

        eventually(lambda: engine.generate(prompt) and sidecar["loaded_blocks"] > 2)
        loads = sidecar["loads"]
        with sidecar.stuck("copy"):
            engine.ask([prompt])
            eventually(lambda: sidecar["loads"] > loads)
            sidecar.process.kill()
        sidecar.kill()
        assert engine.answer()["tokens"] == tokens
        assert "recomputing request" in engine.log
        assert engine.generate(prompt) == tokens


def test_hits_come_back_after_a_kill_from_the_pool_file_and_from_ssd(
    sidecars, folder, shm, prompts, expected
):
    tiers = ("--pool-file", shm / "pool", "--ssd-dir", folder / "ssd", "--ssd-size", "512MiB")
    sidecar = sidecars("--pool-size", "256MiB", *tiers)
    with Vllm(folder / "engine", **with_connector(sidecar.socket, ALWAYS_LOAD)) as engine:
        assert engine.generate(prompts[0]) == expected[:1]
        eventually(lambda: sidecar.ring()["generations"] == 12)
        for source in ("ram_hit_blocks", "ssd_hit_blocks"):
            engine.ask(prompts[1:])
            sidecar.kill()
            assert engine.answer()["tokens"] == expected[1:]
            if source == "ssd_hit_blocks":
                (shm / "pool").unlink()
            await_attach(sidecar.start().await_recovery())
            assert engine.generate(prompts[0]) == expected[:1]
            assert (sidecar[source], sidecar["loaded_blocks"]) == (12, 12)


def test_an_engine_on_another_host_answers_from_the_first_ones_ssd(
    cluster, folder, prompts, expected
):
    a = cluster.host("--pool-size", "256MiB", ssd="256MiB")
    b = cluster.host("--pool-size", "256MiB")
    with Vllm(folder / "first", **with_connector(a.sidecar.socket)) as first:
        first.generate(prompts[0][:5])
        computing = first.first_token_seconds(prompts[0])
        eventually(lambda: a["blocks"] == 12)
    a.evict()
    with Vllm(folder / "second", **with_connector(b.sidecar.socket)) as second:
        second.generate(prompts[0][:5])
        fetching = second.first_token_seconds(prompts[0])
        print(f"first token: {computing:.3f} s computed, {fetching:.3f} s from a peer's SSD")
        assert (b["peer_ssd_hit_blocks"], b["loaded_blocks"], a["blocks"]) == (12, 12, 0)
        assert second.generate(prompts[0]) == expected[:1]
