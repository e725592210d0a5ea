"""Which engines and requests share blocks. The rig's model fails on any wrong byte."""

import subprocess
import sys
from array import array

import pytest
import torch
from sglang.srt.managers.kv_hints import decode_kv_hints_envelope
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs

from harness.sglang_rig import lora, prompt
from harness.sidecar import eventually

PROMPT, HIT = prompt(200), 192


def kv_hints(payload):
    action = {"action_id": "1", "action_type": "kvring.hint", "action_version": "1"}
    envelope = {"protocol_version": "0.1", "message_id": "1"}
    return decode_kv_hints_envelope(envelope | {"actions": [action | {"payload": payload}]})


def test_the_package_needs_no_engine():
    check = "import sys, kvring.sglang; assert not {'sglang', 'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_weights_are_known_by_their_bytes_and_not_their_path(sidecar, rigs):
    rigs(sidecar, flags={"model_path": "here"}).serve(PROMPT)
    assert rigs(sidecar, flags={"model_path": "here"}, weights=2).serve(PROMPT) == 0
    assert rigs(sidecar, flags={"model_path": "there"}).serve(PROMPT) == HIT


def test_kv_scales_from_a_file_count_as_weights(sidecar, rigs):
    for scale, cached in ((0.5, 0), (0.25, 0), (0.5, HIT)):
        model = torch.nn.Linear(4, 4)
        model.k_scale = scale
        assert rigs(sidecar, model=model).serve(PROMPT) == cached


class FusedMoE(torch.nn.Module):
    """As after a kernel has taken its weights."""


@pytest.mark.parametrize("options", [{"model": FusedMoE()}, {"flags": {"kt_weight_path": "x"}}])
def test_weights_out_of_sight_share_only_by_name(sidecar, rigs, said, options):
    first = rigs(sidecar, **options)
    first.serve(PROMPT)
    (message,) = said
    assert "shares blocks with no other start" in message
    first.flush()
    assert first.serve(PROMPT) == HIT
    assert rigs(sidecar, **options).serve(PROMPT) == 0
    for name, cached in (("a", 0), ("b", 0), ("a", HIT)):
        assert rigs(sidecar, **options, settings={"weights_id": name}).serve(PROMPT) == cached


@pytest.mark.parametrize(
    ("flags", "cached"),
    [
        ({"kv_cache_dtype": "fp8_e4m3"}, 0),
        ({"quantization": "fp8"}, 0),
        ({"attention_backend": "triton"}, 0),
        ({"json_model_override_args": '{"rope_theta": 5}'}, 0),
        ({"forward_hooks": [{"name": "steer"}]}, 0),
        ({"port": 1234, "random_seed": 5, "chunked_prefill_size": 64, "nccl_port": 9}, HIT),
    ],
)
def test_a_setting_splits_if_it_changes_kv(sidecar, rigs, flags, cached):
    rigs(sidecar).serve(PROMPT)
    assert rigs(sidecar, flags=flags).serve(PROMPT) == cached


@pytest.mark.parametrize(
    ("name", "cached"), [("SGLANG_ROPE_CACHE_FP32", 0), ("SGLANG_LOG_MS", HIT)]
)
def test_a_variable_splits_if_it_changes_kv(sidecar, rigs, monkeypatch, name, cached):
    rigs(sidecar).serve(PROMPT)
    monkeypatch.setenv(name, "1")
    assert rigs(sidecar).serve(PROMPT) == cached


@pytest.mark.parametrize(
    "flags", [{"enable_return_routed_experts": True}, {"disaggregation_mode": "decode"}]
)
def test_an_unsafe_setting_turns_caching_off_and_the_engine_serves(sidecar, rigs, said, flags):
    rig = rigs(sidecar, flags=flags)
    assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, HIT]
    rig.flush()
    assert rig.serve(PROMPT) == 0
    (message,) = said
    assert (
        f"caching is off for this engine: with --{next(iter(flags)).replace('_', '-')}" in message
    )


def test_an_sglang_without_a_wrapped_call_turns_caching_off(sidecar, rigs, said, monkeypatch):
    monkeypatch.delattr("harness.sglang_rig.Scheduler.run_batch")
    rigs(sidecar)
    assert said == ["kvring: caching is off for this engine: this SGLang has no run_batch"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"settings": {"sockt": "x"}}, "did you mean 'socket'"),
        ({"settings": {"always_load": "often"}}, "true or false"),
        ({"options": {"prefetch_async_lookup": False}}, "prefetch_async_lookup must be true"),
        ({"options": {"load_mode": "layer_wise"}}, "does not support load_mode"),
    ],
)
def test_a_wrong_setting_stops_the_start(folder, rigs, options, words):
    with pytest.raises(ValueError, match=words):
        rigs(str(folder / "absent"), **options)


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_requests_share_only_with_an_equal_salt_or_extra_key(sidecar, rigs, field):
    rigs(sidecar).serve(PROMPT, **{field: "a"})
    rig = rigs(sidecar)
    assert [rig.serve(PROMPT, **{field: value}) for value in (None, "b", "a")] == [0, 0, HIT]


@pytest.mark.parametrize("shape", ["mha", "eagle"])
def test_a_lora_is_known_by_its_bytes(sidecar, rigs, shape):
    first, second = rigs(sidecar, shape), rigs(sidecar, shape)
    first.loras["one"] = lora(1)
    second.loras |= {"one": lora(2), "other": lora(1)}
    first.serve(PROMPT, lora_id="one")
    first.serve(prompt(300), lora_id="one")
    assert second.serve(PROMPT) == 0
    assert second.serve(PROMPT, lora_id="one") == 0
    assert second.serve(PROMPT, lora_id="other", cache_salt="a") == 0
    assert second.serve(PROMPT, lora_id="other", extra_key="a") == 0
    assert second.serve(PROMPT, lora_id="other") == HIT
    assert second.serve(prompt(300), lora_id="other") == 288


