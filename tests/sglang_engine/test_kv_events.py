"""Routers see the host's blocks in SGLang's own events, through its real publisher."""

import itertools
from array import array

import pytest
from test_sharing import serve_image

import kvring
from harness.kv_events import prefixes_of
from harness.sglang_rig import lora, prompt
from harness.sidecar import eventually

TEXT, OTHER = prompt(90), prompt(55, seed=1)
OF_TEXT, OF_OTHER = prefixes_of(TEXT, 16), prefixes_of(OTHER, 16)
TOKENS = {"store_tokens": True}
WITH_AND_WITHOUT = pytest.mark.parametrize("settings", [TOKENS, {}], ids=["tokens", "no tokens"])
ADAPTER = "ab" * 16


@pytest.fixture
def start(rigs, routers, folder):
    """Starts an engine. `listen()` gives a new router's index of it."""
    numbers = itertools.count()

    def start(sidecar, *shape, events=None, **options):
        endpoint = f"ipc://{folder}/events{next(numbers)}"
        events = {"publisher": "zmq", "endpoint": endpoint} | (events or {})
        rig = rigs(sidecar, *shape, events=events, **options)
        rig.listen = lambda: routers(endpoint)
        return rig

    return start


@pytest.fixture
def ssd(sidecars, folder):
    return sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "16MiB").await_recovery()


@WITH_AND_WITHOUT
def test_an_idle_engine_tells_of_each_tier_and_of_evictions_and_erasures(ssd, start, settings):
    rig = start(ssd, settings=settings)
    index = rig.listen()
    rig.serve(TEXT[:40])
    rig.serve(TEXT)
    rig.serve(OTHER, cache_salt="ann")
    ssd.ask("flush")
    index.await_blocks(CPU_PINNED=OF_TEXT + OF_OTHER, DISK=OF_TEXT + OF_OTHER)
    eventually(lambda: not ssd["pins"])
    ssd.ask("evict")
    index.await_blocks(CPU_PINNED=[], DISK=OF_TEXT + OF_OTHER)
    ssd.ctl("erase", "tag", "ann")
    index.await_blocks(GPU=OF_TEXT + OF_OTHER, DISK=OF_TEXT)


def pages(index, medium):
    """All that the events say of each page, but its medium."""
    rows = {}
    for event in index.stored(medium):
        rest = event.copy()
        hashes, tokens, size = rest.pop("block_hashes"), rest.pop("token_ids"), rest["block_size"]
        del rest["medium"]
        for at, parent in enumerate([rest.pop("parent_block_hash"), *hashes[:-1]]):
            rows[hashes[at]] = (parent, tokens[at * size : (at + 1) * size], rest)
    return rows


def serve_kind(rig, kind):
    if kind == "image":
        serve_image(rig, 1.0)
        return
    rig.loras[ADAPTER] = lora(1)
    rig.kv_event_lora_names.register(lora_id=ADAPTER, lora_name="poet")
    fields = {"salt": {"cache_salt": "ann"}, "extra key": {"extra_key": "x"}}
    fields["adapter"] = {"lora_id": ADAPTER, "cache_salt": "ann"}
    for tokens in (TEXT[:40], TEXT):
        rig.serve(tokens, **fields.get(kind, {}))


@pytest.mark.parametrize(
    ("kind", "shape", "style"),
    [
        *itertools.product(["plain", "salt", "image", "adapter"], ["mha"], ["default", "dynamo"]),
        ("extra key", "mha", "dynamo"),
        ("salt", "eagle", "default"),
        *(("plain", shape, "default") for shape in ("sliding", "mamba", "sparse")),
    ],
)
def test_a_restarted_engine_names_each_page_as_sglang_does(
    sidecar, rigs, start, kind, shape, style
):
    serve_kind(rigs(sidecar, shape, settings=TOKENS), kind)  # it publishes nothing
    rig = start(sidecar, shape, events={"format": style})
    index = rig.listen()
    eventually(lambda: pages(index, "CPU_PINNED"))
    serve_kind(rig, kind)
    eventually(lambda: pages(index, "CPU_PINNED") == pages(index, "GPU"))


def test_an_extra_key_that_the_format_ignores_is_not_told(sidecar, start):
    """Its pages have the hashes of every other request's, which could not load them."""
    rig = start(sidecar)
    index = rig.listen()
    rig.serve(TEXT, extra_key="x")
    rig.serve(OTHER)
    index.await_blocks(CPU_PINNED=OF_OTHER)


def test_what_another_engine_saves_is_told_and_another_models_is_not(sidecar, rigs, start):
    index = start(sidecar).listen()
    rigs(sidecar, settings=TOKENS, weights=2).serve(OTHER)
    rigs(sidecar, settings=TOKENS).serve(TEXT)
    index.await_blocks(CPU_PINNED=OF_TEXT)


