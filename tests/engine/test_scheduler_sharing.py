"""What must never share blocks: adapters, media, salts, and the times before and after a reset."""

import hashlib
from types import SimpleNamespace

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.worker.worker_base import WorkerBase

from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, prompt
from kvring.vllm.keys import Keys, Naming, hashes_media

TEXT = prompt("a", 5 * BLOCK + 9)
HIT = 5 * BLOCK


class Worker(WorkerBase):
    """The calls of a GPU's worker that the connector must notice."""

    def __init__(self):
        pass

    def sleep(self, level=1):
        self.while_asleep()

    def wake_up(self, tags=None):
        pass

    def reload_weights(self):
        pass


def test_two_salts_share_nothing(sidecar, rigs):
    rig = rigs(sidecar)
    salts = [None, "one", "two", "one"]
    assert [rig.ask(TEXT, cache_salt=salt, meaning=salt) for salt in salts] == [0, 0, 0, HIT]


def test_weights_id_alone_names_the_weights_and_is_the_factor_as_given(sidecar, rigs):
    starts = [("one", 0), ("two", 0), ("one", 1)]
    hits = [rigs(sidecar, settings={"weights_id": name}, seed=n).ask(TEXT) for name, n in starts]
    assert hits == [0, 0, HIT]
    assert sorted(space["model"] for space in sidecar.ask("namespaces")) == ["one", "two"]


def test_the_two_kinds_of_fp8_share_nothing(sidecar, rigs):
    def start(kind):
        return rigs(
            sidecar, adjust=lambda config: setattr(config.cache_config, "cache_dtype", kind)
        )

    assert [start(kind).ask(TEXT) for kind in ("fp8_e4m3", "fp8_e5m2", "fp8_e4m3")] == [0, 0, HIT]


@pytest.mark.parametrize(
    ("identifier", "trusted", "count"),
    [
        (hashlib.sha256(b"image").hexdigest(), True, 5),
        ("tower:" + hashlib.sha256(b"image").hexdigest(), True, 5),
        ("0-image-0", True, 2),
        ("my cat", True, 2),
        (hashlib.sha256(b"0-image-0").hexdigest(), False, 2),
    ],
)
def test_only_media_that_are_named_by_their_content_are_cached_past(
    sidecar, rigs, identifier, trusted, count
):
    def keys_with(name):
        image = MultiModalFeatureSpec(None, "image", name, PlaceholderRange(2 * BLOCK + 3, 20))
        request = rig.add(TEXT, mm_features=[image])
        rig.abort(request)
        keys = Keys(request, Naming(rig.scheduler.connector._geometry, trusted, b""))
        return keys.between(0, keys.count_within(len(TEXT)))

    rig = rigs(sidecar)
    keys, others = keys_with(identifier), keys_with("f" * 64)
    assert (len(keys), len(set(keys) & set(others))) == (count, 2)


@pytest.mark.parametrize(
    ("prefixes", "media_gb", "hashed"), [(0, 0, False), (1, 0, True), (0, 4, True)]
)
def test_media_are_hashed_only_while_one_of_vllms_caches_is_on(prefixes, media_gb, hashed):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=prefixes),
        model_config=SimpleNamespace(
            multimodal_config=SimpleNamespace(mm_processor_cache_gb=media_gb)
        ),
    )
    assert hashes_media(config) is hashed


@pytest.mark.parametrize("told_by", ["a reset", "the worker"])
def test_new_weights_move_the_engine_to_a_fresh_namespace(cluster, rigs, told_by):
    here, there = cluster.host(ssd="3MiB"), cluster.host()
    rig = rigs(here.sidecar, tensor_parallel_size=2)
    for engine in (rigs(there.sidecar, tensor_parallel_size=2), rig):
        engine.ask(prompt(id(engine), 9) + TEXT), engine.ask(TEXT)
    there.sidecar.ask("flush"), here.sidecar.ask("flush")
    for _ in range(2):
        rig.weights += 1
        if told_by == "a reset":
            assert rig.scheduler.reset_prefix_cache(reset_connector=True)
        else:
            Worker().reload_weights()
        hits = [rig.ask(TEXT) for _ in range(3)]
        assert (hits[0], hits[-1]) == (0, HIT)
    assert rigs(here.sidecar, tensor_parallel_size=2).ask(TEXT) == HIT, "others keep the old one"


