"""A request's blocks can be erased by its salt or its tag, and expire."""

import pytest

from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, prompt

TEXT, OTHER = prompt("a", 5 * BLOCK + 9), prompt("b", 5 * BLOCK + 9)
HIT = 5 * BLOCK
SALTED, TAGGED = {"cache_salt": "alice"}, {"transfer_params": {"kvring_erase_tag": "alice"}}


@pytest.mark.parametrize("terms", [SALTED, TAGGED, TAGGED | {"cache_salt": "team"}])
def test_erasing_a_tag_removes_its_requests_blocks_alone(sidecar, rigs, terms):
    rig = rigs(sidecar)
    assert [rig.ask(TEXT, **terms), rig.ask(OTHER), rig.ask(TEXT, **terms)] == [0, 0, HIT]
    assert sidecar.ctl("erase", "tag", "alice")["ram_blocks"] == 5
    assert [rig.ask(TEXT, **terms), rig.ask(OTHER), rig.ask(TEXT, **terms)] == [0, HIT, HIT]


def test_kv_hints_give_a_tag_and_a_time_to_live_too(sidecar, rigs):
    protocol, rig = pytest.importorskip("vllm.v1.kv_hints"), rigs(sidecar)
    for text, payload in ((TEXT, {"kvring_erase_tag": "alice"}), (OTHER, {"kvring_ttl": 0.5})):
        action = protocol.KvHintAction("1", "kvring.hint", "1", payload)
        rig.ask(text, kv_hints=protocol.KvHintsEnvelope("1", "message", [action]))
    eventually(lambda: sidecar["outlived_blocks"] == 5)
    assert sidecar.ctl("erase", "tag", "alice")["ram_blocks"] == 5


@pytest.mark.parametrize(("version", "tag", "saved"), [("1", None, 5), ("2", "bob", 0)])
def test_kv_hints_never_leave_a_block_without_its_tag(sidecar, rigs, version, tag, saved):
    protocol = pytest.importorskip("vllm.v1.kv_hints")
    action = protocol.KvHintAction("1", "kvring.hint", version, {"kvring_erase_tag": tag})
    rigs(sidecar).ask(TEXT, kv_hints=protocol.KvHintsEnvelope("1", "message", [action]), **TAGGED)
    assert sidecar["blocks"] == sidecar.ctl("erase", "tag", "alice")["ram_blocks"] == saved


@pytest.mark.parametrize("steps", [0, 2])
def test_a_request_from_before_the_erasure_saves_no_more(sidecar, rigs, steps):
    rig = rigs(sidecar)
    rig.add(TEXT, count=3 * BLOCK, **SALTED)
    for _ in range(steps):
        rig.step()
    sidecar.ctl("erase", "tag", "alice")
    rig.run()
    eventually(lambda: sidecar["blocks"] == 0)
    assert sidecar["saves"] >= 3


@pytest.mark.parametrize("ttl", [0.5, "0.5"])
def test_a_requests_blocks_expire(sidecar, rigs, ttl):
    rig = rigs(sidecar)
    rig.ask(TEXT, transfer_params={"kvring_ttl": ttl})
    rig.ask(OTHER)
    eventually(lambda: sidecar["outlived_blocks"] == 5)
    assert [rig.ask(TEXT), rig.ask(OTHER)] == [0, HIT]


@pytest.mark.parametrize(
    "params",
    [
        {"kvring_ttl": "1h"},
        {"kvring_ttl": 0},
        '{"kvring_ttl": 60}',
        {"kvring_ttl": True},
        {"kvring_erase_tag": ["alice"]},
        {"kvring_erase_tag": ""},
        {"kvring_erase_tag": "a\0b"},
        {"kvring_erase_tag": "\ud800"},
        {"kvring_erase_tag": "x" * 5000},
    ],
)
def test_a_request_whose_terms_cannot_be_kept_is_served_and_not_saved(sidecar, rigs, params):
    rig = rigs(sidecar)
    assert [rig.ask(TEXT, transfer_params=params), sidecar["blocks"]] == [0, 0]
    assert [rig.ask(TEXT), rig.ask(TEXT, transfer_params=params)] == [0, HIT]
