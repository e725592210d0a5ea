"""A prefix cache for `model.generate` of Hugging Face transformers, and a connector to learn from.

Read it in this order:

- `identity`: which models share blocks, and which tokens
- `transfer`: KV to and from the sidecar
- `prefix_cache`: attaching, and the choice between loading and computing
- `generation`: where one call of `generate` is given a prefix, and where it is saved
- `checks`: what cannot be cached

Only `attach` imports torch and transformers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvring.transformers.prefix_cache import PrefixCache


def attach(model: Any, **settings: Any) -> PrefixCache:
    """From now on `model.generate` loads and saves prefixes, and takes a `cache_salt`.

    It succeeds without a sidecar too. Call it again after the weights have changed. The settings
    are `socket`, `weights_id`, `lookup_timeout` and `always_load`.
    """
    from kvring.transformers.prefix_cache import PrefixCache, Settings

    return PrefixCache(model, Settings.read(settings))