def test_without_the_opt_in_no_token_is_stored_and_only_what_was_seen_is_told(sidecars, shm, start):
    sidecar = sidecars("--pool-file", shm / "pool")
    first, second = start(sidecar), start(sidecar)
    first.serve(TEXT)
    first.serve(OTHER)
    index = second.listen()
    assert second.serve(OTHER) == 48
    index.await_blocks(CPU_PINNED=OF_OTHER)
    assert array("q", TEXT[:16]).tobytes() not in (shm / "pool").read_bytes()
    start(sidecar, settings=TOKENS).serve(prompt(20, seed=2))
    assert array("q", prompt(16, seed=2)).tobytes() in (shm / "pool").read_bytes()


@WITH_AND_WITHOUT
def test_they_are_told_again_after_a_flush_and_to_a_late_router(sidecar, start, settings):
    rig = start(sidecar, settings=settings)
    early = rig.listen()
    rig.serve(TEXT)
    early.await_blocks(GPU=OF_TEXT, CPU_PINNED=OF_TEXT)
    rig.flush()
    rig.serve(OTHER)
    early.await_blocks(GPU=OF_OTHER, CPU_PINNED=OF_TEXT + OF_OTHER)
    rig.listen().await_blocks(CPU_PINNED=OF_TEXT + OF_OTHER)
    early.await_blocks(GPU=OF_OTHER, CPU_PINNED=OF_TEXT + OF_OTHER)


def test_they_go_with_a_killed_sidecar_and_return_with_it(sidecars, shm, start):
    sidecar = sidecars("--pool-file", shm / "pool")
    rig = start(sidecar)
    index = rig.listen()
    rig.serve(TEXT)
    index.await_blocks(CPU_PINNED=OF_TEXT)
    sidecar.kill()
    index.await_blocks(GPU=OF_TEXT, CPU_PINNED=[])
    sidecar.start()
    index.await_blocks(GPU=OF_TEXT, CPU_PINNED=OF_TEXT)


def test_new_weights_take_them_back(sidecar, start):
    rig = start(sidecar, settings=TOKENS)
    index = rig.listen()
    rig.serve(TEXT)
    index.await_blocks(CPU_PINNED=OF_TEXT)
    rig.update("update_weights_from_disk")
    index.await_blocks(GPU=OF_TEXT, CPU_PINNED=[])
    rig.set_weights(2)
    rig.flush()
    rig.serve(OTHER)
    index.await_blocks(GPU=OF_OTHER, CPU_PINNED=OF_OTHER)


def test_the_setting_leaves_sglangs_publisher_alone(sidecar, start):
    on, off = start(sidecar), start(sidecar, settings={"kv_events": "off"})
    assert "publish" in vars(on.kv_events_publisher.kv_event_publisher)
    assert "publish" not in vars(off.kv_events_publisher.kv_event_publisher)


def test_another_publisher_is_named_and_the_cache_works(sidecar, start, said):
    start(sidecar, events={"publisher": "null"}).serve(TEXT)
    assert said == ["kvring: routers are told nothing, since the publisher is not 'zmq'"]
    assert start(sidecar).serve(TEXT) == 80


def test_a_block_that_is_evicted_and_saved_again_is_told_again(sidecar, start, copies):
    rig = start(sidecar, settings={"always_load": True})
    index = rig.listen()
    rig.serve(TEXT)
    index.await_blocks(CPU_PINNED=OF_TEXT)
    rig.flush()
    copies.hold("save")
    request = rig.make_request(TEXT, return_logprob=True)
    request.logprob_start_len = 0  # so it is computed, and saved again
    rig.enqueue(request)
    rig.until(lambda: copies.waiting["save"])
    index.await_blocks(GPU=OF_TEXT, CPU_PINNED=OF_TEXT)
    sidecar.ask("evict")
    index.await_blocks(CPU_PINNED=[])
    copies.release("save")
    rig.run()
    index.await_blocks(CPU_PINNED=OF_TEXT)


def test_with_tokens_a_loaded_head_is_saved_again(sidecar, rigs, monkeypatch):
    rigs(sidecar).serve(TEXT[:40])
    annexed, save = [], kvring.Cache.save

    def note(*arguments, **options):
        annexed.extend(options["annexes"])
        return save(*arguments, **options)

    monkeypatch.setattr(kvring.Cache, "save", note)
    assert rigs(sidecar, settings=TOKENS).serve(TEXT) == 32
    assert len(annexed) == len(OF_TEXT)
