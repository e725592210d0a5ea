"""Two ranks in processes of their own, which meet in SGLang's real collectives."""

import multiprocessing
import traceback
from datetime import timedelta

import pytest
import torch

from harness.kv_events import prefixes_of
from harness.sglang_rig import Scheduler, prompt
from harness.sidecar import eventually

PROMPT, HIT = prompt(200), 192


def be_a_rank(rank, meeting, pipe, socket, clock, shape, options):
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{meeting}", timedelta(seconds=100), world_size=2, rank=rank
    )
    rig = Scheduler(socket, clock, shape, group=torch.distributed.group.WORLD, **options)
    while call := pipe.recv():
        try:
            pipe.send(call[0](rig, *call[1:]))
        except Exception:
            pipe.send(traceback.format_exc())
    rig.assert_nothing_is_held()
    rig.close()


@pytest.fixture
def engines(folder, sidecars, clock):
    """Makes a function that calls another on both ranks, and gives what both return."""
    context, started = multiprocessing.get_context("fork"), []

    def start(sidecars, shape="mha", options=({}, {})):
        pipes, meeting = [], folder / f"meeting-{len(started)}"
        for rank, sidecar in enumerate(sidecars):
            ours, theirs = context.Pipe()
            arguments = (rank, meeting, theirs, sidecar.socket, clock, shape, options[rank])
            process = context.Process(target=be_a_rank, args=arguments, daemon=True)
            process.start()
            theirs.close()
            started.append((process, ours))
            pipes.append(ours)

        def on_both(*call):
            for pipe in pipes:
                pipe.send(call)
            first, second = (pipe.recv() for pipe in pipes)
            assert first == second
            return first

        on_both(Scheduler.is_idle)
        return on_both

    yield start
    for _, pipe in started:
        pipe.send(None)
    for process, _ in started:
        process.join(30)
        process.kill()
        assert process.exitcode == 0


@pytest.mark.parametrize(("shape", "page_bytes"), [("mha", 2 * 8192), ("mla", 36864)])
def test_heads_are_stored_for_each_rank_and_mla_once(sidecar, engines, shape, page_bytes):
    engine = engines([sidecar, sidecar], shape)
    assert [engine(Scheduler.serve, prompt(200, seed)) for seed in range(2)] == [0, 0]
    assert (sidecar["blocks"], sidecar["saved_bytes"]) == (24, 24 * page_bytes)
    engine = engines([sidecar, sidecar], shape)
    assert [engine(Scheduler.serve, prompt(200, seed)) for seed in range(2)] == [HIT, HIT]


@pytest.mark.parametrize("shape", ["mha", "mla"])
@pytest.mark.parametrize("store_tokens", [True, False])
def test_the_first_rank_announces_what_any_rank_saved(
    sidecar, engines, routers, folder, shape, store_tokens
):
    """With the tokens stored, that is the first rank of a later engine."""
    events = {"publisher": "zmq", "endpoint": f"ipc://{folder}/events"}
    storing, publishing = [{"settings": {"store_tokens": True}}] * 2, ({"events": events}, {})
    engine = engines([sidecar, sidecar], shape, storing if store_tokens else publishing)
    prompts = [prompt(50, seed) for seed in range(2)]
    for tokens in prompts:
        engine(Scheduler.serve, tokens)
    if store_tokens:
        engines([sidecar, sidecar], shape, publishing)
    held = [prefix for tokens in prompts for prefix in prefixes_of(tokens, 16)]
    routers(events["endpoint"]).await_blocks(CPU_PINNED=held)


def test_one_ranks_weights_split_the_namespace_of_all(sidecar, engines):
    engines([sidecar, sidecar])(Scheduler.serve, PROMPT)
    assert engines([sidecar, sidecar], options=({}, {"weights": 2}))(Scheduler.serve, PROMPT) == 0


def test_one_ranks_refusal_turns_caching_off_for_all(sidecar, engines):
    engine = engines([sidecar, sidecar], options=({}, {"flags": {"enable_mis": True}}))
    assert engine(Scheduler.serve, PROMPT) == 0
    assert sidecar["clients"] == 0


@pytest.mark.parametrize("shape", ["mha", "mla", "sliding"])
def test_the_hit_of_two_hosts_is_what_both_hold(sidecars, engines, shape):
    one, other, third = sidecars(), sidecars(), sidecars()
    engines([one, other], shape)(Scheduler.serve, prompt(100))
    engines([one, third], shape)(Scheduler.serve, PROMPT)
    engine = engines([one, other], shape)
    assert engine(Scheduler.serve, PROMPT) == 96
    engine(Scheduler.flush)
    assert engine(Scheduler.serve, PROMPT) == HIT


def test_no_rank_hangs_when_one_host_freezes_or_dies(sidecars, engines):
    one, other = sidecars(), sidecars()
    engine = engines([one, other])
    engine(Scheduler.serve, PROMPT)
    engine(Scheduler.flush)
    with other.frozen():
        assert engine(serve_and_flush) == 0
    other.kill()
    assert engine(serve_and_flush) == 0
    eventually(lambda: one["pins"] == 0)


def serve_and_flush(rig):
    request = rig.add(PROMPT)
    rig.until(lambda: not rig.waiting_queue)
    rig.flush()
    return rig.cached[request]
