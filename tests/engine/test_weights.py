"""What tells one model's weights from another's, with no engine around it."""

import copy
import hashlib
import shutil
from types import SimpleNamespace as Config

import pytest
import torch
from vllm.model_executor.models.utils import StageMissingLayer

from kvring.connector import digest
from kvring.vllm import weights

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class LinearMethodBase:
    pass


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(3))
    model[0].quant_method = LinearMethodBase()
    model.register_buffer("scratch", torch.rand(3), persistent=False)
    return model.requires_grad_(False)


def configs(model="/models/a", revision=None, **load):
    load = {"load_format": "auto", "download_dir": None, "ignore_patterns": ["original/**/*"]} | {
        "model_loader_extra_config": {},
        **load,
    }
    return Config(model=str(model), revision=revision, seed=0), Config(**load)


def identity(model, *where, elastic=False, **load):
    config = Config(parallel_config=Config(enable_elastic_ep=elastic))
    return weights.identify(config, *configs(*where, **load), model).value


def flip_a_bit(tensor, at):
    tensor.view(-1).view(torch.uint8)[at] ^= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_a_digest_covers_every_byte_and_neither_strides_nor_chunks_hide_one(monkeypatch, dtype):
    monkeypatch.setattr(digest, "_CHUNK_BYTES", 16)
    tensor = torch.zeros(3, 1, 21, dtype=dtype)
    versions = [tensor.clone() for _ in range(tensor.nbytes)]
    for at, version in enumerate(versions):
        flip_a_bit(version, at)
    others = [tensor, tensor.view(21, 3), tensor[0, 0, 0], tensor[:0], tensor[:, :, 0]]
    assert len(set(digest.digest_each(versions + others))) == len(versions + others)
    strided = [version.transpose(0, 2).contiguous().transpose(0, 2) for version in versions]
    assert digest.digest_each(strided) == digest.digest_each(versions)


def test_equal_bytes_are_equal_weights_wherever_they_came_from():
    other = make_model()
    other.scratch += 1
    assert identity(make_model()) == identity(other, "s3://bucket/b", load_format="tensorizer")


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.running_mean"])
def test_one_bit_of_any_parameter_or_stored_buffer_splits(name):
    other = make_model()
    flip_a_bit(other.state_dict()[name], -4)
    assert identity(other) != identity(make_model())


def test_weights_that_a_kernel_has_taken_away_count_as_they_were_loaded():
    seen, unseen = make_model(), make_model()
    weights.were_loaded(seen, *configs())
    for model in (seen, unseen):
        model[0].weight = torch.nn.Parameter(torch.empty(0))
    assert identity(seen) == identity(make_model())
    with pytest.raises(weights.UnknownWeightsError, match="repacked 0 before"):
        identity(unseen)


def test_a_part_of_the_model_that_is_turned_off_leaves_it_identifiable():
    model = make_model()
    model.image_newline = torch.nn.Parameter(torch.empty(4, device="meta"))
    model.tower = StageMissingLayer("vision_tower", make_model()[0])
    assert identity(model) == identity(make_model())


def test_the_padding_of_experts_counts_for_nothing_and_all_the_rest_counts():
    def experts(name=None, at=None):
        layer = torch.nn.Module()
        sizes = Config(
            intermediate_size_per_partition=4, intermediate_size_per_partition_unpadded=3
        )
        layer.quant_method = type("UnquantizedFusedMoEMethod", (), {"moe": sizes})()
        layer.w13_weight = torch.nn.Parameter(torch.zeros(1, 8, 2), requires_grad=False)
        layer.w2_weight = torch.nn.Parameter(torch.zeros(1, 2, 4), requires_grad=False)
        if name:
            getattr(layer, name)[at] = 1
        return identity(layer)

    assert [row for row in range(8) if experts("w13_weight", (0, row)) == experts()] == [3, 7]
    assert [at for at in range(4) if experts("w2_weight", (0, 1, at)) == experts()] == [3]


def test_an_engine_whose_experts_come_and_go_has_no_digest():
    with pytest.raises(weights.UnknownWeightsError, match="elastic"):
        identity(make_model(), elastic=True)


@pytest.fixture
def snapshot(folder, monkeypatch):
    """As the hub's cache lays a repository out."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder))
    snapshot = folder / "models--org--model/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (folder / "models--org--model/blobs").mkdir()
    for name, content, blob in [
        ("model.safetensors", b"weights", hashlib.sha256(b"weights").hexdigest()),
        ("model.safetensors.index.json", b"{}", "9e26dfeeb6e641a33dae4961196235bdb965b21b"),
    ]:
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
        (snapshot / name).write_bytes(content)
    return snapshot


def test_a_hub_commit_keeps_its_name_online_offline_and_in_a_copy_of_the_cache(snapshot, folder):
    shutil.copytree(folder / "models--org--model", folder / "b/models--org--model", symlinks=True)
    branch = type("Resolved", (str,), {"resolved": COMMIT})("main")
    names = {
        identity(None, "org/model", COMMIT),
        identity(None, "org/model", branch),
        identity(None, "org/model", branch, download_dir=folder / "b"),
        identity(None, snapshot),
        identity(None, folder / "b" / snapshot.relative_to(folder)),
    }
    assert names == {f"org/model@{COMMIT}"}


@pytest.mark.parametrize(
    ("revision", "load"),
    [
        ("main", {}),
        (COMMIT, {"load_format": "tensorizer"}),
        (COMMIT, {"load_format": "a plugin's"}),
        (COMMIT, {"model_loader_extra_config": {"pattern": "other-{rank}"}}),
        (COMMIT, {"ignore_patterns": ["*.safetensors"]}),
    ],
)
def test_a_commit_does_not_name_weights_that_may_have_come_from_elsewhere(snapshot, revision, load):
    model = make_model()
    assert identity(model, "org/model", revision, **load) == identity(copy.deepcopy(model))


def test_a_commit_does_not_name_a_model_that_reads_another_repository_too(snapshot):
    model = make_model()
    model.secondary_weights = [Config(model_or_path="org/audio-tower")]
    assert identity(model, snapshot) == identity(make_model())


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_a_commit_does_not_name_files_that_were_edited_or_replaced(snapshot, name):
    (snapshot / name).write_bytes(b"edited")
    with pytest.raises(weights.UnknownWeightsError, match=f"{name} was changed"):
        identity(make_model(), snapshot)
    (snapshot / name).unlink()
    (snapshot / name).write_bytes(b"replaced")
    assert identity(make_model(), snapshot) == identity(make_model())