def test_a_lora_with_new_bytes_under_its_old_id_waits_for_a_flush(sidecar, rigs, said):
    rig = rigs(sidecar)
    rig.loras["id"] = lora(1)
    rig.serve(PROMPT, lora_id="id")
    rig.loras["id"] = lora(2)
    for _ in range(2):
        assert rig.serve(prompt(200, seed=1), lora_id="id") == 0
        rig.flush()
    assert rig.serve(prompt(200, seed=1), lora_id="id") == HIT
    assert len(said) == 1


def test_a_lora_that_cannot_be_known_is_served_and_not_cached(sidecar, rigs, said):
    broken, without = rigs(sidecar), rigs(sidecar)
    broken.loras["id"] = lora(1)
    broken.loras["id"].config = None
    without.tp_worker.model_runner.lora_manager = None  # as without --enable-lora
    assert [rig.serve(PROMPT, lora_id="id") for rig in (broken, without)] == [0, 0]
    assert sidecar["blocks"] == 0
    assert ["LoRA is not cached" in warning for warning in said] == [True]


def serve_image(rig, pixel):
    item = MultimodalDataItem(
        modality=Modality.IMAGE, feature=torch.full((4, 4), pixel), offsets=[(20, 39)]
    )
    item.set_pad_value()
    request = rig.make_request(PROMPT)
    request.origin_input_ids[20:40] = array("q", [7] * 20)  # even if the placeholders were equal
    request.multimodal_inputs = MultimodalInputs(mm_items=[item])
    request.bind_multimodal_cache_namespace()
    rig.enqueue(request)
    rig.run()
    return rig.cached[request]


def test_images_share_by_content(sidecar, rigs):
    assert [serve_image(rigs(sidecar), pixel) for pixel in (1.0, 2.0, 1.0)] == [0, 0, HIT]


def test_images_pass_by_where_clients_name_their_content(sidecar, rigs):
    flags = {"trust_mm_content_hashes": True}
    assert [serve_image(rigs(sidecar, flags=flags), 1.0) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("field", ["input_embeds", "token_type_ids"])
def test_an_input_that_no_hash_covers_passes_by(sidecar, rigs, field):
    rig = rigs(sidecar)
    rig.serve(PROMPT, **{field: [1] * 200})
    assert rig.serve(PROMPT) == 0  # nor from SGLang's own cache, whence it would be saved
    assert rigs(sidecar).serve(PROMPT, **{field: [1] * 200}) == 0


def test_prompt_logprobs_are_computed(sidecar, rigs):
    rigs(sidecar).serve(PROMPT)
    rig = rigs(sidecar)
    request = rig.make_request(PROMPT, return_logprob=True)
    request.logprob_start_len = 70
    rig.enqueue(request)
    rig.run()
    assert rig.cached[request] == 64


@pytest.mark.parametrize(
    ("fields", "tag"),
    [
        ({"cache_salt": "ann"}, "ann"),
        ({"params": {"kvring_erase_tag": "bob"}}, "bob"),
        ({"kv_hints": kv_hints({"kvring_erase_tag": "eve"})}, "eve"),
    ],
)
def test_a_requests_blocks_can_be_erased(sidecar, rigs, fields, tag):
    rigs(sidecar).serve(PROMPT, **fields)
    assert rigs(sidecar).serve(PROMPT, **fields) == HIT
    sidecar.ctl("erase", "tag", tag)
    assert rigs(sidecar).serve(PROMPT, **fields) == 0


def test_a_request_with_unreadable_terms_is_served_and_not_saved(sidecar, rigs):
    assert rigs(sidecar).serve(PROMPT, params={"kvring_ttl": "soon"}) == 0
    assert rigs(sidecar).serve(PROMPT) == 0


@pytest.mark.parametrize(
    ("call", "fields"),
    [
        ("update_weights_from_tensor", {}),
        ("check_weights", {"action": "reset_tensors"}),
        ("release_memory_occupation", {"tags": None}),
    ],
)
def test_new_weights_get_a_namespace_of_their_own(sidecar, rigs, call, fields):
    rig, twin = rigs(sidecar), rigs(sidecar)
    rig.serve(PROMPT)
    rig.update(call, **fields)
    rig.set_weights(2)
    rig.flush()
    assert rig.serve(prompt(300)) == 0
    rig.flush()
    assert rig.serve(prompt(300)) == 288
    assert twin.serve(prompt(300)) == HIT


def test_what_was_saved_between_an_update_and_its_flush_is_left_behind(sidecar, rigs):
    rig = rigs(sidecar)
    rig.serve(PROMPT)
    rig.update("update_weights_from_disk")
    rig.serve(prompt(300, seed=1))  # as a request that ran across the update
    rig.set_weights(2)
    rig.flush()
    assert rig.serve(prompt(300, seed=1)) == 0


def test_released_memory_stays_unmapped_and_keeps_its_namespace(sidecar, rigs):
    rig = rigs(sidecar)
    rig.serve(PROMPT)
    rig.update("release_memory_occupation", tags=["kv_cache"])
    rig.weight_updater.offload_tags.add("kv_cache")
    rig.flush()
    rig.abort(rig.add(PROMPT))
    eventually(lambda: not sidecar.client_resources())
    rig.weight_updater.offload_tags.clear()
    rig.serve(prompt(5))
    sidecar.await_clients(1)
    assert rig.serve(PROMPT) == HIT