def test_a_reset_succeeds_while_a_save_is_under_way_and_does_not_spoil_it(sidecar, rigs, copies):
    rig = rigs(sidecar, enable_prefix_caching=True, blocks=12)
    copies.hold("save")
    rig.run(rig.add(TEXT, count=1).is_finished)
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    rig.run(rig.add(prompt("b", len(TEXT)), count=1).is_finished)
    copies.release("save")
    assert rigs(sidecar).ask(TEXT) == HIT


def test_sleep_releases_the_mapping_and_waking_restores_it(sidecar, rigs):
    def mapped():
        return [client["role"] for client in sidecar.ask("clients")].count("worker")

    def memory_is_freed():
        assert mapped() == 0
        for pages in rig.ranks[0].pages.values():
            pages[:] = 0

    rig, worker = rigs(sidecar), Worker()
    rig.run(rig.add(TEXT, count=1).is_finished)
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    worker.while_asleep = memory_is_freed
    worker.sleep(level=1)
    worker.wake_up(tags=["weights"])
    rig.step()
    assert mapped() == 0
    worker.wake_up()
    assert [rig.ask(TEXT), rig.ask(TEXT), mapped()] == [0, HIT, 1]
    eventually(lambda: sidecar["instances"] == 1)


def test_old_blocks_that_vllm_kept_across_an_update_are_gone_after_its_own_reset(sidecar, rigs):
    rig = rigs(sidecar, enable_prefix_caching=True)
    rig.ask(TEXT)
    rig.weights += 1
    Worker().reload_weights()
    for _ in range(2):
        rig.add(TEXT)  # vLLM's own cache answers it wrongly
        rig.run()
    assert rig.scheduler.reset_prefix_cache()
    assert rig.ask(TEXT) == 0


@pytest.fixture
def small(sidecars):
    """It has room for five of the long prompts, and on its own would evict the oldest."""
    return sidecars("--pool-size", "2MiB", "--eviction", "lru")


def long(name):
    return prompt(name, 96 * BLOCK + 1)


LONG = {"blocks": 100, "max_model_len": 4096, "max_num_batched_tokens": 4096}


def reload_weights(rig):
    """As a worker in a process of its own would."""
    rig.ranks[0].connector._worker.weights_change()
    rig.ask(prompt("so that the scheduler learns of it", 9))


@pytest.mark.parametrize("told_by", ["a reset", "the worker"])
def test_the_blocks_of_earlier_training_steps_are_evicted_first(small, rigs, told_by):
    other = rigs(small, settings={"weights_id": "other"}, **LONG)
    for number in range(3):
        other.ask(long(("kept", number)), count=1)
    trainer = rigs(small, **LONG)
    for step in range(4):
        trainer.ask(long(step), count=1)
        trainer.weights += 1
        if told_by == "a reset":
            assert trainer.scheduler.reset_prefix_cache(reset_connector=True)
            trainer.step()
        else:
            reload_weights(trainer)
    trainer.ask(long("last"), count=1), trainer.ask(long("and another"), count=1)
    assert small["saved_blocks"] == 9 * 96
    assert [other.ask(long(("kept", n)), count=1) for n in range(3)] == [96 * BLOCK] * 3


def test_blocks_keep_their_turn_while_another_engine_has_the_old_weights(small, rigs):
    other = rigs(small, settings={"weights_id": "other"}, **LONG)
    trainer, server = rigs(small, **LONG), rigs(small, **LONG)
    for number in range(3):
        other.ask(long(number), count=1)
    trainer.ask(long("kept"), count=1)
    reload_weights(trainer)
    for number in range(3):
        trainer.ask(long(number), count=1)
    assert (small["evicted_blocks"] > 0, server.ask(long("kept"))) == (True, 96 * BLOCK)
