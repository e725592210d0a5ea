"""The connector with the real sidecar of release 0.1, which can neither probe nor prefetch."""

import pytest

from harness import release
from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, prompt

TEXT = prompt("a", 8 * BLOCK + 9)


@pytest.fixture
def old(sidecars, folder):
    flags = ("--ssd-dir", folder / "ssd", "--ssd-size", "3MiB")
    return sidecars(*flags, build=release.built()).await_recovery()


def test_hits_come_from_ram_and_ssd_with_one_lookup_each_and_no_warning(old, rigs, said):
    rig = rigs(old)
    hits = [rig.ask(TEXT), rig.ask(TEXT)]
    old.ctl("evict")
    assert [*hits, rig.ask(TEXT)] == [0, 8 * BLOCK, 8 * BLOCK]
    assert rig.count("hit_tokens") == {"ram": 8 * BLOCK, "ssd": 8 * BLOCK}
    assert (old["lookups"], rig.count("failed_lookups"), said) == (3, {}, [])
    for _ in range(2):  # the second leaves a namespace that it would retire
        assert rig.scheduler.reset_prefix_cache(reset_connector=True)
        assert rig.ask(TEXT) == 0


def test_a_disk_that_gives_nothing_is_waited_for_only_a_part_of_what_the_hit_saves(old, rigs):
    rig = rigs(old)
    _, computed = rig.first_token(rig.add(TEXT, count=1))
    rig.run()
    old.ctl("evict")
    with old.stuck("ssd"):
        assert rig.first_token(rig.add(TEXT, count=1))[1] <= 1.4 * computed
    rig.run()
    eventually(lambda: old["leases"] == 0)


def test_salted_requests_still_hit_and_those_with_a_tag_are_not_saved(old, rigs):
    rig, tagged = rigs(old), {"kvring_erase_tag": "alice"}
    assert [rig.ask(TEXT, cache_salt="alice") for _ in range(2)] == [0, 8 * BLOCK]
    assert [rig.ask(TEXT, transfer_params=tagged) for _ in range(2)] == [0, 0]
