"""Stands in for SGLang's compiled kernels, which it imports but does not call on this CPU path."""

import os

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"the stand-in for sgl_kernel has no {name}")

    return missing


def _unpinned(make):
    return lambda *arguments, **options: make(*arguments, **options | {"pin_memory": False})


# SGLang's LoRA code pins its index tensors even on the CPU, which takes a GPU's driver.
if os.environ.get("STAND_IN_PINNING"):
    torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    torch.Tensor.pin_memory = torch.Tensor.clone
