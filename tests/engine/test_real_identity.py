"""Which real engines share blocks: those whose workers hold the same weights, and no others."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.sidecar import eventually
from harness.tiny_models import VOCABULARY, make_adapter, make_model
from harness.vllm_process import ALWAYS_LOAD, Vllm, await_saves, with_connector

pytestmark = pytest.mark.timeout(600)

TEXT = random.Random(0).choices(range(3, VOCABULARY), k=300)
SMALL = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 16 << 20}
TENSORIZER = {"load_format": "tensorizer", "worker_cls": "harness.vllm_workers.RepackingWorker"}


@pytest.fixture
def start(sidecar, folder):
    def start(model, **options):
        connector = with_connector(sidecar.socket, ALWAYS_LOAD)
        log = folder / f"log{len(os.listdir(folder))}"
        return Vllm(log, model=str(model), **SMALL | connector | options)

    return start


def loads(engine, sidecar, **options):
    before = sidecar["loaded_blocks"]
    tokens = engine.generate(TEXT, **options)
    await_saves(sidecar)
    engine.generate(TEXT[:2])  # steps, in which the saves are reported
    return tokens, sidecar["loaded_blocks"] - before


def copy_with_one_other_bit(source, target, tensor):
    """Its files have the same names, sizes and times."""
    shutil.copytree(source, target)
    (file,) = target.glob("*.safetensors")
    weights = load_file(file)
    name = next(name for name in weights if tensor in name)
    weights[name].view(-1).view(torch.uint8)[-4] ^= 1
    save_file(weights, file, {"format": "pt"})
    shutil.copystat(Path(source, file.name), file)
    return target


def test_a_copy_shares_and_one_other_bit_splits(sidecar, start, folder):
    model, lora = make_model(folder / "first", "llama"), make_adapter(folder / "lora", 1)
    with start(model, enable_lora=True, max_lora_rank=8) as engine:
        tokens, _ = loads(engine, sidecar)
        adapted, _ = loads(engine, sidecar, adapter=("one", 1, lora))
    assert [space["model"] for space in sidecar.ask("namespaces")] == [model]

    shutil.copytree(model, folder / "copy", copy_function=shutil.copyfile)
    shutil.copytree(lora, folder / "lora copy", copy_function=shutil.copyfile)
    other = copy_with_one_other_bit(lora, folder / "other lora", "layers.3")
    options = {"enable_lora": True, "max_lora_rank": 16, "max_model_len": 1024}
    with start(folder / "copy", **options) as engine:
        assert loads(engine, sidecar) == (tokens, 2)
        assert loads(engine, sidecar, adapter=("two", 5, str(folder / "lora copy"))) == (adapted, 2)
        assert loads(engine, sidecar, adapter=("one", 1, str(other)))[1] == 0
    with start(folder / "copy", multiprocess=True) as engine:
        assert loads(engine, sidecar) == (tokens, 2)

    # vLLM moves this matrix out of the model, into a kernel's own memory.
    with start(copy_with_one_other_bit(model, folder / "other", "layers.2.mlp.up")) as engine:
        assert loads(engine, sidecar)[1] == 0
    assert len(sidecar.ask("namespaces")) == 2


def test_a_mixture_of_experts_is_known_by_its_experts_too(sidecar, start, folder):
    model = make_model(folder / "model", "qwen3_moe")
    other, loaded = copy_with_one_other_bit(model, folder / "other", "layers.2.mlp.experts"), []
    for weights in (model, other, model):
        with start(weights) as engine:
            loaded.append(loads(engine, sidecar)[1])
    assert loaded == [0, 0, 2]


def test_a_folder_that_is_switched_while_an_engine_starts_misleads_no_other(sidecar, start, folder):
    old, new = (make_model(folder / str(seed), "llama", seed) for seed in (0, 1))
    (folder / "current").symlink_to(old)
    worker = {"worker_cls": "harness.vllm_workers.SwitchingWorker"}
    with start(folder / "current", env={"SWITCH_TO": new}, **worker) as engine:
        assert (folder / "current").resolve() == Path(new)
        tokens, _ = loads(engine, sidecar)
    with start(folder / "current", env={"SWITCH_TO": old}, **worker) as engine:
        fresh, loaded = loads(engine, sidecar)
    assert (loaded, fresh == tokens) == (0, False)
    with start(folder / "current", env={"SWITCH_TO": new}, **worker) as engine:
        assert loads(engine, sidecar) == (tokens, 2)


def test_two_fine_tunes_of_one_folder_that_come_through_tensorizer_share_nothing(
    sidecar, start, folder
):
    from tensorizer import TensorSerializer

    model, results = make_model(folder / "model", "llama"), []
    for number, seed in enumerate((1, 2, 1)):
        weights = load_file(f"{make_model(folder / 'tuned', 'llama', seed)}/model.safetensors")
        serializer = TensorSerializer(folder / f"{number}.tensors")
        serializer.write_state_dict(weights)
        serializer.close()
        source = {"tensorizer_uri": str(folder / f"{number}.tensors")}
        with start(model, model_loader_extra_config=source, **TENSORIZER) as engine:
            results.append(loads(engine, sidecar))
    assert [loaded for _, loaded in results] == [0, 0, 2]
    assert results[0][0] == results[2][0] != results[1][0]


def test_a_difference_that_only_the_second_rank_holds_splits(sidecar, start, folder):
    model = make_model(folder / "model", "llama")
    other = copy_with_one_other_bit(model, folder / "other", "layers.2.mlp.up")
    for weights in (model, other):
        with start(weights, tensor_parallel_size=2) as engine:
            assert loads(engine, sidecar)[1] == 0
            assert "cannot be identified" not in engine.log
    eventually(lambda: [space["blocks"] for space in sidecar.ask("namespaces")] == [2, 2])
