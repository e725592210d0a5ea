"""Mistakes of a well-meaning caller get an error that names the cause, and cost nothing else."""

import errno
import resource

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.raw_client import RawClient

pytestmark = pytest.mark.usefixtures("patient")

KEY = b"12345678"
TENSOR = np.zeros((4, 8), np.uint8)

CALLS = [
    (lambda c: c.lookup([KEY, b"short"]), "key 1 has 5 bytes"),
    (lambda c: c.lookup([b"x" * 65]), "key 0 has 65 bytes"),
    (lambda c: c.lookup([b"x" * 264]), "key 0 has 264 bytes"),
    (lambda c: c.lookup(["a text key"]), "key 0 is str"),
    (lambda c: c.lookup(KEY), "a list of bytes"),
    (lambda c: c.lookup([KEY] * 131073), "limit of 131072"),
    (lambda c: c.lookup([KEY], timeout=-1), "timeout"),
    (lambda c: c.probe([KEY], timeout="1s"), "a number of seconds from 0 up, not '1s'"),
    (lambda c: c.save([KEY], [64]), "block 64 does not exist: group 0 has 64 blocks"),
    (lambda c: c.save([KEY], [-1]), "a block is -1"),
    (lambda c: c.save([KEY], [2**32 + 1]), "a block is 4294967297"),
    (lambda c: c.save([KEY], [1.0]), "must be an integer"),
    (lambda c: c.save([KEY], [0, 1]), "need 1 blocks in group 0, not 2"),
    (lambda c: c.save([KEY], [[0], [1]]), "as many lists"),
    (lambda c: c.save([KEY], [0], parent=b"p"), "the parent has 1 bytes"),
    (lambda c: c.load(c.lookup([KEY]), [0]), "needs a Hit"),
]


def test_a_wrong_call_is_refused_and_the_client_goes_on(sidecar, engines):
    engine = engines(sidecar)
    for call, message in CALLS:
        with pytest.raises(kvring.UsageError, match=message):
            call(engine.cache)
    assert engine.save(chain("a", 3)) == engine.fetch(chain("a", 3)) == 3
    assert engine.cache.status().attaches == 1
    engine.cache.close()
    with pytest.raises(kvring.Error, match="closed"):
        engine.cache.lookup([KEY])


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ([], {}, "no tensors"),
        ([[1, 2]], {}, "expected a numpy or torch tensor"),
        (np.zeros((0, 8)), {}, "has no blocks"),
        (np.frombuffer(bytes(8)), {}, "writable"),
        (np.lib.stride_tricks.as_strided(TENSOR, (4, 8), (4, 1)), {}, "overlaps itself"),
        ([TENSOR, TENSOR[:3]], {}, r"\[3, 4\] blocks"),
        ([(TENSOR,) * 16385], {}, "16385 runs are more than the limit of 16384"),
        ([TENSOR] * 4097, {}, "limit of 4096"),
        ([kvring.Group(TENSOR)] * 65, {}, "65 groups"),
        (kvring.Group(TENSOR, span=0), {}, "span is 0"),
        (TENSOR, {"instance": "e", "shards": 65}, "65 shards are more than the limit of 64"),
        (TENSOR, {"instance": "e", "shard": 2, "shards": 2}, "shard 2 does not exist"),
        (TENSOR, {"shards": 2}, "needs the instance name"),
        (None, {}, "needs the instance name"),
        (TENSOR, {"instance": "a\nb"}, "printable"),
        (TENSOR, {"factors": {"model": "a\0b"}}, "zero byte"),
        (TENSOR, {"factors": {"model": object()}}, "give text"),
        (TENSOR, {"factors": dict.fromkeys("ab", "x" * 8192)}, "with 'b' the factors pass 16384"),
        (TENSOR, {"socket": "/" + "x" * 200}, "has 201"),
    ],
)
def test_a_wrong_attach_is_refused_even_without_a_sidecar(folder, tensors, options, message):
    with pytest.raises(kvring.UsageError, match=message):
        kvring.attach(tensors, **{"socket": folder / "none", **options})


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"factors": {"model": "other"}}, "factor 'model' is 'other' here but was 'test'"),
        ({"factors": {"model": "test", "rope": 2}}, "factor 'rope' is given here"),
        ({"factors": {}}, "factor 'model' is missing"),
        ({"shards": 3}, "3 shards"),
        ({"shard": 0, "piece": 512}, "geometry of shard 0"),
    ],
)
def test_workers_that_disagree_are_refused(sidecar, engines, difference, message):
    first = engines(sidecar, instance="e", shard=0, shards=2)
    with pytest.raises(kvring.UsageError, match=message):
        engines(sidecar, **{"instance": "e", "shard": 1, "shards": 2, **difference})
    second = engines(sidecar, instance="e", shard=1, shards=2)
    first.save([KEY])
    second.save([KEY])
    assert first.fetch([KEY]) == 1


def test_an_allocation_beyond_the_host_is_refused_before_it_is_touched():
    with pytest.raises(kvring.Error, match="cannot allocate") as raised:
        kvring.alloc(1 << 50)
    assert raised.value.errno == errno.ENOMEM


def test_the_client_after_the_last_is_refused_and_ipcctl_is_not(sidecar, engines):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < 10_000:
        pytest.skip(f"1024 clients need 10,000 descriptors, and the limit is {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    clients = []
    try:
        clients.extend(RawClient(sidecar.socket).attach() for _ in range(1024))
        with pytest.raises(kvring.Error, match="limit of 1024 clients"):
            engines(sidecar)
        assert len(sidecar.ctl("rings")) == 1024
    finally:
        for client in clients:
            client.__exit__()
