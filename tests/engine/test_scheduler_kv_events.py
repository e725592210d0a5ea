"""Routers see the host's blocks in vLLM's own events, through its real publisher."""

import itertools
import random

import pytest
from test_scheduler_adapters import write_adapter
from test_scheduler_models import MODELS
from vllm.config import KVEventsConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

import kvring
from harness.kv_events import Index, prefixes_of
from harness.sidecar import eventually
from harness.vllm_rig import BLOCK, prompt
from kvring.connector.descriptions import Passage
from kvring.connector.router_view import RouterView

TEXT, OTHER = prompt("a", 5 * BLOCK + 9), prompt("b", 3 * BLOCK + 9)
OF_TEXT, OF_OTHER = prefixes_of(TEXT, BLOCK), prefixes_of(OTHER, BLOCK)
TOKENS = {"store_tokens": True}
WITH_AND_WITHOUT = pytest.mark.parametrize("settings", [TOKENS, {}], ids=["tokens", "no tokens"])


@pytest.fixture
def start(rigs, folder):
    """Starts an engine. `listen()` gives a new router's index of it."""
    numbers, indexes = itertools.count(), []

    def start(sidecar, *specs, adjust=lambda config: None, **options):
        endpoint = f"ipc://{folder}/events{next(numbers)}"

        def with_events(config):
            adjust(config)
            config.kv_events_config = KVEventsConfig(True, "zmq", endpoint)

        def listen():
            indexes.append(Index(endpoint))
            return indexes[-1].await_greeting()

        rig = rigs(sidecar, *specs, adjust=with_events, **options)
        rig.listen = listen
        return rig

    yield start
    for index in indexes:
        index.close()


def to_ssd_alone(sidecar):
    sidecar.ask("flush")
    eventually(lambda: not sidecar["pins"])
    sidecar.ask("evict")


@WITH_AND_WITHOUT
def test_an_idle_engine_tells_of_each_tier_and_of_evictions(ssd, start, settings):
    rig = start(ssd, settings=settings)
    index = rig.listen()
    rig.ask(TEXT)
    ssd.ask("flush")
    index.await_blocks(CPU=OF_TEXT, STORAGE=OF_TEXT)
    to_ssd_alone(ssd)
    index.await_blocks(CPU=[], STORAGE=OF_TEXT)
    rig.ask(TEXT)
    index.await_blocks(CPU=OF_TEXT, STORAGE=OF_TEXT)


def as_vllm_tells(events):
    """A row for each block."""
    rows = []
    for event in events:
        hashes, size = event["block_hashes"], event["block_size"]
        common = {k: event.get(k) for k in ("lora_id", "lora_name", "group_idx")}
        common |= {k: v for k, v in event.items() if k.startswith("kv_cache_spec")}
        for at, parent in enumerate([event["parent_block_hash"], *hashes[:-1]]):
            tokens = event["token_ids"][at * size : (at + 1) * size]
            rows.append((hashes[at], parent, tokens, event["extra_keys"][at], common))
    return rows


IMAGE = MultiModalFeatureSpec(None, "image", "ab" * 32, PlaceholderRange(BLOCK + 5, BLOCK))


@pytest.mark.parametrize("kind", ["plain", "salt", "image", "adapter"])
def test_a_restarted_engine_names_each_block_as_vllm_did(sidecar, start, folder, kind):
    terms = {
        "salt": {"cache_salt": "alice"},
        "image": {"mm_features": [IMAGE]},
        "adapter": write_adapter(folder / "lora", "weights"),
    }.get(kind, {})
    options = {"enable_prefix_caching": True, "settings": TOKENS}
    first = start(sidecar, **options)
    first.scheduler.encoder_cache_manager.check_and_update_cache = lambda *_: True
    before = first.listen()
    first.ask(TEXT, **terms)
    before.await_blocks(GPU=OF_TEXT, CPU=OF_TEXT)
    after = start(sidecar, **options).listen()
    after.await_blocks(GPU=[], CPU=OF_TEXT)
    assert as_vllm_tells(after.stored("CPU")) == as_vllm_tells(before.stored("GPU"))
    assert after.events[0]["type"] == "AllBlocksCleared"
    assert after.numbers[0] > before.numbers[0]


