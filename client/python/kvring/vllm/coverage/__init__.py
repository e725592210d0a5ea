"""A verdict on everything in vLLM that could change KV.

`requests`, `config`, `environment`, `specs` and `workers` each list one kind of thing, for all
supported versions of vLLM. The connector acts on these lists, and tests/engine fails when the
installed vLLM has a name that is on none. None of them imports vLLM.
"""
