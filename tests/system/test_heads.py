"""Blocks that are stored by KV head: any TP size loads exactly the bytes that another saved."""

import contextlib
import itertools
import random

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.memory import SharedMemory
from harness.sidecar import eventually
from kvring.connector import heads

pytestmark = pytest.mark.usefixtures("patient")

BLOCKS, KEYS = 5, chain("a", 3)
SOURCES, TARGETS = [4, 0, 1], [2, 3, 0]
MARGIN = 64
INSTANCES = itertools.count()


class Rank:
    """Its layers are views of [block, head, token, content], stored in the engine's axis order."""

    def __init__(self, socket, instance, model, number, ranks, order, memory):
        self.held = heads.part_of(model.shape[2], number, ranks)
        layers, _, total, tokens, content = model.shape
        self.sizes = dict(L=layers, B=BLOCKS, H=len(self.held), N=tokens, C=content)  # noqa: C408
        self.order, self.size = order, int(np.prod(list(self.sizes.values())))
        self.memory = memory(self.size + 2 * MARGIN)
        self.noise = np.random.default_rng(number).integers(0, 256, self.size + 2 * MARGIN, "u1")
        count = heads.shard_count(total)

        def attach(shard, timeout):
            part = heads.heads_in_shard(total, shard, count, number, ranks)
            tensors = self.memory.view(lambda flat: list(self.shaped(flat)[:, :, part]))
            place = {"instance": instance, "shard": shard, "shards": count}
            return kvring.attach(tensors, socket=socket, timeout=timeout, **place)

        self.shards = heads.Shards(heads.part_of(count, number, ranks), attach)

    def shaped(self, flat):
        stored = flat[MARGIN:-MARGIN].reshape([self.sizes[axis] for axis in self.order])
        return stored.transpose([self.order.index(axis) for axis in "LBHNC"])

    def with_blocks(self, model, blocks):
        flat = self.noise.copy()
        self.shaped(flat)[:, blocks] = model[:, :, self.held]
        return flat


@contextlib.contextmanager
def engine(sidecar, model, ranks, order="LBHNC", memory=SharedMemory):
    instance = f"engine {next(INSTANCES)}"
    with contextlib.ExitStack() as stack:
        made = []
        for number in range(ranks):
            made.append(Rank(sidecar.socket, instance, model, number, ranks, order, memory))
            stack.callback(made[-1].shards.close)
        yield stack.enter_context(kvring.attach(socket=sidecar.socket, instance=instance)), made


def save(sidecar, model, *shape):
    with engine(sidecar, model, *shape) as (_, ranks):
        for rank in ranks:
            rank.memory.write(rank.with_blocks(model, SOURCES))
            assert rank.shards.save(KEYS, SOURCES).wait() == 3


def load(sidecar, model, *shape):
    """Checks every byte of each rank's memory, and says where the hit was."""
    with (
        engine(sidecar, model, *shape) as (scheduler, ranks),
        scheduler.lookup(KEYS, timeout=60).wait() as hit,
    ):
        for rank in ranks:
            rank.memory.write(rank.noise)
            assert rank.shards.load(hit, TARGETS).wait() == 3
            assert np.array_equal(rank.memory.read(), rank.with_blocks(model, TARGETS))
        return hit.sources


def model_of(total, seed=0, tokens=4, content=24):
    return np.random.default_rng(seed).integers(0, 256, (2, 3, total, tokens, content), "u1")


@pytest.mark.parametrize("total", [1, 2, 3, 4, 8, 12, 16, 32, 40])
def test_any_size_up_to_16_loads_what_any_other_saved(sidecar, total):
    chance, count = random.Random(total), heads.shard_count(total)
    sizes = [tp for tp in range(1, 17) if not heads.why_not(total, count, tp)]
    orders = ["LBHNC", "LHBNC", "BLHNC", "BHLNC"] + ["LBNHC", "BLNHC"] * (count == total)
    for trial, saver in enumerate([1, sizes[-1], chance.choice(sizes)]):
        model = model_of(total, trial, tokens=2 + trial, content=chance.choice([7, 64, 520]))
        save(sidecar, model, saver, chance.choice(orders))
        for loader in {1, sizes[-1], chance.choice(sizes)}:
            assert load(sidecar, model, loader, chance.choice(orders)).ram == 3
    assert len(sidecar.ask("namespaces")) == 3


def test_the_ranks_shards_have_each_of_its_heads_and_mean_the_same_at_every_size():
    for total, count, ranks in itertools.product(range(1, 65), range(1, 17), range(1, 17)):
        for rank in range(0 if heads.why_not(total, count, ranks) else ranks):
            held, found = heads.part_of(total, rank, ranks), set()
            for shard in heads.part_of(count, rank, ranks):
                part = held[heads.heads_in_shard(total, shard, count, rank, ranks)]
                assert part == heads.part_of(total, shard, count)
                found.update(part)
            assert found == set(held)


@pytest.mark.parametrize(
    ("total", "stages", "shards"), [(8, 1, 8), (3, 1, 3), (64, 1, 16), (40, 1, 8), (16, 8, 8)]
)
def test_the_number_of_shards_is_pinned(total, stages, shards):
    assert heads.shard_count(total, stages) == shards


def test_every_kind_of_memory_is_split_and_merged(sidecar, memory):
    model = model_of(4)
    save(sidecar, model, 2, "LBNHC", memory)
    assert [load(sidecar, model, tp, "BLHNC", memory).ram for tp in (1, 4)] == [3, 3]


def test_they_come_from_the_ssd_and_from_a_peer(cluster):
    owner, other, model = cluster.host(ssd="16MiB"), cluster.host(), model_of(4)
    save(owner.sidecar, model, 2)
    owner.sidecar.ask("flush")
    assert load(other.sidecar, model, 8).peer_ram == 3
    other.evict()
    owner.evict()
    assert load(owner.sidecar, model, 1).ssd == 3


def test_a_load_of_several_shards_fails_only_once_all_have_ended(sidecar):
    model = model_of(2)
    save(sidecar, model, 2)
    with engine(sidecar, model, 1) as (scheduler, (rank,)), scheduler.lookup(KEYS).wait() as hit:
        copies = rank.shards.load(hit, TARGETS, fenced=True)
        first, second = copies._parts
        first.cancel()
        eventually(first.done)
        assert not copies.done()
        with pytest.raises(TimeoutError):
            copies.wait(0.01)
        second.signal()
        with pytest.raises(kvring.Error, match="not loaded"):
            copies.wait()