@pytest.mark.parametrize(
    "model",
    [
        "tensor parallel",
        "pipeline parallel",
        "sliding-window hybrid",
        "only sliding windows",
        "groups of unlike blocks",
        "mamba hybrid",
        "mla with an indexer",
        "eagle",
    ],
)
def test_every_kind_of_model_is_announced_after_a_restart(sidecar, start, model):
    specs, options, blocks = MODELS[model]
    text, size = prompt("a", 7 * BLOCK + 9), next(iter(specs.values())).block_size
    start(sidecar, specs, settings=TOKENS, **options).ask(text)
    index = start(sidecar, specs, **options).listen()
    index.await_blocks(CPU=prefixes_of(text[: blocks * BLOCK], size))


def test_what_another_engine_saves_is_told_and_another_models_is_not(sidecar, rigs, start):
    index = start(sidecar).listen()
    rigs(sidecar, settings=TOKENS | {"weights_id": "another"}).ask(OTHER)
    rigs(sidecar, settings=TOKENS).ask(TEXT)
    index.await_blocks(CPU=OF_TEXT)


def test_blocks_that_were_stored_without_tokens_gain_them_at_their_next_hit(sidecar, rigs, start):
    rigs(sidecar).ask(TEXT)
    rigs(sidecar, settings=TOKENS).ask(TEXT)
    start(sidecar).listen().await_blocks(CPU=OF_TEXT)


def test_without_the_opt_in_no_token_is_stored_and_only_what_was_seen_is_told(sidecars, shm, start):
    sidecar = sidecars("--pool-file", shm / "pool")
    first = start(sidecar)
    first.ask(TEXT)
    first.ask(OTHER)
    second = start(sidecar)
    index = second.listen()
    second.ask(OTHER)
    index.await_blocks(CPU=OF_OTHER)
    assert Passage.pack(TEXT[:BLOCK]) not in (shm / "pool").read_bytes()
    start(sidecar, settings=TOKENS).ask(prompt("c", BLOCK + 1))
    assert Passage.pack(prompt("c", BLOCK + 1)[:BLOCK]) in (shm / "pool").read_bytes()


@WITH_AND_WITHOUT
def test_a_late_router_is_told_all_and_an_early_one_nothing_twice(ssd, start, settings):
    rig = start(ssd, settings=settings, enable_prefix_caching=True)
    early = rig.listen()
    rig.ask(OTHER)
    to_ssd_alone(ssd)
    rig.ask(TEXT)
    ssd.ask("flush")
    rig.listen().await_blocks(CPU=OF_TEXT, STORAGE=OF_TEXT + OF_OTHER)
    early.await_blocks(GPU=OF_TEXT + OF_OTHER, CPU=OF_TEXT, STORAGE=OF_TEXT + OF_OTHER)


@WITH_AND_WITHOUT
def test_erased_and_expired_blocks_are_taken_back(ssd, start, settings):
    rig = start(ssd, settings=settings)
    index = rig.listen()
    rig.ask(TEXT, cache_salt="alice")
    rig.ask(OTHER)
    rig.ask(prompt("c", 70), transfer_params={"kvring_ttl": 0.5})
    ssd.ask("flush")
    index.await_blocks(CPU=OF_TEXT + OF_OTHER, STORAGE=OF_TEXT + OF_OTHER)
    ssd.ctl("erase", "tag", "alice")
    index.await_blocks(CPU=OF_OTHER, STORAGE=OF_OTHER)


