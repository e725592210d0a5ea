"""Stands in for SGLang's compiled kernels, which it imports but does not call on this CPU path."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"the stand-in for sgl_kernel has no {name}")

    return missing
