"""SGLang's server, with a stand-in for an attention kernel that can read a sliding window.

Its one back end that needs no compiled kernel, torch_native, writes a window's KV to the window's
own slots and reads it from those of full attention. Each rank imports this module again.
"""

import runpy
from types import SimpleNamespace

from sglang.srt.layers.attention import torch_native_backend as native


class WindowSlots:
    def __init__(self, backend):
        self.table, self.ids = backend.req_to_token_pool.req_to_token, backend.runner_ids

    def __getitem__(self, index):
        return self.ids.ids_in(native.IdSpaceKind.SLIDING_WINDOW, self.table[index].long())


def reading_the_window(forward):
    def wrapper(backend, q, k, v, layer, *arguments, **options):
        requests = backend.req_to_token_pool
        if (layer.sliding_window_size or -1) > -1:
            backend.req_to_token_pool = SimpleNamespace(req_to_token=WindowSlots(backend))
        try:
            return forward(backend, q, k, v, layer, *arguments, **options)
        finally:
            backend.req_to_token_pool = requests

    return wrapper


Backend = native.TorchNativeAttnBackend
Backend.forward_extend = reading_the_window(Backend.forward_extend)
Backend.forward_decode = reading_the_window(Backend.forward_decode)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
