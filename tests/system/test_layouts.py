"""Whatever the strides: exact bytes, and not one byte beside them."""

import itertools

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.gpu import GpuMemory

pytestmark = pytest.mark.usefixtures("patient")

BLOCKS, SIZE = 6, 1 << 18


def shaped(flat, *shape, dtype=np.float16, offset=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return flat[offset : offset + size].view(dtype).reshape(shape)


def in_axis_order(order):
    """Layers of [block, head, token, content], stored in the given order of all five axes."""
    sizes = dict(zip("LBHNC", (3, BLOCKS, 2, 16, 24), strict=True))
    logical = [order.index(axis) for axis in "LBHNC"]
    return lambda flat: list(shaped(flat, *map(sizes.get, order), offset=64).transpose(logical))


LAYOUTS = {
    "K/V first": lambda f: [layer.swapaxes(0, 1) for layer in shaped(f, 3, 2, BLOCKS, 16, 40)],
    "K and V apart": lambda f: [tuple(layer) for layer in shaped(f, 3, 2, BLOCKS, 16, 40)],
    "block first": lambda f: list(shaped(f, 3, BLOCKS, 2, 16, 40)),
    "packed": lambda f: list(shaped(f, BLOCKS, 3, 2, 16, 40).swapaxes(0, 1)),
    "padded": lambda f: list(shaped(f, 3, BLOCKS, 2, 700)[..., :651]),
    "odd offset": lambda f: list(shaped(f, 3, BLOCKS, 5001, dtype=np.uint8, offset=13)),
    "every other block": lambda f: [shaped(f, 2 * BLOCKS, 3000)[1::2]],
    "three strides": lambda f: [shaped(f, BLOCKS, 4, 5, 6, 30)[:, 1:, :3, ::2, 5:25]],
    "backwards": lambda f: [shaped(f, BLOCKS, 8, 100)[::-1, ::-2, ::-1]],
    "blocks innermost": lambda f: [shaped(f, 50, BLOCKS).T],
    "mixed layers": lambda f: [
        shaped(f, BLOCKS, 900),
        shaped(f, BLOCKS, 7, dtype="i8", offset=16384),
    ],
    **{o: in_axis_order(o) for o in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")},
}


def tensors_of(layout, flat):
    return itertools.chain(*(x if isinstance(x, tuple) else [x] for x in LAYOUTS[layout](flat)))


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8)


def assert_moves_exactly(sidecar, memory, saver, loader, by_layer=False):
    keys, sources, targets = chain("a", 3), [4, 0, 1], [2, 3, 5]
    saved, expected = noise(1), noise(2)
    kv = memory(SIZE)
    kv.write(saved)
    with kvring.attach(kv.view(LAYOUTS[saver]), socket=sidecar.socket) as cache:
        assert cache.save(keys, sources).wait() == 3
    kv.write(expected)
    with kvring.attach(kv.view(LAYOUTS[loader]), socket=sidecar.socket) as cache:
        cache.load(cache.lookup(keys).wait(), targets, by_layer=by_layer).wait()
    for source, target in zip(tensors_of(saver, saved), tensors_of(loader, expected), strict=True):
        bits = f"u{source.itemsize}"
        target.view(bits)[targets] = source.view(bits)[sources]
    assert np.array_equal(kv.read(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_load_is_exact_and_leaves_every_other_byte_alone(sidecar, memory, layout):
    assert_moves_exactly(sidecar, memory, layout, layout, by_layer=len(layout) % 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["batch", "2d", "plain"])
def test_each_cuda_copy_method_is_exact_whichever_auto_takes(sidecars, method, layout):
    sidecar = sidecars("--gpu-copy", method)
    assert_moves_exactly(sidecar, GpuMemory, layout, layout, by_layer=len(layout) % 3 == 0)


@pytest.mark.parametrize(
    ("saver", "loader"), [("K/V first", "packed"), ("block first", "K/V first"), ("LHBNC", "BLHNC")]
)
def test_layouts_with_equal_blocks_share_them(sidecar, memory, saver, loader):
    assert_moves_exactly(sidecar, memory, saver, loader)


OF_EQUAL_SIZE = {
    "transposed": lambda f: shaped(f, BLOCKS, 16, 16).swapaxes(1, 2),
    "reshaped": lambda f: shaped(f, BLOCKS, 8, 32),
    "another dtype": lambda f: shaped(f, BLOCKS, 16, 16, dtype=np.int16),
    "flipped": lambda f: shaped(f, BLOCKS, 16, 16)[:, ::-1],
    "two segments": lambda f: [tuple(shaped(f, 2, BLOCKS, 8, 16))],
}


@pytest.mark.parametrize("other", OF_EQUAL_SIZE)
def test_another_geometry_of_equal_size_misses(sidecar, memory, other):
    kv, keys = memory(SIZE), chain("a", 2)
    with kvring.attach(
        kv.view(lambda f: shaped(f, BLOCKS, 16, 16)), socket=sidecar.socket
    ) as cache:
        assert cache.save(keys, [0, 1]).wait() == 2
    with kvring.attach(kv.view(OF_EQUAL_SIZE[other]), socket=sidecar.socket) as cache:
        assert cache.lookup(keys).wait().count == 0
    with kvring.attach(kv.view(lambda f: shaped(f, 50, 16, 16)), socket=sidecar.socket) as cache:
        assert cache.lookup(keys).wait().count == 2
