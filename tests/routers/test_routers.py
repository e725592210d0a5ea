"""NVIDIA Dynamo's indexer and vllm-router, in front of two real engines with a sidecar each.

The tests share the engines, and run in order. They print how long the routers took, and do not
judge that.
"""

import contextlib
import random
import shutil
import string
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils

import kvring
from harness.chat_model import make_chat_model
from harness.routers import DynamoIndexer, Host, VllmRouter, start_all
from harness.sidecar import eventually
from serving.models import BLOCK_TOKENS

pytestmark = pytest.mark.timeout(900)

CHATS = 40
CHANCE = random.Random(17)


def says(length):
    return {"role": "user", "content": "".join(CHANCE.choices(string.ascii_letters, k=length))}


@pytest.fixture(scope="module")
def fleet():
    """Each pool holds about a third of its host's chats, and the SSD all."""
    folder, shm = (
        Path(tempfile.mkdtemp(prefix="kvring-test-", dir=d)) for d in ("/tmp", "/dev/shm")
    )
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        stack.callback(shutil.rmtree, shm)
        model, hosts = make_chat_model(folder / "model"), []
        for name in ("a", "b"):
            flags = ["--pool-size", "6MiB", "--pool-file", shm / name, "--ssd-write", "at-once"]
            flags += ["--ssd-dir", folder / f"ssd-{name}", "--ssd-size", "64MiB"]
            host = Host(folder / name, model, flags, {"store_tokens": True, "lookup_timeout": 30})
            hosts.append(stack.enter_context(host))
        indexer = stack.enter_context(DynamoIndexer(folder / "indexer", hosts, replay=False))
        router = stack.enter_context(VllmRouter(folder / "router", hosts, replay=False))
        start_all(*hosts, indexer, router)
        chats = [(hosts[number % 2], [says(250)]) for number in range(CHATS)]
        yield SimpleNamespace(hosts=hosts, indexer=indexer, router=router, chats=chats)


def go_on(server, messages):
    answer = server.chat(messages)
    messages += [{"role": "assistant", "content": answer.text}, says(40)]
    return answer


def blocks_by_tier(host):
    """As the sidecar itself lists them."""
    (instance,) = {client["instance"] for client in host.sidecar.ask("clients")}
    held = {"ram": set(), "ssd": set()}
    with kvring.attach(socket=host.sidecar.socket, instance=instance) as cache:
        subscription = cache.subscribe()
        while True:
            for event in subscription.read(60):
                if event.kind == "synced":
                    return held
                if event.kind == "stored":
                    held[event.tier].add(event.id)


def as_dynamo_counts(held, tokens):
    """The leading tokens in RAM, and those that go on from there on the SSD."""
    kv_cache_utils.init_none_hash(sha256)
    ids, key = [], None
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        key = kv_cache_utils.hash_block_tokens(sha256, key, tokens[end - BLOCK_TOKENS : end])
        ids.append(kvring.block_id(key))
    counts, at = [], 0
    for tier in ("ram", "ssd"):
        while at < len(ids) and ids[at] in held[tier]:
            at += 1
        counts.append(at * BLOCK_TOKENS)
    return tuple(counts)


def await_equal_views(fleet, what, is_dead=()):
    """Returns what the indexer holds for each chat on its own host. No engine may hold any."""
    stopped = time.monotonic()
    prompts = [(host, host.token_ids(messages)) for host, messages in fleet.chats]

    def are_equal():
        began = time.monotonic()
        seen = [fleet.indexer.held(tokens) for _, tokens in prompts]
        for host in fleet.hosts:
            held = {"ram": (), "ssd": ()} if host in is_dead else blocks_by_tier(host)
            wanted = [(0, *as_dynamo_counts(held, tokens)) for _, tokens in prompts]
            if [view[host.name] for view in seen] != wanted:
                return None
        print(f"{what}: equal in a comparison begun {began - stopped:.2f} s later")
        return [view[host.name] for view, (host, _) in zip(seen, prompts, strict=True)]

    return eventually(are_equal, "the indexer's view is the sidecars'", timeout=120)


def share_sent_home(fleet, what):
    """Each chat's next turn, through the router. Each must hit there too."""
    answers = [(host, go_on(fleet.router, messages)) for host, messages in fleet.chats]
    at_home = sum(answer.host == host.name and answer.cached_tokens > 0 for host, answer in answers)
    print(f"{what}: {at_home} of {len(answers)} chats went to the host that holds them, and hit")
    return at_home / len(answers)


def forget_gpu_blocks(fleet):
    for host in fleet.hosts:
        host.reset_prefix_cache()


def test_the_indexer_follows_saves_evictions_and_a_reset(fleet):
    for host, messages in fleet.chats:
        go_on(host, messages)
        host.sidecar.ask("flush")
    forget_gpu_blocks(fleet)
    views = await_equal_views(fleet, "saves and a reset")
    assert min(view.disk for view in views) >= 8 * BLOCK_TOKENS
    assert 0 < sum(view.cpu for view in views) < sum(view.disk for view in views)

    fleet.hosts[0].sidecar.ask("evict")
    views = await_equal_views(fleet, "evictions while idle")
    assert {view.cpu for view in views[::2]} == {0}


def test_the_indexer_follows_a_sidecars_kill_and_return(fleet):
    host = fleet.hosts[1]
    host.sidecar.kill()
    assert {view.disk for view in await_equal_views(fleet, "a kill", [host])[1::2]} == {0}
    host.sidecar.start().await_recovery().await_clients(2)
    views = await_equal_views(fleet, "the sidecar's return")
    assert min(view.disk for view in views) >= 8 * BLOCK_TOKENS


def test_chats_go_home_after_both_engines_and_the_routers_restart(fleet):
    """The routers are up first, so they have met the engines before anything is announced."""
    services = [fleet.indexer, *fleet.hosts, fleet.router]
    for service in services:
        service.kill()
    start_all(*services)
    await_equal_views(fleet, "every restart")
    fleet.router.await_announcements()
    assert share_sent_home(fleet, "every restart") >= 0.95


def test_chats_go_home_after_the_routers_alone_restart_beside_idle_engines(fleet):
    forget_gpu_blocks(fleet)
    fleet.indexer.restart()
    fleet.router.restart()
    await_equal_views(fleet, "the routers' restart")
    fleet.router.await_announcements()
    assert share_sent_home(fleet, "the routers' restart") >= 0.95


def test_an_erased_host_is_forgotten(fleet):
    forget_gpu_blocks(fleet)
    sidecar = fleet.hosts[0].sidecar
    sidecar.ctl("erase", "namespace", sidecar.ask("namespaces")[0]["namespace"])
    views = await_equal_views(fleet, "an erasure")
    assert ({view.disk for view in views[::2]}, all(v.disk for v in views[1::2])) == ({0}, True)
