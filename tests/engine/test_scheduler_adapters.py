"""A LoRA is known by the bytes that the workers hold, and by nothing else."""

import shutil

import pytest
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from harness.vllm_rig import BLOCK, prompt

TEXT = prompt("a", 5 * BLOCK + 9)
HIT = 5 * BLOCK


@pytest.fixture
def start(sidecar, rigs):
    def start(modules=None, **options):
        lora = LoRAConfig(max_loras=4, target_modules=modules)
        return rigs(sidecar, adjust=lambda config: setattr(config, "lora_config", lora), **options)

    return start


def write_adapter(path, weights, scale=8, name="name", number=1, **options):
    path.mkdir(exist_ok=True)
    (path / "weights").write_text(weights)
    (path / "scale").write_text(str(scale))
    return {"lora_request": LoRARequest(name, number, str(path), **options)}


def managers(rig):
    return [rank.worker.model_runner.lora_manager for rank in rig.ranks]


def unload(rig):
    for manager in managers(rig):
        manager.remove_adapter(1)


@pytest.mark.parametrize("options", [{}, {"as_on_a_gpu": True, "tensor_parallel_size": 2}])
def test_a_copy_shares_under_any_name_from_its_first_request_and_is_read_once(
    start, folder, options
):
    assert start(**options).ask(TEXT, **write_adapter(folder / "a", "one")) == 0
    rig, copy = start(**options), write_adapter(folder / "b", "one", name="other", number=7)
    assert rig.ask(TEXT, **copy) == HIT
    assert {manager.reads for manager in managers(rig)} == {1}


def test_any_difference_splits(start, folder):
    versions = [("one", 8), ("onf", 8), ("one", 16), ("one", 8)]
    hits = [start().ask(TEXT, **write_adapter(folder / "lora", *version)) for version in versions]
    assert [*hits, start().ask(TEXT)] == [0, 0, 0, HIT, 0]


@pytest.mark.parametrize("deleted", [False, True])
def test_a_loaded_adapter_stays_what_it_is_whatever_becomes_of_its_files(start, folder, deleted):
    rig, lora = start(), write_adapter(folder / "lora", "old")
    rig.ask(prompt("b", 9), **lora)
    write_adapter(folder / "lora", "new")
    if deleted:
        shutil.rmtree(folder / "lora")
    assert [rig.ask(TEXT, **lora), rig.ask(TEXT, **lora)] == [0, HIT]
    assert start().ask(TEXT, **write_adapter(folder / "lora", "new")) == 0
    assert start().ask(TEXT, **write_adapter(folder / "lora", "old")) == HIT


@pytest.mark.parametrize("in_place", [False, True])
def test_an_adapter_that_is_read_again_with_other_bytes_gets_none_of_its_old_blocks(
    start, folder, in_place
):
    rig = start()
    rig.ask(TEXT, **write_adapter(folder / "lora", "old"))
    new = write_adapter(folder / "lora", "new", load_inplace=in_place)
    if not in_place:
        unload(rig)
    hits = [rig.ask(TEXT, **new) for _ in range(3)]
    assert (hits[0], hits[-1]) == (0, HIT)
    assert start().ask(TEXT, **write_adapter(folder / "lora", "old")) == HIT


def test_what_was_read_early_for_an_aborted_request_does_not_outlive_an_unload(start, folder):
    rig = start()
    request = rig.add(TEXT, **write_adapter(folder / "lora", "old"))
    rig.step()
    rig.abort(request)
    unload(rig)
    rig.ask(TEXT, **write_adapter(folder / "lora", "new"))
    assert bytes(managers(rig)[0].held[1].weights.tolist()) == b"new"


def test_an_adapter_that_cannot_be_read_is_left_to_vllm_to_report(sidecar, start, folder):
    rig = start()
    request = rig.add(TEXT, lora_request=LoRARequest("name", 1, str(folder / "none")))
    with pytest.raises(FileNotFoundError):
        rig.run()
    assert (rig.steps, sidecar["lookups"], sidecar["saves"]) == (2, 0, 0)
    rig.abort(request)


def test_blocks_that_vllm_kept_of_an_earlier_adapter_are_not_saved_for_the_new(start, folder):
    rig = start(enable_prefix_caching=True)
    rig.ask(TEXT, **write_adapter(folder / "lora", "old"))
    new = write_adapter(folder / "lora", "new")
    unload(rig)
    for _ in range(2):
        rig.add(TEXT, **new)  # vLLM's own cache answers it wrongly
        rig.run()
    assert start().ask(TEXT, **new) == 0


def test_media_that_vllm_may_have_encoded_with_an_earlier_adapter_are_not_saved(
    sidecar, start, folder
):
    rig = start()
    rig.ask(prompt("b", 9), **write_adapter(folder / "lora", "old"))
    new = write_adapter(folder / "lora", "new")
    unload(rig)
    rig.ask(prompt("b", 9), **new)
    request = rig.add(TEXT, **new)
    image = MultiModalFeatureSpec(None, "image", "name:" + "f" * 64, PlaceholderRange(3, 20))
    request.mm_features.append(image)
    rig.scheduler.connector.get_num_new_matched_tokens(request, 0)
    rig.scheduler.connector.update_state_after_alloc(request, None, 0)
    request.mm_features.clear()  # the rig has no encoder
    rig.run()
    assert (request.is_finished(), sidecar["saves"]) == (True, 0)


def test_a_burst_of_new_adapters_is_read_no_faster_than_vllm_would(start, folder):
    rig = start()
    for number in range(1, 13):
        rig.add(TEXT, **write_adapter(folder / str(number), "a", name=str(number), number=number))
    rig.step()
    assert managers(rig)[0].reads == 4


def test_engines_that_apply_an_adapter_to_other_modules_share_only_the_base_model(start, folder):
    lora, engines = write_adapter(folder / "lora", "one"), [start(), start(["v_proj"])]
    assert [(rig.ask(TEXT), rig.ask(TEXT, **lora)) for rig in engines] == [(0, 0), (HIT, 0)]


def test_a_request_whose_adapter_is_replaced_under_it_saves_no_more(sidecar, start, folder):
    rig = start()
    request = rig.add(TEXT, count=2 * BLOCK, **write_adapter(folder / "lora", "old"))
    rig.run(lambda: request.num_output_tokens > 2)
    for version in ("new", "old"):
        write_adapter(folder / "lora", version)
        unload(rig)
        rig.step()
    rig.run()
    assert sidecar["blocks"] == 5


def test_a_queued_request_has_no_adapter_read_for_it_and_gets_the_keys_of_new_bytes(start, folder):
    rig, lora = start(max_num_seqs=1), write_adapter(folder / "lora", "old")
    rig.ask(TEXT, **lora)
    ahead = rig.add(prompt("b", 9), count=100, **lora)
    rig.add(TEXT, **lora)
    unknown = rig.add(TEXT, **write_adapter(folder / "other", "other", name="other", number=2))
    rig.run(lambda: ahead.num_output_tokens > 2)
    assert managers(rig)[0].reads == 1
    write_adapter(folder / "lora", "new")
    unload(rig)
    rig.step()
    rig.abort(ahead), rig.abort(unknown)
    rig.run()
    assert rig.count("hit_tokens") == {}
    assert start().ask(TEXT, **write_adapter(folder / "lora", "new")) == HIT
