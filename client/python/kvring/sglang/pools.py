"""SGLang's memory pools as views that kvring can attach, with a page for each index of axis 0.

Pools are known by their exact class, since a subclass may keep bytes anywhere.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import kvring
from kvring.connector.host_memory import share_host_tensors
from kvring.sglang.settings import UnsupportedError

_MIN_PAGE_TOKENS = 16
_LATENT = ("MLATokenToKVPool", "DSATokenToKVPool")


@dataclass(frozen=True)
class Table:
    """What one of SGLang's transfers addresses."""

    name: str  # SGLang's PoolName
    pools: list[Any]
    views: list[Any]
    slots_per_block: int
    window: int = 0

    @property
    def block_bytes(self) -> int:
        return sum(view[0].nbytes for view in self.views)


@dataclass(frozen=True)
class Memory:
    tables: list[Table]  # the first is full attention's
    key_tokens: int

    @property
    def has_window(self) -> bool:
        return any(table.window for table in self.tables)

    @property
    def is_replicated(self) -> bool:
        """Every rank holds the same bytes, since there are no heads to divide."""
        return all(_kind(pool) in _LATENT for table in self.tables for pool in table.pools)

    @property
    def device(self) -> Any:
        return self.tables[0].views[0].device

    def blocks_of(self, keys: int) -> int:
        return sum(min(keys, table.window or keys) for table in self.tables)

    def groups(self) -> list[kvring.Group]:
        return [
            kvring.Group(table.views, window=table.window, note=" ".join(map(_note, table.pools)))
            for table in self.tables
        ]

    def share(self) -> None:
        """On the CPU. SGLang's kernels find layers through tables of addresses, which follow."""
        moves = share_host_tensors(view for table in self.tables for view in table.views)
        for pool in (pool for table in self.tables for pool in table.pools if moves):
            for name, addresses in vars(pool).items():
                if "ptrs" in name and isinstance(addresses, torch.Tensor):
                    moved = [
                        next((new + at - old for old, new, n in moves if old <= at < old + n), at)
                        for at in addresses.tolist()
                    ]
                    addresses.copy_(torch.tensor(moved, dtype=addresses.dtype))


def _kind(pool: Any) -> str:
    return type(pool).__name__


def _note(pool: Any) -> str:
    """fp8 is stored as uint8, so a tensor's type does not say what its bytes mean."""
    return f"{_kind(pool)}/{getattr(pool, 'dtype', '')}/{getattr(pool, 'kv_cache_layout', '')}"


def _refuse(pool: Any, detail: str = "") -> UnsupportedError:
    return UnsupportedError(f"the connector does not know its pool {_kind(pool)}{detail}")


def _pages(buffers: Any, rows_per_page: int, pages: int) -> list[Any]:
    """A layer that shares another's cache has an empty buffer."""
    views = []
    for buffer in filter(torch.numel, buffers):
        if len(buffer) < pages * rows_per_page:
            raise UnsupportedError(
                f"a KV tensor of shape {tuple(buffer.shape)} does not hold its {pages} pages"
            )
        views.append(buffer[: pages * rows_per_page].unflatten(0, (pages, rows_per_page)))
    return views


def _views_of(pool: Any, page: int, pages: int) -> list[Any]:
    if _kind(pool) not in ("MHATokenToKVPool", *_LATENT):
        raise _refuse(pool)
    if pool.page_size != page:
        raise _refuse(pool, f" with pages of {pool.page_size} tokens under a tree with {page}")
    if _kind(pool) == "MHATokenToKVPool":
        if pool.is_quantized_kv_cache:
            raise _refuse(pool, f" with the scales of {_kind(pool.quant_method)}")
        if pool.kv_cache_layout not in ("nhd", "hnd"):
            raise _refuse(pool, f" in the layout {pool.kv_cache_layout}")
        buffers = [half for pair in zip(pool.k_buffer, pool.v_buffer, strict=True) for half in pair]
        return _pages(buffers, 1 if pool.use_hnd else page, pages)
    views = _pages(pool.kv_buffer, page, pages)
    if _kind(pool) == "DSATokenToKVPool":
        if pool.index_kpool != 1 or pool.index_k_fp4:
            raise _refuse(pool, " with pooled or split index keys")
        views += _pages(pool.index_k_with_scale_buffer, 1, pages)
    return views


def _token_table(name: str, pools: list[Any], page: int, window: int = 0) -> Table:
    pages = pools[0].size // page + 1  # page 0 is SGLang's padding
    views = [view for pool in pools for view in _views_of(pool, page, pages)]
    if not views:
        raise UnsupportedError("it has no layer of full attention")
    return Table(name, pools, views, page, window)


def _state_table(params: Any) -> Table:
    requests = params.req_to_token_pool
    if requests.short_conv_pool.enabled or requests.ngram_pool.enabled:
        raise _refuse(requests, " with states beside Mamba's")
    pools = [requests.mamba_pool, *params.mtp_draft_mamba_pools]
    views = []
    for pool in pools:
        if _kind(pool) != "MambaPool":
            raise _refuse(pool)
        for states in (*pool.mamba_cache.conv, pool.mamba_cache.temporal):
            views += _pages(states, 1, pools[0].size + 1)
    return Table("mamba", pools, views, 1, window=1)


def _drafters(params: Any) -> list[Any]:
    """Their pools use the target's slots."""
    pools = []
    for pool in (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        if getattr(pool, "follows_target_swa_ids", False):
            raise _refuse(pool, " as a drafter's sliding window")
        pools.append(pool.full_kv_pool if _kind(pool) == "HybridLinearKVPool" else pool)
    return pools


def describe(params: Any, tree: Any) -> Memory:
    """Raises UnsupportedError."""
    page, pool = params.page_size, params.token_to_kv_pool_allocator.get_kvcache()
    if page < _MIN_PAGE_TOKENS:
        raise UnsupportedError(
            f"pages of {page} would be slower to copy than to compute; start it with "
            f"--page-size {_MIN_PAGE_TOKENS} or more"
        )
    components = {kind.name: component for kind, component in tree.components.items()}
    needed, others = {"FULL"}, []
    if _kind(pool) == "SWAKVPool":
        needed.add("SWA")
        if "SWA" in components and params.swa_gates_prefix_match:
            window = -(-components["SWA"].sliding_window_size // page)
            others.append(_token_table("swa", [pool.swa_kv_pool], page, window))
    if _kind(params.req_to_token_pool) == "HybridReqToTokenPool":
        needed.add("MAMBA")
        others.append(_state_table(params))
    elif _kind(params.req_to_token_pool) != "ReqToTokenPool":
        raise _refuse(params.req_to_token_pool)
    full = pool.full_kv_pool if _kind(pool) in ("SWAKVPool", "HybridLinearKVPool") else pool
    tables = [_token_table("kv", [full, *_drafters(params)], page), *others]
    if components.keys() != needed or len(tables) != len(needed):
        raise _refuse(pool, f" under a prefix tree that keeps {', '.join(components)}")
    return Memory(tables, page)
