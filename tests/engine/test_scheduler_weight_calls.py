"""Which of a worker's calls count as new weights."""

import pytest
import torch
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.v1.worker.worker_base import WorkerBase

from harness.vllm_rig import BLOCK, prompt
from kvring.vllm.coverage.rules import say_unknown

TEXT = prompt("a", 5 * BLOCK + 9)
HIT = 5 * BLOCK


def does_nothing(self, *arguments, **options):
    pass


def worker_with(*names, module=__name__):
    """Its methods come from a base, as those of a worker extension do."""
    extension = type("Extension", (), dict.fromkeys(names, does_nothing) | {"__module__": module})
    return type("Worker", (extension, WorkerBase), {"__init__": does_nothing})()


def hit_after(rig, call, changes_weights):
    rig.ask(TEXT)
    rig.weights += changes_weights
    call()
    return rig.ask(TEXT)


@pytest.mark.parametrize(
    ("name", "arguments", "changes_weights"),
    [
        ("reset_weights", {}, True),
        ("reload_weights", {}, True),
        ("start_weight_update", {}, True),
        ("start_draft_weight_update", {}, True),
        ("update_weights", {"update_info": {}}, True),
        ("finish_weight_update", {}, True),
        ("apply_model", {"fn": print}, True),
        ("sleep", {"level": 2}, True),
        ("discard", {"tags": ("weights",)}, True),
        ("update_weights_from_ipc_handles", {}, True),
        ("update_named_param", {}, True),
        ("sleep", {"level": 1}, False),
        ("discard", {"tags": ("kv_cache",)}, False),
        ("compute_weight_checksums", {}, False),
        ("init_weight_transfer_engine", {}, False),
        ("check_weights_changed", {}, False),
        ("report_device_id", {}, False),
    ],
)
def test_old_blocks_are_loaded_only_while_the_weights_are_the_same(
    sidecar, rigs, name, arguments, changes_weights
):
    def call():
        getattr(worker, name)(**arguments)
        worker.wake_up()

    worker = worker_with(name, "wake_up")
    assert hit_after(rigs(sidecar), call, changes_weights) == (0 if changes_weights else HIT)


def test_weights_that_a_trainer_loads_straight_into_the_model_are_new(sidecar, rigs):
    def call():
        AutoWeightsLoader(torch.nn.Linear(1, 1)).load_weights([("weight", torch.ones(1, 1))])

    assert hit_after(rigs(sidecar), call, changes_weights=True) == 0


def test_a_newer_vllms_unknown_methods_are_named_once(sidecar, rigs, said):
    say_unknown.cache_clear()
    worker = worker_with("merge_weights", module="vllm.newer")
    try:
        rig = rigs(sidecar, tensor_parallel_size=2)
        assert (len(said), "Extension.merge_weights" in said[0]) == (1, True)
        assert hit_after(rig, worker.merge_weights, changes_weights=True) == 0
    finally:
        type(worker).__bases__[0].__module__ = __name__  # the class outlives the test