@WITH_AND_WITHOUT
def test_a_reset_of_vllms_cache_keeps_them_and_one_of_the_connector_does_not(
    sidecar, start, settings
):
    rig = start(sidecar, settings=settings, enable_prefix_caching=True)
    index = rig.listen()
    rig.ask(TEXT)
    index.await_blocks(GPU=OF_TEXT, CPU=OF_TEXT)
    assert rig.scheduler.reset_prefix_cache()
    index.await_blocks(GPU=[], CPU=OF_TEXT)
    assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    index.await_blocks(CPU=[])
    rig.ask(OTHER)
    index.await_blocks(GPU=OF_OTHER, CPU=OF_OTHER)


@WITH_AND_WITHOUT
@pytest.mark.parametrize("keeps", [True, False], ids=["pool file", "empty"])
def test_they_go_with_a_killed_sidecar_and_return_with_it(sidecars, shm, start, settings, keeps):
    sidecar = sidecars(*["--pool-file", shm / "pool"] * keeps)
    rig = start(sidecar, settings=settings, enable_prefix_caching=True)
    index = rig.listen()
    rig.ask(TEXT)
    index.await_blocks(CPU=OF_TEXT)
    sidecar.kill()
    index.await_blocks(GPU=OF_TEXT, CPU=[])
    sidecar.start().await_clients(2)
    rig.ask(OTHER)
    index.await_blocks(GPU=OF_TEXT + OF_OTHER, CPU=OF_TEXT * keeps + OF_OTHER)


@WITH_AND_WITHOUT
def test_under_eviction_from_both_tiers_the_router_ends_with_what_can_be_loaded(
    sidecars, folder, start, settings
):
    sidecar = sidecars("--pool-size", "1MiB", "--ssd-dir", folder / "ssd", "--ssd-size", "4MiB")
    rig, chance = start(sidecar, settings=settings), random.Random(1)
    index, chats = rig.listen(), {}
    for turn in range(150):
        name = chance.randrange(turn // 2 + 1)
        chats[name] = chats.get(name, TEXT[:BLOCK])[: 10 * BLOCK] + prompt(turn, 5 * BLOCK)
        rig.ask([*chats[name], 2], count=1)
        if turn % 25 == 0:  # so that the SSD gets blocks however far its writes lag
            sidecar.ask("flush")
    sidecar.ask("flush")
    assert sidecar["evicted_blocks"]
    cache, rows = rig.scheduler.connector._scheduler._cache, []
    for text in chats.values():
        request = rig.add(text)
        rig.abort(request)
        rows.append((text, cache.probe(request.block_hashes, timeout=60).wait()))

    def agrees():
        ram, ssd = index.prefixes("CPU"), index.prefixes("STORAGE")
        for text, found in rows:
            chain = prefixes_of(text, BLOCK)
            counts = [len([*itertools.takewhile(s.__contains__, chain)]) for s in (ram, ram | ssd)]
            if counts != [found.ram_count, found.count]:
                return False
        return True

    eventually(agrees)
    assert 0 < sum(row[1].ram_count for row in rows) < sum(row[1].count for row in rows)


@pytest.mark.parametrize(
    "options", [{"settings": {"kv_events": "off"}}, {"transfer": {"kv_role": "kv_producer"}}]
)
def test_an_engine_that_should_not_announce_leaves_vllms_publisher_alone(sidecar, start, options):
    rig = start(sidecar, **options)
    assert "publish" not in vars(rig.scheduler.kv_event_publisher)
    assert "publish" in vars(start(sidecar).scheduler.kv_event_publisher)


def test_a_block_that_is_saved_again_is_told_even_if_its_eviction_is_heard_late():
    view, name = RouterView(0), bytes(range(16))
    (description,) = Passage([b"h" * 32], None, Passage.pack([1, 2]), None, []).descriptions()
    view.describe(name, description)
    for kind in ("stored", "removed", "stored"):
        view.apply([kvring.BlockEvent(kind, tier="ram", group=0, id=name)])
        changes = view.take_changes(8)
        assert changes.stored if kind == "stored" else changes.removed
